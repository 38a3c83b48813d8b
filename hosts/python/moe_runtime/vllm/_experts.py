"""The method that stands in for vLLM's in a RoutedExperts layer."""

import contextlib
import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from .. import Activation, Error
from .._engines.block import Block, Experts, Pieces
from .._engines.hooks import rebound
from .._engines.parameters import tensors_of
from .._engines.policy import Declined, accepted, check_gain
from .._engines.schemes import Scheme, read_stack
from .._engines.shares import Share, split
from ._loading import Loading, load_once_for_gate_and_up
from ._schemes import scheme_of

# Other subclasses compute something more.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_LAYERS_PACKAGE = "vllm.model_executor.layers."
_GPT_OSS = Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)


class ExpertsMethod(FusedMoEMethodBase):
    """`loader` is the method that vLLM chose. It creates the parameters, and we do the rest."""

    def __init__(self, loader: Any, scheme: Scheme, share: Share, block: Block, loading: Loading) -> None:
        super().__init__(loader.moe)
        self.block, self.scheme = block, scheme
        self._loader, self._share, self._loading = loader, share, loading
        self._biased: bool = loader.moe.has_bias
        # vLLM's weight loaders read these.
        self.uses_weight_scale_2_pattern = loader.uses_weight_scale_2_pattern
        if hasattr(loader, "weight_dtype"):
            self.weight_dtype = loader.weight_dtype

    def maybe_roundup_sizes(self, hidden_size: int, *arguments: object, **keywords: object) -> tuple[int, int]:
        self.moe.intermediate_size_per_partition_unpadded = self._share.width
        return hidden_size, self._share.width

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        with torch.device("cpu") if self._loading.cached else contextlib.nullcontext():
            self._loader.create_weights(layer=layer, **arguments)
        load_once_for_gate_and_up(layer, self.scheme)
        layer.get_expert_weights = self.block.slots
        if self._share.width * self.moe.tp_size != self._share.whole:
            layer._load_w13 = functools.partial(self._load_share, layer._load_w13)
            layer._load_w2 = functools.partial(self._load_share, layer._load_w2)

    def _load_share(self, load: Callable[..., None], *, loaded_weight: Tensor, shard_dim: int, **others: Any) -> None:
        load(
            **others | {"load_full": True}, loaded_weight=self._share.of(loaded_weight, shard_dim), shard_dim=shard_dim
        )

    def pieces(self, layer: nn.Module) -> Pieces:
        return _read(layer, self.scheme, biased=self._biased)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        tensors = {name: tensor for name, tensor in tensors_of(layer).items() if name.startswith(("w13_", "w2_"))}
        if any(tensor.numel() for tensor in tensors.values()):
            # vLLM 0.36 takes GPTQ's biases from the checkpoint even where the model declares none.
            if self.block.layer is None and self.scheme.layout == "gptq":
                self._biased |= any(tensors[name].any() for name in getattr(layer, "_loaded_expert_biases", ()))
            pieces = self.pieces(layer)
            self._loading.claim(layer, self.scheme, tensors, first=self.block.layer is None)
            self.block.offer(pieces)

    def apply(self, layer: nn.Module, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: object) -> Tensor:
        by_sequence = self.moe.is_sequence_parallel
        if not (self.moe.dp_size > 1 or by_sequence or self.moe.moe_parallel_config.use_all2all_kernels):
            return self.block.run(x, topk_ids, topk_weights)
        ranks = get_ep_group()
        x, topk_weights, topk_ids = ranks.dispatch(x, topk_weights, topk_ids, is_sequence_parallel=by_sequence)
        output: Tensor = ranks.combine(self.block.run(x, topk_ids, topk_weights), is_sequence_parallel=by_sequence)
        return output

    def apply_monolithic(self, layer: nn.Module, x: Tensor, **routing: object) -> Tensor:
        return self.block.run(x)

    @property
    def is_monolithic(self) -> bool:
        return self.block.fusion is not None

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    @property
    def supports_eplb(self) -> bool:
        return True

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    @property
    def supports_internal_mk(self) -> bool:
        """Or the runner would gather the ranks' tokens before it routes. A load balancer counts only a rank's own."""
        return True

    def describe(self) -> str:
        fusion = self.block.fusion
        parts = (
            "experts" if not fusion else "router, experts and shared expert" if fusion.shared else "router and experts"
        )
        return f"MoE layers ({parts}; {self.summary})"

    summary: str
    """The format and the backend."""


