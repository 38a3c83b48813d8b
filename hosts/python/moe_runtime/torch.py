"""A layer as a PyTorch module, and as the custom op `torch.ops.moe_runtime.run`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental import sym_node

from . import _native
from ._errors import ArgumentError, UnsupportedError
from ._layer import Layer, layers_by_handle

__all__ = ["MoE"]


def _run(layer: Layer, input: Tensor, ids: Tensor | None, weights: Tensor | None, logits: Tensor | None) -> Tensor:
    input = input.contiguous()
    output = torch.empty_like(input)
    # PyTorch's routers give int64 ids, and weights or logits in the model's type.
    if ids is not None:
        ids = (ids.int() if ids.dtype is torch.int64 else ids).contiguous()
    if weights is not None:
        weights = weights.float().contiguous()
    if logits is not None:
        logits = logits.float().contiguous()
    _native.run(layer._native, None, input, output, ids, weights, logits, None)
    return output


def _run_by_handle(
    input: Tensor,
    handle: int,
    expert_ids: Tensor | None = None,
    expert_weights: Tensor | None = None,
    logits: Tensor | None = None,
) -> Tensor:
    layer = layers_by_handle.get(handle)
    if layer is None:
        raise ArgumentError(f"no layer has the handle {handle}: keep the Layer for as long as a graph uses it")
    return _run(layer, input, expert_ids, expert_weights, logits)


def _no_gradient(gradient: Tensor) -> Tensor:
    raise UnsupportedError("moe-runtime is for inference: its layers have no backward pass")


def _like_first(first: Tensor, *others: object, **keywords: object) -> Tensor:
    return first.new_empty(first.shape)


def _define(name: str, kernel: Callable[..., Tensor]) -> None:
    """torch.library.custom_op would add an autograd kernel in Python, which makes a call several times as slow."""
    torch.library.define(name, torch.library.infer_schema(kernel, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, _like_first)


_define("moe_runtime::run", _run_by_handle)
_define("moe_runtime::_no_gradient", _no_gradient)


class _Traced(torch.autograd.Function):
    """The op, with a backward pass that refuses.

    torch.compile traces that pass whenever an input wants a gradient, even if nobody will ask for it. So the refusal is
    an op too, which fails only if it is run.
    """

    @staticmethod
    def forward(context: Any, input: Tensor, handle: int, ids: Any, weights: Any, logits: Any) -> Any:
        return torch.ops.moe_runtime.run(input, handle, ids, weights, logits)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.moe_runtime._no_gradient(gradient), None, None, None, None


class MoE(torch.nn.Module):
    """A layer as a module, for inference. It works under `torch.compile` and in CUDA graphs.

    It has no parameters: the packed weights stay on the layer's device, and are not in `state_dict`.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        # A plain int would be compiled in, so each module that is compiled by itself would count as a recompilation.
        self._handle = getattr(sym_node, "DynamicInt", int)(layer.handle)

    def forward(
        self,
        input: Tensor,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        logits: Tensor | None = None,
    ) -> Tensor:
        """As `Layer.run`, into a new tensor. It also takes any strides, int64 ids, and 16-bit weights or logits."""
        # The dispatcher would double the cost of a call, so only tracing and autograd go through it.
        if is_compiling() or type(input) is not Tensor or input.requires_grad:
            output: Tensor = _Traced.apply(  # type: ignore[no-untyped-call, unused-ignore]
                input, self._handle, expert_ids, expert_weights, logits
            )
            return output
        return _run(self.layer, input, expert_ids, expert_weights, logits)

    def extra_repr(self) -> str:
        return repr(self.layer)
