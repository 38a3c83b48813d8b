"""Gives a model's layers the expert cache that MOE_EXPERT_CACHE asks for."""

import contextlib
import functools
import math
import os
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader import reload, utils
from vllm.utils.torch_utils import get_kv_cache_torch_dtype

from .. import Error, ExpertCache, Options
from .._engines.hooks import rebind
from .._engines.policy import Declined
from .._engines.settings import cache_size
from ._experts import ExpertsMethod

# What a size of "auto" leaves for the peak of vLLM's profiling run, which is sampling, a whole batch's pass or
# an encoder's, and for its graphs.
_SAMPLING_BYTES_PER_LOGIT = 32
_PASS_BYTES_PER_HIDDEN_VALUE = 64
_ENCODER_BYTES = 2 << 30
_GRAPH_BYTES = 1 << 30
# The share of the GPU that "auto" leaves free in any case.
_MARGIN = 0.1


def size_for(model_config: Any, config: Any) -> str:
    """Empty for no cache, as for a draft model, which is small and runs often."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    target = config.speculative_config and config.speculative_config.target_model_config
    return "" if model_config is draft and draft is not target else cache_size()


def _is_automatic(size: str) -> bool:
    return size.strip().lower() == "auto"


def check_settings(size: str, config: Any) -> None:
    if _is_automatic(size) and config.speculative_config:
        raise Declined("it cannot tell how much memory speculative decoding will need; give a size, such as 8GiB")
    if config.parallel_config.enable_eplb:
        raise Declined("--enable-eplb moves experts between GPUs, where the cache has only some of them")
    if config.model_config.enable_sleep_mode:
        raise Declined("--enable-sleep-mode would not free the cache's GPU memory")


def threads(config: Any) -> Options:
    """The ranks on a machine share its cores."""
    parallel = config.parallel_config
    ranks = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    return {"threads": max(len(os.sched_getaffinity(0)) // ranks, 1)} if ranks > 1 else {}


def _state_bytes(layer: Any) -> int:
    """Of one sequence, in a recurrent layer."""
    states = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in states)


def _kv_cache_bytes(model: nn.Module, config: Any) -> int:
    """What was asked for, or else the least with which vLLM starts.

    That is one sequence of the greatest length and, with recurrent layers, a block for each sequence of a batch.
    """
    if given := config.cache_config.kv_cache_memory_bytes:
        return int(given)
    settings, parallel = config.model_config, config.parallel_config
    layers = settings.get_num_layers_by_block_type(parallel)
    heads = settings.get_num_kv_heads(parallel) * (1 if settings.use_mla else 2)
    value_bytes = get_kv_cache_torch_dtype(config.cache_config.cache_dtype, settings.dtype).itemsize
    states = [_state_bytes(layer) for layer in model.modules() if isinstance(layer, MambaBase)]
    longest = layers * heads * settings.get_head_size() * settings.max_model_len * value_bytes + sum(states)
    return int(max(longest, config.scheduler_config.max_num_seqs * layers * max(states, default=0)))


def _reserve_bytes(model: nn.Module, config: Any, device: torch.device) -> int:
    """What vLLM is yet to take, or to leave alone. Its other weights are on the GPU already."""
    settings, scheduler, kv = config.model_config, config.scheduler_config, config.cache_config
    peak = max(
        scheduler.max_num_seqs * settings.get_vocab_size() * _SAMPLING_BYTES_PER_LOGIT,
        scheduler.max_num_batched_tokens * settings.get_hidden_size() * _PASS_BYTES_PER_HIDDEN_VALUE,
        _ENCODER_BYTES * settings.is_multimodal_model,
    )
    used = getattr(kv, "resolved_gpu_memory_utilization", kv.gpu_memory_utilization)
    unused = 0 if kv.kv_cache_memory_bytes else max(1 - used - _MARGIN, 0)
    left_alone = unused * torch.cuda.get_device_properties(device).total_memory
    return int(_kv_cache_bytes(model, config) + peak + _GRAPH_BYTES + left_alone)


@functools.cache
def _leave_experts_on_the_host() -> None:
    """vLLM 0.26 moves a layer's parameters to the GPU before it hands them over, and there may be no room."""
    stock = utils.device_loading_context

    def device_loading_context(module: nn.Module, device: torch.device) -> Any:
        method = getattr(module, "quant_method", None)
        stays = isinstance(method, ExpertsMethod) and method.block.cache is not None
        return contextlib.nullcontext(module) if stays else stock(module, device)

    rebind("vllm.", {"device_loading_context": (stock, device_loading_context)})


def attach(size: str, model: nn.Module, layers: list[Any], config: Any, device: torch.device) -> str:
    """Fails before any weight is read if memory is short. Returns words for the log."""
    methods: list[ExpertsMethod] = [layer.quant_method for layer in layers]
    plans = [m.block.probe(m.pieces(layer), m.block.fusion) for m, layer in zip(methods, layers, strict=True)]
    reserve = _reserve_bytes(model, config, device) if _is_automatic(size) and device.type == "cuda" else 0
    try:
        info = ExpertCache(size, plans, reserve_bytes=reserve).info()
    except Error as error:
        raise type(error)(f"MOE_EXPERT_CACHE={size}: {error}") from error
    # vLLM will hold every expert in host memory before we get the first, and we free them a layer at a time.
    cache = ExpertCache(size, plans, reserve_bytes=reserve, gradual=True)
    for layer in layers:
        layer.quant_method.block.cache = cache
        reload.layerwise.get_layerwise_info(layer).restore_device = torch.device("cpu")
    _leave_experts_on_the_host()
    return (
        f"an expert cache of {info.device_bytes / 2**30:.2f} GiB, for {info.resident_experts} of {info.experts} experts"
    )
