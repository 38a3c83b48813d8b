"""What one of transformers' experts modules computes, in the library's terms."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import Activation, Matrix, Options, UnsupportedError

_FUNCTIONS: dict[Any, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, alpha: x * torch.sigmoid(alpha * x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x, _: x.relu().square(),
}


def options_for(dtype: torch.dtype, device: torch.device) -> Options:
    """The options that make a layer behave like PyTorch's own on this device."""
    if device.type == "cpu":
        return {"dtype": dtype, "threads": torch.get_num_threads()}
    return {"dtype": dtype, "device": device}


def exact_options() -> Options:
    """For the most precise result, on the CPU."""
    return {"dtype": torch.float32, "threads": torch.get_num_threads(), "keep_inputs": True}


def holds_experts(module: nn.Module) -> bool:
    """Most such modules use ExpertsInterface. A few only have the same weights."""
    down = module._parameters.get("down_proj")
    return down is not None and down.ndim == 3 and (hasattr(module, "has_gate") or hasattr(module, "gate_up_proj"))


@dataclass(frozen=True)
class Layout:
    """How a module holds its weights."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool

    @staticmethod
    def of(experts: nn.Module) -> "Layout":
        usual = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
        return Layout(**{name: getattr(experts, name, value) for name, value in usual.items()})

    @property
    def stacks(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    @property
    def names(self) -> tuple[str, ...]:
        return self.stacks + tuple(f"{name}_bias" for name in self.stacks if self.has_bias)

    def plain(self, stack: Tensor, bias: Tensor | None) -> Matrix:
        return Matrix.plain(stack.detach().mT if self.is_transposed else stack.detach(), bias=bias)

    def split(self, first: Matrix, down: Matrix) -> tuple[Matrix | None, Matrix, Matrix]:
        """Gate, up and down."""
        gate, up = first.split(interleaved=not self.is_concatenated) if self.has_gate else (None, first)
        return gate, up, down

    def matrices(self, tensors: list[Tensor]) -> tuple[Matrix | None, Matrix, Matrix]:
        """From the tensors of `names`."""
        first, down, first_bias, down_bias = [tensor.detach() for tensor in tensors] + [None] * (4 - len(tensors))
        assert first is not None and down is not None
        return self.split(self.plain(first, first_bias), self.plain(down, down_bias))


def _activate(experts: Any, layout: Layout, gate: Tensor, up: Tensor) -> Any:
    if not layout.has_gate:
        return experts.act_fn(gate.clone())
    if not hasattr(experts, "_apply_gate"):
        return experts.act_fn(gate.clone()) * up
    both = torch.cat([gate, up], 1) if layout.is_concatenated else torch.stack([gate, up], 2).flatten(1)
    return experts._apply_gate(both)


def find_activation(experts: nn.Module, name: str) -> Activation:
    """Found by its values, since each family is free to define its own. They go far enough out to meet any clamp."""
    layout = Layout.of(experts)
    if not any(True for child in experts.children() for key, _ in child.named_parameters() if "original" not in key):
        gate = torch.logspace(-2, 4, 32, dtype=torch.float64, device="cpu")
        gate = torch.cat([-gate, gate])[None]
        up = gate.roll(5)
        theirs = _activate(experts, layout, gate, up)
        numbers = {key: float(value) for key, value in vars(experts).items() if type(value) in (int, float)}
        alphas = [1.0, *(value for key, value in numbers.items() if "alpha" in key)]
        limits = [None, *(value for key, value in numbers.items() if "limit" in key and 0 < value < torch.inf)]
        for function, alpha, limit, offset in itertools.product(_FUNCTIONS, alphas, limits, (0.0, 1.0)):
            bound = limit or torch.inf
            ours = _FUNCTIONS[function](gate.clamp(max=bound), alpha)
            if layout.has_gate:
                ours = ours * (up.clamp(-bound, bound) + offset)
            if torch.allclose(theirs, ours, rtol=1e-6, atol=1e-6):
                return Activation(function, alpha, limit, offset)
        for limit in filter(None, limits if layout.has_gate else ()):
            ours = functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
            if torch.allclose(theirs, ours, rtol=1e-6, atol=1e-6):
                return Activation(limit=limit, limit_after=True)
        inner = [item for module in experts.modules() for item in vars(module).items()]
        caps = {float(value) for key, value in inner if "cap" in key and type(value) in (int, float) and value > 0}
        for first, second in itertools.product(caps if layout.has_gate else (), repeat=2):
            ours = first * torch.tanh(gate / first) * torch.sigmoid(gate) * second * torch.tanh(up / second)
            if torch.allclose(theirs.to(ours.dtype), ours, rtol=1e-6, atol=1e-6):
                return Activation("situ", gate_cap=first, up_cap=second)
    raise UnsupportedError(f"{name} has an activation of its own, which moe-runtime does not implement")
