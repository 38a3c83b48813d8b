"""The method that stands in for SGLang's in a FusedMoE layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cuda
from torch import Tensor, nn

from .. import Activation, Matrix, Options, Plan, UnsupportedError
from .._engines.block import Block, Experts, Fusion, Pieces
from .._engines.policy import Declined, accepted
from .._engines.schemes import Scheme, make_valid, read_stack
from .._engines.shares import Share, split
from ._schemes import as_for_marlin, loader_of, scheme_of
from ._updates import Update


class ExpertsMethod(FusedMoEMethodBase):
    """The method that SGLang would have chosen creates the parameters, and we do the rest."""

    def __init__(self, options: Options, *, dummy: bool, rank: int | None = None) -> None:
        """`rank` is the tensor-parallel rank to size the parameters for, if it is not this one."""
        self._options, self._dummy, self._rank = options, dummy, rank
        self._update: Update | None = None
        self.router_parameters: list[nn.Parameter] = []

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        config = layer.moe_runner_config
        if config.no_combine or config.no_combine_rows or layer.use_presharded_weights:
            raise Declined("this model shards or sums its experts itself")
        activation = _activation(config)
        interleaved = config.gemm1_alpha is not None and config.gate_up_interleaved
        loader = layer.weight_load_method = loader_of(layer)
        self.scheme = scheme_of(layer, loader)
        whole, rank = arguments["moe_intermediate_size"], layer.moe_tp_rank if self._rank is None else self._rank
        share = _shares(whole, layer.moe_tp_size, self.scheme, interleaved=interleaved)[rank]
        with as_for_marlin():
            loader.create_weights(layer=layer, **arguments | {"intermediate_size_per_partition": share.width})
        if share.width * layer.moe_tp_size != whole and not interleaved:
            layer.use_presharded_weights = True
            layer._load_w13 = functools.partial(_load_share, layer._load_w13, share, 1 + config.is_gated)
            layer._load_w2 = functools.partial(_load_share, layer._load_w2, share, 1)

        experts = Experts(
            top_k=config.top_k,
            activation=activation,
            gated=config.is_gated,
            interleaved=interleaved,
            weight_on_input=config.apply_router_weight_on_input,
            expert_map=[-1] * layer.num_local_experts if share.idle else None,
        )
        self.block = Block(layer.layer_name, experts, self._options)
        self._shape = (share.width * (1 + config.is_gated), layer.hidden_size)
        # A model leaves this factor to the experts' kernels on an NVIDIA GPU, and applies it itself on a CPU.
        self.scaling = (config.routed_scaling_factor or 1.0) if is_cuda() else 1.0

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Without one, SGLang gives us ids and weights, and has turned the ids into this rank's."""

    def probe(self, layer: Any) -> Plan:
        pieces = self._read(layer, self._tensors(layer))
        if pieces["gate_up"].shape[1:] != self._shape:
            raise Declined(f"SGLang's {type(layer.weight_load_method).__name__} does not load experts of this shape")
        return accepted(functools.partial(self.block.probe, pieces, self.block.fusion), binding=True)

    def fuse(self, layer: Any, fusion: Fusion) -> None:
        """Takes the router too, whose ids are those of all ranks."""
        experts, count = self.block.experts, layer.num_local_experts
        if experts.expert_map is not None:
            experts = dataclasses.replace(experts, expert_map=[-1] * layer.num_experts)
        elif count != layer.num_experts:
            local = [layer._map_global_expert_id_to_local_expert_id(e) for e in range(layer.num_experts)]
            experts = dataclasses.replace(experts, expert_map=local)
        block = Block(self.block.name, experts, self._options)
        accepted(functools.partial(block.probe, self._read(layer, self._tensors(layer)), fusion))
        self.block, block.fusion = block, fusion

    def describe(self, layer: Any) -> str:
        parts = "router and experts" if self.block.fusion else "experts"
        format = self._read(layer, self._tensors(layer))["down"].format
        return f"MoE layers ({parts}; {format} on {self.probe(layer).backend})"

    def restore_weights_before_loading(self, layer: Any) -> None:
        if self._update:
            self._update.begin()

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._update:
            if tensors := self._update.end():
                self.block.offer(self._read(layer, tensors))
            self.block.finish_reload()
            return
        tensors = self._tensors(layer)
        if self._dummy:
            make_valid(self.scheme, tensors)
        self.block.offer(self._read(layer, tensors))
        self._update = Update(layer, tensors)
        for parameter in self.router_parameters:
            self._update.guard(parameter)
        if get_exec().moe.enable_eplb:  # the balancer moves the rows of every parameter that has one for each expert
            for index, slots in enumerate(self.block.slots()):
                layer.register_parameter(f"slots_{index}", nn.Parameter(slots, requires_grad=False))

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        input, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        if self.block.fusion:
            return StandardCombineInput(self.block.run(input))
        weights = routing.topk_weights if self.scaling == 1 else routing.topk_weights.float() * self.scaling
        return StandardCombineInput(self.block.run(input, routing.topk_ids, weights))

    def _tensors(self, layer: Any) -> dict[str, Tensor]:
        """The parameters that bear on the result."""

        def matters(name: str) -> bool:
            if name.endswith("_bias"):
                return bool(layer.with_bias)
            if "input_" in name:
                return self.scheme.inputs == "fp8-tensor"
            return not (self.scheme.ignores(name) or name.endswith("_sort_indices"))

        named = layer.named_parameters(recurse=False)
        return {name: value.data for name, value in named if name.startswith(("w13_", "w2_")) and matters(name)}

    def _read(self, layer: Any, tensors: Mapping[str, Tensor]) -> Pieces:
        def read(prefix: str) -> Matrix:
            own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            if self.scheme.layout == "packed":  # SGLang transposes these as it loads them
                own = {name: tensor.mT if tensor.ndim == 3 else tensor for name, tensor in own.items()}
            if layer.with_bias:
                if "weight_bias" not in own:
                    raise Declined("SGLang does not load the biases of these experts")
                own["bias"] = own["weight_bias"]
            return read_stack(self.scheme, own)

        return {"gate_up": read("w13_"), "down": read("w2_")}


