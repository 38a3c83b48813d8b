"""Layers as PyTorch modules, and as the custom ops `torch.ops.moe_runtime.run` and `linear`."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental.sym_node import DynamicInt

from . import _linear, _native
from ._errors import ArgumentError, UnsupportedError
from ._layer import Layer
from ._prepared import Prepared, by_handle

__all__ = ["Linear", "MoE"]

_Kind = TypeVar("_Kind", bound=Prepared)
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def _find(handle: int, kind: type[_Kind]) -> _Kind:
    layer = by_handle.get(handle)
    if layer is None:
        raise ArgumentError(
            f"no layer has the handle {handle}: keep the {kind.__name__} for as long as a graph uses it, "
            "and use a graph only in the process that traced it"
        )
    if not isinstance(layer, kind):
        raise ArgumentError(f"the handle {handle} is that of a {type(layer).__name__}, and not of a {kind.__name__}")
    return layer


def _run(
    layer: Layer,
    input: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    logits: Tensor | None,
    token_ids: Tensor | None,
) -> Tensor:
    input = input.contiguous()
    output = torch.empty_like(input)
    # PyTorch's routers give int64 ids, and weights or logits in the model's type.
    if ids is not None:
        ids = (ids.int() if ids.dtype is torch.int64 else ids).contiguous()
    if weights is not None:
        weights = weights.float().contiguous()
    if logits is not None:
        logits = logits.float().contiguous()
    if token_ids is not None:
        token_ids = (token_ids.int() if token_ids.dtype is torch.int64 else token_ids).contiguous()
    _native.run(layer._native, None, input, output, ids, weights, logits, None, token_ids)
    return output


def _run_by_handle(
    input: Tensor,
    handle: int,
    expert_ids: Tensor | None = None,
    expert_weights: Tensor | None = None,
    logits: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> Tensor:
    return _run(_find(handle, Layer), input, expert_ids, expert_weights, logits, token_ids)


def _like_linear(input: Tensor, handle: int, output_size: int) -> Tensor:
    return input.new_empty((*input.shape[:-1], output_size))


def _multiply(linear: _linear.Linear, input: Tensor, output_size: int) -> Tensor:
    output = input.new_empty((*input.shape[:-1], output_size))
    _native.run(linear._native, None, input.contiguous(), output, None, None, None, None, None)
    return output


def _multiply_by_handle(input: Tensor, handle: int, output_size: int) -> Tensor:
    return _multiply(_find(handle, _linear.Linear), input, output_size)


def _no_gradient(gradient: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    raise UnsupportedError("moe-runtime is for inference: its layers have no backward pass")


def _like_first(first: Tensor, *others: object, **keywords: object) -> Tensor:
    return first.new_empty(first.shape)


def _like_gradient(gradient: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return gradient.new_empty(gradient.shape if shape is None else shape)


def _define(name: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    """torch.library.custom_op would add an autograd kernel in Python, which makes a call several times as slow."""
    torch.library.define(name, torch.library.infer_schema(kernel, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, fake)


_define("moe_runtime::run", _run_by_handle, _like_first)
_define("moe_runtime::linear", _multiply_by_handle, _like_linear)
_define("moe_runtime::_no_gradient", _no_gradient, _like_gradient)


class _Traced(torch.autograd.Function):
    """The op, with a backward pass that refuses.

    torch.compile traces that pass whenever an input wants a gradient, even if nobody will ask for it. So the refusal is
    an op too, which fails only if it is run.
    """

    @staticmethod
    def forward(context: Any, input: Tensor, handle: int, ids: Any, weights: Any, logits: Any, token_ids: Any) -> Any:
        context.shapes = [None if each is None else each.shape for each in (input, None, None, weights, logits, None)]
        return torch.ops.moe_runtime.run(input, handle, ids, weights, logits, token_ids)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return tuple(
            torch.ops.moe_runtime._no_gradient(gradient, shape) if wanted else None
            for wanted, shape in zip(context.needs_input_grad, context.shapes, strict=True)
        )


class _TracedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, handle: int, output_size: int) -> Any:
        context.shape = input.shape
        return torch.ops.moe_runtime.linear(input, handle, output_size)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.moe_runtime._no_gradient(gradient, context.shape), None, None


def _destination(layer: Prepared, convert: Callable[[Tensor], Tensor]) -> Tensor | None:
    """An empty tensor of the device and type that `Module.to` asks for. None if the layer has them already."""
    now = torch.empty(0, dtype=_DTYPES[layer.dtype], device=layer.device.replace("rocm", "cuda"))
    wanted = convert(now)
    return None if (wanted.device, wanted.dtype) == (now.device, now.dtype) else wanted


def _refuse_to_move(layer: Prepared, wanted: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"{layer!r} cannot become {wanted.dtype} on {wanted.device}: only an immutable layer from a checkpoint can be "
        "packed again. Make another with that device and dtype."
    )


class MoE(torch.nn.Module):
    """A layer as a module, for inference. It works under `torch.compile` and in CUDA graphs.

    It has no parameters: the packed weights are not in `state_dict`. Moving or converting it, as with `to`, loads an
    immutable layer from its checkpoint again, and is refused for any other.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._hold(layer)

    def _hold(self, layer: Layer) -> None:
        self.layer = layer
        # A plain int would be compiled in, so each module that is compiled by itself would count as a recompilation.
        self._handle = DynamicInt(layer.handle)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        wanted = _destination(self.layer, fn)
        if wanted is not None:
            if not self.layer._reload:
                raise _refuse_to_move(self.layer, wanted)
            self._hold(self.layer._reload({"device": wanted.device, "dtype": wanted.dtype}))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        return self

    def forward(
        self,
        input: Tensor,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        logits: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """As `Layer.run`, into a new tensor. It also takes any strides, int64 ids, and 16-bit weights or logits."""
        # The dispatcher would double the cost of a call, so only tracing and autograd go through it.
        routing = logits if expert_weights is None else expert_weights
        wants_gradient = input.requires_grad or (routing is not None and routing.requires_grad)
        if wants_gradient or is_compiling() or type(input) is not Tensor:
            output: Tensor = _Traced.apply(  # type: ignore[no-untyped-call, unused-ignore]
                input, self._handle, expert_ids, expert_weights, logits, token_ids
            )
            return output
        return _run(self.layer, input, expert_ids, expert_weights, logits, token_ids)

    def extra_repr(self) -> str:
        return repr(self.layer)


class Linear(torch.nn.Module):
    """A linear op as a module. What is said of `MoE` holds for it too, and it cannot be moved or converted."""

    def __init__(self, linear: _linear.Linear) -> None:
        super().__init__()
        self.linear = linear
        self._handle = DynamicInt(linear.handle)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        wanted = _destination(self.linear, fn)
        if wanted is not None:
            raise _refuse_to_move(self.linear, wanted)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        return self

    def forward(self, input: Tensor) -> Tensor:
        """As `Linear.run`, into a new tensor. It takes any strides."""
        if is_compiling() or type(input) is not Tensor or input.requires_grad:
            output: Tensor = _TracedLinear.apply(  # type: ignore[no-untyped-call, unused-ignore]
                input, self._handle, self.linear.output_size
            )
            return output
        return _multiply(self.linear, input, self.linear.output_size)

    def extra_repr(self) -> str:
        return repr(self.linear)