@functools.cache
def _named(name: str) -> type[ExpertsMethod]:
    """vLLM's weight loaders tell layouts apart by the name of the method's class."""
    return type(name, (ExpertsMethod,), {"__module__": __name__})


def _read(layer: nn.Module, scheme: Scheme, *, biased: bool) -> Pieces:
    def read(prefix: str) -> Any:
        tensors = tensors_of(layer, prefix)
        for name, tensor in tensors.items():
            # vLLM 0.26 transposes compressed-tensors' integers as it loads them.
            if scheme.layout == "packed" and tensor.ndim == 3 and getattr(layer, prefix + name).is_transposed:
                tensors[name] = tensor.mT
        if not biased:
            tensors.pop("bias", None)
        elif "bias" not in tensors:
            raise Declined("vLLM does not load the biases of these experts")
        return read_stack(scheme, tensors)

    return {"gate_up": read("w13_"), "down": read("w2_")}


@functools.cache
def _kernel_choices() -> dict[str, tuple[object, object]]:
    """Stand-ins for the functions with which a method chooses its kernels.

    With these it creates the same parameters on any hardware, and for shapes that none of its kernels takes.
    """

    def module(name: str) -> Any:
        return importlib.import_module(_LAYERS_PACKAGE + name)

    def constant(value: object) -> Callable[..., object]:
        return lambda *arguments, **keywords: value

    unquantized, integer, fp8, mxfp8, mxfp4, nvfp4 = (
        module(f"fused_moe.oracle.{name}") for name in ("unquantized", "int_wna16", "fp8", "mxfp8", "mxfp4", "nvfp4")
    )
    marlin = module("quantization.utils.marlin_utils")
    stand_ins = [
        (unquantized, "select_unquantized_moe_backend", constant((None, None))),
        (integer, "select_wna16_moe_backend", constant((integer.WNA16MoEBackend.MARLIN, None))),
        (fp8, "select_fp8_moe_backend", constant((None, None))),
        (fp8, "resolve_fp8_moe_weight_block_shape", lambda config, block, *others: (block, None)),
        (mxfp8, "select_mxfp8_moe_backend", constant((None, None))),
        (mxfp4, "select_mxfp4_moe_backend", constant((mxfp4.Mxfp4MoeBackend.MARLIN, object))),
        (mxfp4, "select_deepseek_v4_mxfp4_moe_backend", constant((mxfp4.Mxfp4MoeBackend.MARLIN, object))),
        (nvfp4, "select_nvfp4_moe_backend", constant((nvfp4.NvFp4MoeBackend.MARLIN, None))),
        (marlin, "check_moe_marlin_supports_layer", constant(True)),
        (marlin, "check_moe_marlin_supports_config", constant(True)),
        (marlin, "check_marlin_supported", constant(True)),
    ]
    return {name: (getattr(owner, name), new) for owner, name, new in stand_ins if hasattr(owner, name)}


def _activation(layer: Any) -> Activation:
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, offset = layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0
    function = name.removesuffix("_no_mul")
    if name == "swigluoai" and (alpha, limit, offset) in ((1.0, None, 0.0), (1.702, 7.0, 1.0)):
        return _GPT_OSS
    if name == "swigluoai_uninterleave" or (name == "silu" and (alpha, offset) == (1.0, 0.0)):
        return Activation("silu", alpha=alpha, limit=limit, up_offset=offset)
    if function in ("silu", "gelu", "gelu_tanh", "relu2") and (alpha, limit, offset) == (1.0, None, 0.0):
        return Activation(function)
    raise Declined(f"it lacks this model's activation, {name}")


