"""How loaded parameters pass from vLLM to us."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .. import Options, Plan, UnsupportedError
from .._engines.parameters import release
from .._engines.policy import Declined
from .._engines.schemes import Scheme, make_valid
from .._engines.settings import asked_for

ADVICE = 'use vLLM\'s reload_weights or its weight transfer, or turn the plugin off with VLLM_PLUGINS=""'


@dataclass(frozen=True)
class Loading:
    options: Options
    dummy: bool
    trained: bool
    """The engine is set up as trainers set it up, which write unquantized weights straight into the parameters."""
    cached: bool
    """The experts are for an expert cache, and so are loaded into host memory."""
    layer_bytes: float
    """The most that one layer's packed experts may take."""

    def check(self, scheme: Scheme, plan: Plan) -> None:
        if asked_for():
            return
        advice = f"set MOE_BACKEND={plan.backend} to take them anyway"
        if self.trained and scheme.layout == "plain":
            raise Declined(f"a worker extension or an external launcher may update these weights in place; {advice}")
        if plan.resident_bytes > self.layer_bytes:
            raise Declined(f"with --enable-sleep-mode, packing needs room for the experts twice; {advice}")

    def claim(self, module: nn.Module, scheme: Scheme, tensors: dict[str, Tensor], *, first: bool) -> bool:
        """Takes these tensors away from the module. False if nothing was loaded since they were last taken."""
        if not any(tensor.numel() for tensor in tensors.values()):
            return False
        if self.dummy and first:
            make_valid(scheme, tensors)
        for name in tensors:
            parameter = getattr(module, name)
            release(parameter, ADVICE)
            # A reload may take a layer for complete before these arrive.
            if scheme.ignores(name):
                parameter.weight_loader = lambda *arguments, **keywords: True
        return True


def load_once_for_gate_and_up(layer: nn.Module, scheme: Scheme) -> None:
    """Some parameters are written for the gate and again, with the same values, for up.

    A reload counts what is written to tell when a layer is complete, and would hand it to us before its last tensors.
    """
    stock = weakref.WeakMethod(
        layer.weight_loader
    )  # vLLM keeps a parameter's attributes for as long as its layer lives
    orders: dict[int, Tensor] = {}

    def check_order(order: Tensor, name: str, expert: int) -> None:
        if expert not in orders:
            orders[expert] = order
        elif not orders.pop(expert).equal(order):
            raise UnsupportedError(f"{name}: expert {expert}'s gate and up differ in order, and vLLM keeps only one")

    def load(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        if scheme.ordered and "g_idx" in weight_name:
            check_order(loaded_weight, weight_name, expert_id)
        loader = stock()
        assert loader is not None
        return shard_id == "w3" or loader(param, loaded_weight, weight_name, shard_id, expert_id, return_success)

    vars(load)["supports_moe_loading"] = True
    for name, parameter in layer.named_parameters(recurse=False):
        one_scale = name == "w13_input_scale" and parameter.ndim == 1
        if one_scale or name in ("w13_weight_shape", "w13_g_idx", "w13_weight_g_idx"):
            parameter.weight_loader = load