def _activation(config: Any) -> Activation:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if config.gemm1_beta is None and config.swiglu_limit is None:
        if name == "silu" and config.is_gated and alpha is not None and limit is not None:
            return Activation("silu", alpha=alpha, limit=limit, up_offset=1.0)
        if alpha is None and limit is None and name in ("silu", "gelu", "gelu_tanh" if config.is_gated else "relu2"):
            return Activation(name)
    raise Declined(f"it lacks this model's form of the activation {name}")


def _shares(whole: int, ranks: int, scheme: Scheme, *, interleaved: bool) -> list[Share]:
    shares = split(whole, scheme.granule, ranks)
    if ranks > 1 and scheme.ordered:
        raise Declined("activation order under tensor parallelism splits groups; set --ep-size to --tp-size")
    if ranks > 1 and whole % scheme.granule:
        raise Declined("the experts' last group is short; set --ep-size to --tp-size")
    if not interleaved or shares[0].width * ranks == whole:
        return shares
    if scheme.layout != "mxfp4":
        raise Declined(f"{ranks} ranks would cut the experts' groups; set --ep-size to --tp-size")
    # gpt-oss has a loader of its own, which gives every rank the longest share, and leaves zeros past the end.
    return [Share(shares[0].width * rank, shares[0].width, whole) for rank in range(ranks)]


def _load_share(
    load: Callable[..., None], share: Share, halves: int, *, loaded_weight: Tensor, shard_dim: int, **others: Any
) -> None:
    part = share.of(loaded_weight, shard_dim)
    if part.shape[shard_dim] * halves != others["expert_data"].shape[shard_dim]:
        raise UnsupportedError(
            f"the checkpoint's experts are not {share.whole} wide, so moe-runtime cannot share their groups among "
            "these ranks: set --ep-size to --tp-size"
        )
    load(loaded_weight=part, shard_dim=shard_dim, **others)
