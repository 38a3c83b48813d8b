"""What an MoE layer and a linear op have in common: packed weights on a device."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
import weakref
from collections.abc import Iterable
from typing import Final, NoReturn, Self

from . import _native
from ._cache import ExpertCache
from ._description import Matrices, Role
from ._errors import ArgumentError
from ._memory import Blocks, choose_allocator, choose_stream
from ._options import Options, device_name
from ._plan import describe
from ._tensor import Tensor

# A custom op takes no objects, so it finds its layer here by number. The numbers start at random, so that a graph that
# another process saved fails rather than running some other layer. PyTorch's compiler treats 0 and 1 specially.
by_handle: weakref.WeakValueDictionary[int, Prepared] = weakref.WeakValueDictionary()
_handles = itertools.count(2 + int.from_bytes(os.urandom(4)) // 4)

# What layer.c replaces, if it is not an expert's index.
ALL, ROUTER = -1, -2


def _bind(matrices: Matrices, device: str, stream: int, owners: list[object]) -> _native._Stacks:
    stacks: _native._Stacks = {}
    for role, given in matrices.items():
        try:
            stacks[role] = [stored.bind(device, stream, owners) for stored in given]
        except ArgumentError as error:
            if str(error).startswith(f"{role.label} "):
                raise
            raise ArgumentError(f"{role.label}: {error}") from None
    return stacks


class Prepared:
    def __init__(self, planned: _native._Planned, matrices: Matrices, options: Options, /) -> None:
        self.plan: Final = describe(planned)
        self.device: Final = device_name(options.get("device", "cpu"))
        self.dtype: Final = planned[2]
        self.backend: Final = self.plan.backend or ""
        self.resident_bytes: Final = self.plan.resident_bytes
        self.mutable: Final = bool(options.get("mutable"))
        self.handle: Final = next(_handles)
        self._roles = planned[8]
        cache = options.get("expert_cache")
        if cache is not None and not planned[5]:
            raise ArgumentError("expert_cache is given, but a linear op has no experts")
        self.expert_cache: Final = cache if cache is None or isinstance(cache, ExpertCache) else ExpertCache(cache)

        allocator = choose_allocator(self.device, options.get("allocator", "auto"))
        self._blocks = Blocks(self.device)
        self._allocate = functools.partial(self._blocks.allocate, allocator) if allocator else None
        release = self._blocks.release if allocator else None
        stream = choose_stream(self.device)
        owners: list[object] = []
        stacks = _bind(matrices, self.device, stream, owners)
        opened = self.expert_cache._open(planned[0]) if self.expert_cache else None
        progress = options.get("progress")
        self._native = _native.prepare(planned[0], stacks, stream, progress, self._allocate, release, opened)

        by_handle[self.handle] = self
        if self.backend == "reference" and not options.get("backend") and not os.environ.get("MOE_BACKEND"):
            refusal = next(iter(self.plan.parts[0].verdicts.values()))
            caller = 4 if matrices else 5  # a checkpoint's layer is made one call deeper
            warnings.warn(f"moe-runtime falls back on its slow reference backend: {refusal}", stacklevel=caller)

    @property
    def memory(self) -> tuple[Tensor, ...]:
        """The allocator's tensors that hold the packed weights. It is empty if the plugin allocated them."""
        return self._blocks.tensors

    def workspace_bytes(self, tokens: int) -> int:
        """The workspace that serves every run of up to this many tokens."""
        return _native.workspace_bytes(self._native, tokens)

    def _require_mutable(self) -> None:
        if not self.mutable:
            raise ArgumentError("the layer is immutable; make it with mutable=True")

    def _set(self, which: int, roles: Iterable[Role], matrices: Matrices, stream: int | None) -> None:
        """Replaces those of `roles` that the layer has, all of which must be given."""
        for role in roles:
            if role in matrices and not self._roles >> role & 1:
                raise ArgumentError(f"{role.label} is given, but the layer has none")
            if role not in matrices and self._roles >> role & 1:
                raise ArgumentError(f"{role.label} is missing, and the layer has one")
        stream = choose_stream(self.device, stream)
        owners: list[object] = []
        _native.set_matrices(self._native, which, _bind(matrices, self.device, stream, owners), stream, self._allocate)

    def __copy__(self) -> Self:
        if self.mutable:
            raise TypeError("a mutable layer cannot be copied, as a change of one would change both: make another")
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer is packed for one device and cannot be saved: load it from its checkpoint again")

    def _show(self, *names: str) -> str:
        shown = (*names, "dtype", "device", "backend", *(["mutable"] if self.mutable else []))
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
