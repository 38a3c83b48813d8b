"""The entry for transformers' ExpertsInterface, which hands over a module's weights and its router's choices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._errors import UnsupportedError
from ._layer import Activation, Layer
from ._options import Options
from .torch import MoE

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def options_for(device: torch.device, dtype: torch.dtype) -> Options:
    """The options that make a layer behave like PyTorch's own on this device."""
    if device.type == "cpu":
        return {"dtype": dtype, "threads": torch.get_num_threads()}
    return {"dtype": dtype, "device": device}


def _find_activation(experts: Any) -> Activation:
    """Found by its values, since each family is free to define its own. They go far enough out to meet any clamp."""
    gate = torch.logspace(-2, 4, 32, dtype=torch.float64, device="cpu")
    gate = torch.cat([-gate, gate])[None]
    up = gate.roll(5) if experts.has_gate else 1
    theirs = experts._apply_gate(torch.cat([gate, gate.roll(5)], 1)) if experts.has_gate else experts.act_fn(gate)
    for name, function in _ACTIVATIONS.items():
        if torch.allclose(theirs, function(gate) * up, rtol=1e-6, atol=1e-6):
            return name
    raise _refusal(experts, "an activation of their own")


def _refusal(experts: Any, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"the experts of {type(experts).__name__} have {cause}; load the model with "
        "moe_runtime.transformers.from_pretrained instead"
    )


def _stacks(experts: Any) -> tuple[Tensor, Tensor]:
    return experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj


def _prepare(experts: Any, top_k: int, input: Tensor) -> MoE:
    if experts.has_bias:
        raise _refusal(experts, "biases")
    activation = _find_activation(experts)
    first, down = (stack.detach().cpu() for stack in _stacks(experts))
    if experts.is_transposed:
        first, down = first.mT, down.mT
    gate, up = first.chunk(2, 1) if experts.has_gate else (None, first)
    options = options_for(input.device, input.dtype)
    return MoE(Layer.from_weights(gate, up, down, top_k=top_k, activation=activation, **options))


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _refresh(experts: Any, top_k: int, input: Tensor) -> None:
    """Packs the weights on first use, and again if they have been moved, converted or written to."""
    stamp = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in _stacks(experts)], top_k, input.dtype
    if getattr(experts, "_moe_runtime", (None,))[0] != stamp:
        experts._moe_runtime = stamp, _prepare(experts, top_k, input)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() or not hasattr(experts, "_moe_runtime"):
        _refresh(experts, top_k_index.shape[-1], hidden_states)
    output: Tensor = experts._moe_runtime[1](hidden_states, top_k_index, top_k_weights)
    return output
