"""Takes the router too, in the families whose MoE block we know."""

import contextlib
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.runtime_context import get_exec
from torch import Tensor, nn

from .. import Routing
from .._engines.block import Fusion
from .._engines.policy import Declined
from ._experts import ExpertsMethod

# Each block's router. It reads the experts' own input, and its logits go through `topk` to the experts alone.
_ROUTERS = {
    "qwen2_moe.Qwen2MoeSparseMoeBlock": "gate",
    "qwen3_moe.Qwen3MoeSparseMoeBlock": "gate",
    "mixtral.MixtralMoE": "gate",
    "granitemoe.GraniteMoeMoE": "gate",
    "olmoe.OlmoeMoE": "gate",
    "gpt_oss.GptOssSparseMoeBlock": "router",
}


def _needs_ids() -> bool:
    """Whether SGLang records the ids or changes them."""
    moe = get_exec().moe
    moves = moe.enable_eplb or moe.ep_num_redundant_experts or moe.init_expert_location != "trivial"
    records = moe.expert_distribution_recorder_mode or get_exec().features.enable_return_routed_experts
    simulates = envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    return bool(moves or records or simulates or moe.ep_dispatch_algorithm or moe.enable_waterfill)


def _take_router(layer: Any, gate: Any, topk: Any) -> None:
    config, method = topk.topk_config, layer.quant_method
    special = config.use_grouped_topk or config.custom_routing_function or config.correction_bias is not None
    scaled = config.routed_scaling_factor not in (None, 1) or method.scaling != 1
    if special or scaled or config.scoring_func != "softmax" or layer.num_fused_shared_experts:
        raise Declined("the model routes in its own way")
    if type(gate.quant_method).__name__ != "UnquantizedLinearMethod":
        raise Declined("the router is not a plain linear layer")
    routing = Routing(normalize=bool(config.renormalize))
    method.fuse(layer, Fusion(routing=routing, router=lambda: (gate.weight, gate.bias, None)))
    method.router_parameters = list(gate.parameters())

    def skip_topk(hidden_states: Tensor, router_logits: Tensor) -> Any:
        return BypassedTopKOutput(hidden_states=hidden_states, raw_router_logits=router_logits, topk_config=config)

    # The input stands in for logits that nothing reads. On a CPU, the router's own method would pack its weight.
    gate.forward, gate.quant_method, topk.forward = lambda input: (input, None), None, skip_topk


def take_routers(model: nn.Module) -> None:
    for module in model.modules():
        name = f"{type(module).__module__.removeprefix('sglang.srt.models.')}.{type(module).__name__}"
        if name in _ROUTERS and isinstance(module.experts.quant_method, ExpertsMethod) and not _needs_ids():
            # What is declined here still runs, in SGLang, and the log's line says which parts we have.
            with contextlib.suppress(Declined):
                _take_router(module.experts, getattr(module, _ROUTERS[name]), module.topk)