def _shares(layer: Any, scheme: Scheme) -> list[Share]:
    whole, ranks = layer.moe_config.intermediate_size, layer.moe_config.tp_size
    shares = split(whole, scheme.granule, ranks)
    if ranks > 1 and scheme.ordered:
        raise Declined("activation order under tensor parallelism splits groups; add --enable-expert-parallel")
    if ranks > 1 and whole % scheme.granule:
        raise Declined("the experts' last group is short; add --enable-expert-parallel")
    if layer.activation.value != "swigluoai" or shares[0].width * ranks == whole:
        return shares
    # gpt-oss has a loader of its own, which gives every rank the longest share until nothing is left.
    longest = shares[0].width
    if scheme.layout != "mxfp4" or longest * (ranks - 1) >= whole:
        raise Declined(f"{ranks} ranks would cut the experts' groups; add --enable-expert-parallel")
    return [Share(start, min(longest, whole - start), whole) for start in range(0, whole, longest)]


def _sketch(layer: Any, loader: Any, width: int) -> nn.Module:
    """The parameters that the loader would create, without memory."""
    moe, sketch = layer.moe_config, nn.Module()
    sketch.hidden_size, sketch.intermediate_size_per_partition = moe.hidden_dim, width
    sketch.moe_config = moe
    with torch.device("meta"):
        copy.copy(loader).create_weights(
            layer=sketch,
            num_experts=moe.num_local_experts,
            hidden_size=moe.hidden_dim,
            intermediate_size_per_partition=width,
            params_dtype=layer.params_dtype,
            weight_loader=layer.weight_loader,
            global_num_experts=moe.num_experts,
            intermediate_size_full=moe.intermediate_size,
        )
    return sketch


def take_experts(layer: Any, make_stock: Callable[[], Any], loading: Loading) -> ExpertsMethod:
    """Called from the layer's constructor, before it has parameters."""
    moe = layer.moe_config
    if type(layer).__name__ not in _LAYERS or getattr(moe, "qat_activation_key", None) is not None:
        raise Declined(f"this model's {type(layer).__name__} computes more than plain experts")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise Declined("vLLM has fused the shared experts; unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS")
    activation = _activation(layer)
    with rebound(_LAYERS_PACKAGE, _kernel_choices()):
        loader = make_stock()
    scheme = scheme_of(loader)
    shares = _shares(layer, scheme)
    share = shares[moe.tp_rank]

    expert_map = None if layer._expert_map is None else layer._expert_map.tolist()
    experts = Experts(
        top_k=moe.experts_per_token,
        activation=activation,
        gated=moe.is_act_and_mul,
        interleaved=activation is _GPT_OSS,
        weight_on_input=layer.apply_router_weight_on_input,
        expert_map=expert_map,
    )
    if share.idle:
        experts = dataclasses.replace(experts, expert_map=[-1] * moe.num_experts)
    block = Block(layer.layer_name, experts, loading.options)

    # Every rank probes every width, for they must all come to the same decision.
    for width in sorted({other.width for other in shares}):
        try:
            pieces = _read(_sketch(layer, loader, width), scheme, biased=moe.has_bias)
        except (Error, ValueError, AssertionError, KeyError) as error:
            raise Declined(f"it cannot read what {type(loader).__name__} creates: {error!r}") from error
        if pieces["gate_up"].shape[1:] != (width * (1 + experts.gated), moe.hidden_dim):
            raise Declined(f"vLLM's {type(loader).__name__} does not load experts of this shape")
        plan = accepted(functools.partial(block.probe, pieces), binding=True)
        check_gain(plan, scheme.inputs)
        loading.check(scheme, plan)

    method = _named(type(loader).__name__)(loader, scheme, share, block, loading)
    method.summary = f"{pieces['down'].format} on {plan.backend}"
    return method
