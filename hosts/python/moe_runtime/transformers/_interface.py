"""The entry for transformers' ExpertsInterface, which hands over a module's weights and its router's choices.

transformers' weights stay the truth. The packed copy is made on the first call, and again when they have changed.
"""

import itertools
import secrets
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.sym_node import DynamicInt

from .. import ArgumentError, Layer, UnsupportedError
from ..torch import MoE
from ._experts import Layout, find_activation, options_for
from ._sealed import Sealed
from ._watch import Watch

_copies: "weakref.WeakValueDictionary[int, _Copy]" = weakref.WeakValueDictionary()
# A graph that was saved by another process must not find a copy here.
_handles = itertools.count(2 + secrets.randbits(48))


@dataclass(frozen=True)
class _Packing:
    module: MoE
    watches: list[Watch]
    settings: list[object]


def _is_capturing(input: Tensor) -> bool:
    return bool(input.is_cuda and torch.cuda.is_current_stream_capturing())


class _Copy:
    """The packed copy of one module's weights."""

    def __init__(self, experts: nn.Module) -> None:
        self.experts = weakref.ref(experts)
        self.layout = Layout.of(experts)
        self.names = self.layout.names
        self.packing: _Packing | None = None
        self._lock = threading.Lock()
        self._captured: list[MoE] = []
        handle = next(_handles)
        _copies[handle] = self
        # A plain int would be compiled in, so each module that is compiled by itself would count as a recompilation.
        self.handle = DynamicInt(handle)

    def __reduce__(self) -> Any:
        """A module that is copied or unpickled packs its own weights."""
        return type(None), ()

    def run(self, input: Tensor, ids: Tensor, weights: Tensor, stacks: list[Tensor]) -> Tensor:
        experts = self.experts()
        assert experts is not None
        activation = getattr(experts, "act_fn", None)
        fields = getattr(activation, "__dict__", {})
        if fields.get("_forward_hooks") or fields.get("_forward_pre_hooks"):
            raise UnsupportedError(f"{type(experts).__name__}.act_fn has a hook, but moe-runtime never calls it")
        settings: list[object] = [input.dtype, input.device, ids.shape[-1], activation, fields.get("forward")]
        settings += [value for value in vars(experts).values() if type(value) in (int, float)]
        packing = self.packing
        if not (packing and packing.settings == settings and all(map(Watch.is_untouched, packing.watches, stacks))):
            del packing
            with self._lock:
                packing = self._refresh(experts, settings, input, ids, stacks)
        if _is_capturing(input) and packing.module not in self._captured:
            self._seal(experts, packing)
        return packing.module.forward(input, ids, weights)

    def _refresh(
        self, experts: nn.Module, settings: list[object], input: Tensor, ids: Tensor, stacks: list[Tensor]
    ) -> _Packing:
        name = type(experts).__name__
        if _is_capturing(input):
            raise UnsupportedError(
                f"{name} cannot be captured in a CUDA graph now. Run the model once after the last change to its "
                "weights, with no other reference to their memory, such as a state_dict"
            )
        if self.packing and self.packing.settings == settings:
            watched = zip(self.packing.watches, stacks, strict=True)
            if all(watch.is_untouched(stack) or watch.has_same_values(stack, ids) for watch, stack in watched):
                return self.packing
        for stack in stacks:
            if type(stack) not in (Tensor, nn.Parameter) or stack.is_meta:
                kind = "on the meta device" if stack.is_meta else f"of the class {type(stack).__name__}"
                raise UnsupportedError(f"{name} has weights {kind}, which moe-runtime cannot read")
        self.packing = None  # so that there is never room for two
        layer = Layer.from_weights(
            *self.layout.matrices(stacks),
            top_k=ids.shape[-1],
            activation=find_activation(experts, name),
            **options_for(input.dtype, input.device),
        )
        self.packing = _Packing(MoE(layer), [Watch(stack) for stack in stacks], settings)
        return self.packing

    def _seal(self, experts: nn.Module, packing: _Packing) -> None:
        """A graph's replay runs no Python, so from here on an edit could not take effect, and must fail."""
        self._captured.append(packing.module)
        for name in self.names:
            weight = experts._parameters.get(name)
            if weight is not None and not isinstance(weight, Sealed):
                label = f"{type(experts).__name__}.{name}, which a CUDA graph uses,"
                experts._parameters[name] = Sealed.holding(label, weight).as_parameter()


@torch.library.custom_op("moe_runtime::experts", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])  # type: ignore[untyped-decorator, unused-ignore]
def _experts_op(input: Tensor, ids: Tensor, weights: Tensor, stacks: list[Tensor], handle: int) -> Tensor:
    """Keeps the look at the weights in a compiled graph, and out of the compiler's CUDA graphs."""
    if handle not in _copies:
        raise ArgumentError(f"no experts have the handle {handle}: keep the model for as long as a graph uses it")
    return _copies[handle].run(input.detach(), ids, weights, stacks)


def _keep_kinds(ctx: Any, inputs: Any, output: Tensor) -> None:
    input, _, weights, stacks, _ = inputs
    ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in (input, weights, *stacks)]


def _refuse_gradients(context: Any, gradient: Tensor) -> Any:
    refusal = torch.ops.moe_runtime._no_gradient(gradient).sum()
    input, weights, *stacks = (refusal.to(dtype).expand(shape) for shape, dtype in context.kinds)
    return input, None, weights, stacks, None


_experts_op.register_fake(lambda input, *others: input.new_empty(input.shape))
_experts_op.register_autograd(_refuse_gradients, setup_context=_keep_kinds)


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _attach(experts: Any) -> None:
    experts._moe_runtime = _Copy(experts)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    is_compiling = torch.compiler.is_compiling()
    copy = getattr(experts, "_moe_runtime", None)
    # A shallow copy of a module has the original's.
    if copy is None or (not is_compiling and copy.experts() is not experts):
        _attach(experts)
        copy = experts._moe_runtime
    stacks = [getattr(experts, name) for name in copy.names]
    if not is_compiling:
        stacks = [stack.values() if isinstance(stack, Sealed) else stack for stack in stacks]
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in (hidden_states, top_k_weights, *stacks))):
            return copy.run(hidden_states, top_k_index, top_k_weights, stacks)
    return _experts_op(hidden_states, top_k_index, top_k_weights, stacks, copy.handle)
