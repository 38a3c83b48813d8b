"""Checkpoints, and the layers that are prepared from them."""

from __future__ import annotations

import enum
import itertools
import os
import warnings
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal, NoReturn, Protocol, TypeVar, Unpack

from . import _native
from ._errors import ArgumentError
from ._options import Options, device_name, translate


class Tensor(Protocol):
    """Whatever speaks DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


_Output = TypeVar("_Output", bound=Tensor)

# In the order of moe_function.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]
_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2")

# A custom op takes no objects, so it finds its layer here by number. PyTorch's compiler treats 0 and 1 specially.
layers_by_handle: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()
_handles = itertools.count(2)


class Half(enum.IntEnum):
    """What a layer holds under all-to-all dispatch."""

    WHOLE = 0
    HOME = 1  # the router and the shared expert
    ROUTED = 2


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    platform: str | None
    path: str | None
    """None if it is not installed."""
    refusal: str | None
    """Why it did not load; None if it did."""


def backends() -> list[Backend]:
    """The plugins that were found, by platform and then by priority."""
    return [
        Backend(name=name, platform=platform, path=path, refusal=refusal)
        for name, platform, path, refusal in _native.backends()
    ]


class Layer:
    """An MoE layer whose weights are packed on a device. It never changes, and threads may share it.

    It comes from `Checkpoint.load` or `Layer.from_weights`.
    """

    def __init__(self, prepared: _native._Prepared, options: Options, /) -> None:
        self._native, dtype, hidden_size, num_experts, top_k, backend, resident_bytes, refusal = prepared
        self.device: Final = device_name(options.get("device", "cpu"))
        self.dtype: Final = dtype
        self.hidden_size: Final = hidden_size
        self.num_experts: Final = num_experts
        self.top_k: Final = top_k
        self.backend: Final = backend
        self.resident_bytes: Final = resident_bytes
        self.handle: Final = next(_handles)
        layers_by_handle[self.handle] = self
        if backend == "reference" and not options.get("backend") and not os.environ.get("MOE_BACKEND"):
            warnings.warn(f"moe-runtime falls back on its slow reference backend: {refusal}", stacklevel=3)

    @staticmethod
    def from_weights(
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        top_k: int,
        activation: Activation = "silu",
        tp: tuple[int, int] = (0, 1),
        ep: tuple[int, int] = (0, 1),
        **options: Unpack[Options],
    ) -> Layer:
        """Experts with no router, from stacks of [experts, outputs, inputs] in host memory, with any strides.

        An expert is down @ (activation(gate @ x) * (up @ x)), or without a gate down @ activation(up @ x).
        """
        if activation not in _FUNCTIONS:
            raise ArgumentError(f"activation is {activation!r}; it must be one of {', '.join(_FUNCTIONS)}")
        function = _FUNCTIONS.index(activation)
        return Layer(_native.from_weights(gate, up, down, top_k, function, translate(options, tp, ep)), options)

    def run(
        self,
        input: Tensor,
        output: _Output,
        *,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        logits: Tensor | None = None,
        stream: int | None = None,
        workspace: Tensor | None = None,
    ) -> _Output:
        """Fills and returns `output`. Both it and `input` are contiguous, [..., hidden_size], and never copied.

        Routing comes from `expert_ids` (int32) and `expert_weights` (f32), each [..., top_k]; or from `logits` (f32,
        [..., num_experts]); or else from the layer's router.

        On a GPU this only queues work. With PyTorch's tensors, it uses PyTorch's current stream and allocator. Others
        run on the default stream or on the handle `stream`, and need a `workspace` of `workspace_bytes`.
        """
        if output is None:
            raise TypeError("output must be a DLPack tensor, not None")
        _native.run(self._native, stream, input, output, expert_ids, expert_weights, logits, workspace)
        return output

    def route(
        self,
        input: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        logits: Tensor | None = None,
        stream: int | None = None,
        workspace: Tensor | None = None,
    ) -> None:
        """Runs the router alone, and fills `expert_ids` and `expert_weights`. The rest is as for `run`."""
        _native.run(self._native, stream, input, None, expert_ids, expert_weights, logits, workspace)

    def workspace_bytes(self, tokens: int) -> int:
        """The workspace that serves every run of up to this many tokens."""
        return _native.workspace_bytes(self._native, tokens)

    def __deepcopy__(self, memo: object) -> Layer:
        return self

    def __copy__(self) -> Layer:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Layer is packed for one device and cannot be saved: load it from its checkpoint again")

    def __repr__(self) -> str:
        shown = ("hidden_size", "num_experts", "top_k", "dtype", "device", "backend")
        return f"Layer({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


class Checkpoint:
    """A Hugging Face folder, as it is stored. Opening it reads only its JSON files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._native, folder, model_type, dtype, quant_method, layers = _native.open_checkpoint(os.fsencode(path))
        self.folder: Final = Path(os.fsdecode(folder))
        self.model_type: Final = model_type
        self.dtype: Final = dtype
        self.quant_method: Final = quant_method
        self.moe_layers: Final = tuple(layers)

    def load(
        self, layer: int, *, tp: tuple[int, int] = (0, 1), ep: tuple[int, int] = (0, 1), **options: Unpack[Options]
    ) -> Layer:
        """Prepares the MoE block of one of `moe_layers`: its router, its experts and any shared expert.

        `tp` and `ep` are (rank, size). Only that rank's share is read, and the ranks' outputs add up to the layer's.
        """
        return Layer(self._prepare(layer, Half.WHOLE, tp, ep, options), options)

    def _prepare(
        self, layer: int, half: Half, tp: tuple[int, int], ep: tuple[int, int], options: Options
    ) -> _native._Prepared:
        if not 0 <= layer < 2**32:
            raise ArgumentError(f"layer is {layer}; it must be one of moe_layers, such as {self.moe_layers[0]}")
        return _native.load(self._native, layer, half, translate(options, tp, ep))

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.folder)!r})"
