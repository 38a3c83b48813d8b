"""An expert cache, for a model that is bigger than its GPU."""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn, Self

from . import _native
from ._description import count
from ._errors import ArgumentError
from ._plan import Plan, native_plan

_GRADUAL = 1 << 0  # MOE_CACHE_GRADUAL


@dataclass(frozen=True)
class CacheInfo:
    """A cache's sizes, and its counts so far. An expert counts once in a run, however many tokens pick it."""

    experts: int
    resident_experts: int
    """That the GPU can hold. If that is all, the layers are ordinary ones, and nothing is counted."""
    expert_bytes: int
    """What all the experts would take on the GPU."""
    device_bytes: int
    """What the cache takes there."""
    other_bytes: int
    """What the layers' other parts take there."""
    host_bytes: int
    hits: int
    computed_misses: int
    """By the CPU."""
    fetched_misses: int
    """Over the link."""
    late_misses: int
    """Those of the fetched ones that the CPU had taken on, but did not finish in time."""
    computed_bytes: int
    fetched_bytes: int

    @property
    def hit_rate(self) -> float:
        """1 if nothing has missed."""
        misses = self.computed_misses + self.fetched_misses
        return self.hits / (self.hits + misses) if misses else 1.0


def size_text(size: object) -> str:
    if isinstance(size, str):
        return size
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise ArgumentError(
            f"the expert cache's size is {size!r}; it must be a number of bytes, or text such as '8GiB', '25%', '0' or "
            "'auto'"
        )
    return f"{operator.index(size)}B"


class ExpertCache:
    """Keeps the routed experts of its layers in host memory, and those that are in use on the GPU. Give it to each
    layer as `expert_cache=`. Threads may share it.

    `size` is GPU memory for routed experts: bytes, "8GiB", "25%" of their size, "0" or "auto". `layers` is the result
    of `probe` for each layer, or else their number if they are alike. `reserve_bytes` is GPU memory that the program is
    yet to take. The cache takes its memory when the first layer comes; with `gradual`, it takes host memory layer by
    layer, for a program that holds the weights there already and frees them as it goes.
    """

    def __init__(
        self, size: str | int, layers: int | Iterable[Plan] = 1, *, reserve_bytes: int = 0, gradual: bool = False
    ) -> None:
        self._size = size_text(size)
        self._plans = tuple(map(native_plan, layers)) if isinstance(layers, Iterable) else ()
        self._layers = len(self._plans) if isinstance(layers, Iterable) else count("layers", layers)
        if self._layers < 1 or not 0 <= reserve_bytes < 2**63:
            raise ArgumentError(
                f"an expert cache has {self._layers} layers and reserves {reserve_bytes} bytes; it needs at least one "
                "layer, and may not reserve less than 0"
            )
        self._reserve_bytes = reserve_bytes
        self._flags = _GRADUAL if gradual else 0
        self._native: _native.Cache | None = None
        self._lock = threading.Lock()

    def info(self) -> CacheInfo:
        """The counts are of the runs that are complete. Before the first layer, it checks that the plans would fit."""
        with self._lock:
            if self._native is not None:
                return CacheInfo(*_native.cache_info(self._native))
            if not self._plans:
                raise ArgumentError("the cache has no layer yet, and was given a number of layers rather than plans")
            return CacheInfo(*_native.make_cache(self._size, self._plans, self._reserve_bytes, self._flags, True))

    def _open(self, plan: _native.Plan) -> _native.Cache:
        with self._lock:
            if self._native is None:
                # The cache allocates for itself, and cannot use what PyTorch merely keeps.
                if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                    torch.cuda.empty_cache()
                plans = self._plans or (plan,) * self._layers
                self._native = _native.make_cache(self._size, plans, self._reserve_bytes, self._flags, False)
                self._plans = ()  # a checkpoint's plan keeps its files mapped
            return self._native

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an expert cache belongs to one process and device, and cannot be saved")

    def __repr__(self) -> str:
        return f"ExpertCache({self._size!r}, {self._layers})"
