"""Takes the router and the shared expert too, in the families whose MoE block we know."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from .. import Activation, Routing
from .._engines.block import Fusion
from .._engines.parameters import refuse_loads
from .._engines.policy import Declined, accepted
from ._experts import ExpertsMethod
from ._linear import SharedMethod
from ._loading import ADVICE, Loading

# Each block's router. Its logits go to the experts and nowhere else, and it reads the experts' own input.
_ROUTERS = {
    "qwen2_moe.Qwen2MoeSparseMoeBlock": "gate",
    "qwen3_moe.Qwen3MoeSparseMoeBlock": "gate",
    "qwen3_next.Qwen3NextSparseMoeBlock": "gate",
    "deepseek_v2.DeepseekV2MoE": "gate",
    "glm4_moe.Glm4MoE": "gate",
    "minimax_m2.MiniMaxM2MoE": "gate",
    "mixtral.MixtralMoE": "gate",
    "granitemoe.GraniteMoeMoE": "gate",
    "olmoe.OlmoeMoE": "gate",
    "gpt_oss.MLPBlock": "router",
}
# SwiGLU without biases, weighted by sigmoid(expert_gate(x)) if there is an expert_gate.
_SHARED_EXPERTS = ("qwen2_moe.Qwen2MoeMLP", "qwen3_moe.Qwen3MoeMLP", "deepseek_v2.DeepseekV2MLP", "glm4_moe.Glm4MoeMLP")


def _name(value: object) -> str:
    return f"{type(value).__module__.removeprefix('vllm.model_executor.models.')}.{type(value).__name__}"


class _KeepWeight(QuantizeMethodBase):
    """Leaves a weight as it was loaded. On a CPU, vLLM's own method would pack it and drop it."""

    create_weights = apply = None

    def process_weights_after_loading(self, layer: Any) -> None:
        refuse_loads(layer.weight, ADVICE)


class _SkippedRouter(ReplicatedLinear):
    """Keeps a router's parameters, and passes its input on in place of logits that nothing will read."""

    def forward(self, x: Tensor) -> Any:
        return (x, None) if self.return_bias else x


def _check_plain(layer: Any) -> None:
    if not isinstance(getattr(layer, "quant_method", None), UnquantizedLinearMethod) or layer.skip_bias_add:
        raise Declined("the router is not a plain linear layer")


def _routing(router: Any) -> Routing:
    """Only what the router itself holds counts: it may ignore arguments that the model gave."""
    kind = type(router).__name__
    known = kind in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
    if not known or router.scoring_func not in ("softmax", "sigmoid"):
        raise Declined(f"{kind} is not one of our routers")
    if any(getattr(router, name, None) is not None for name in ("custom_routing_function", "_hash_indices_table")):
        raise Declined("the model routes in its own way")
    grouped = kind == "GroupedTopKRouter" or getattr(router, "use_grouped_topk", False)
    biased = getattr(router, "e_score_correction_bias", None) is not None
    scaling = getattr(router, "routed_scaling_factor", 1.0)
    if kind == "CPURouter" and not grouped and router.scoring_func == "softmax" and (biased or scaling != 1):
        raise Declined("this router ignores its bias and its scaling")
    routing = Routing(scoring=router.scoring_func, normalize=bool(router.renormalize), scaling=scaling)
    if not grouped or router.num_expert_group == 1:
        return routing
    groups = router.num_expert_group
    if router.global_num_experts <= groups or router.global_num_experts % groups:
        raise Declined("this router ignores its groups")
    return dataclasses.replace(routing, num_groups=groups, top_groups=router.topk_group, group_top=2 if biased else 1)


def _take_router(runner: Any, gate: Any, method: ExpertsMethod) -> None:
    _check_plain(gate)
    choice_bias = getattr(runner.router, "e_score_correction_bias", None)
    fusion = Fusion(routing=_routing(runner.router), router=lambda: (gate.weight, gate.bias, choice_bias))
    accepted(functools.partial(method.block.probe, method.pieces(runner.routed_experts), fusion))
    method.block.fusion = fusion
    gate.__class__, gate.quant_method = _SkippedRouter, _KeepWeight()


def _take_shared_expert(runner: Any, method: ExpertsMethod, loading: Loading) -> None:
    block, mlp, scaling = method.block, runner.shared_experts._layer, runner.routed_scaling_factor
    assert block.fusion is not None
    if _name(mlp) not in _SHARED_EXPERTS or block.experts.activation != Activation("silu"):
        raise Declined("the shared expert is not one that we know")
    if scaling != 1 and loading.options["dtype"] is torch.float16:
        raise Declined("in f16 the model divides the shared expert by the scaling, so as not to overflow")
    weighting = getattr(mlp, "expert_gate", None)
    if weighting is not None:
        _check_plain(weighting)
    gate_up = SharedMethod(mlp.gate_up_proj, loading, block, "shared_gate_up")
    down = SharedMethod(mlp.down_proj, loading, block, "shared_down")
    if down.scheme.ordered and mlp.down_proj.tp_size > 1:
        raise Declined("activation order under tensor parallelism splits groups")
    pieces = method.pieces(runner.routed_experts)
    pieces |= {"shared_gate_up": gate_up.matrix(mlp.gate_up_proj), "shared_down": down.matrix(mlp.down_proj)}
    fusion = dataclasses.replace(
        block.fusion,
        routing=dataclasses.replace(block.fusion.routing, scaling=block.fusion.routing.scaling * scaling),
        shared=True,
        shared_weight=lambda: None if weighting is None else weighting.weight,
    )
    if not accepted(functools.partial(block.probe, pieces, fusion)).shared_expert_fused:
        raise Declined("we would run the shared expert after the others, where vLLM runs it beside them")

    block.fusion = fusion
    mlp.gate_up_proj.quant_method, mlp.down_proj.quant_method = gate_up, down
    if weighting is not None:
        weighting.quant_method = _KeepWeight()
    runner._shared_experts, runner.routed_scaling_factor = None, 1.0


def _needs_routing(runner: Any, config: Any) -> bool:
    """Whether vLLM sends logits to other ranks, or has a use for the ids."""
    moe = runner.moe_config
    records = getattr(config, "aux_output_config", config.model_config).enable_return_routed_experts
    gathers = moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel
    return bool(gathers or records or runner.eplb_state is not None)


def take_around_experts(model: nn.Module, config: Any, loading: Loading) -> None:
    for module in model.modules():
        if _name(module) not in _ROUTERS or type(module.experts) is not MoERunner:
            continue
        runner = module.experts
        method = runner.routed_experts.quant_method
        if not isinstance(method, ExpertsMethod) or _needs_routing(runner, config) or runner._fse_fuse_gate:
            continue
        # What is declined here still runs, in vLLM, and the log's line says which parts we have.
        try:
            _take_router(runner, getattr(module, _ROUTERS[_name(module)]), method)
            if runner.shared_experts is not None and not loading.cached:  # a cache fuses none
                _take_shared_expert(runner, method, loading)
        except Declined:
            continue


def hide_from_compiler(model: nn.Module) -> None:
    """On a CPU vLLM would trace into our layers, and keep on disk a graph that names this process's handles."""
    for runner in model.modules():
        if isinstance(runner, MoERunner) and isinstance(runner.routed_experts.quant_method, ExpertsMethod):
            ops = torch.ops.vllm
            runner._forward_entry = ops.moe_forward if runner.shared_experts is None else ops.moe_forward_shared
