"""Gives a model's layers the expert cache that MOE_EXPERT_CACHE asks for."""

import contextlib
import functools
import os
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader import utils
from vllm.utils.torch_utils import get_kv_cache_torch_dtype

from .. import Error, ExpertCache, Options
from .._engines.hooks import rebind
from .._engines.policy import Declined
from ._experts import ExpertsMethod

# What a size of "auto" leaves for the peak of vLLM's profiling run, which is either sampling or a whole batch's pass.
_SAMPLING_BYTES_PER_LOGIT = 32
_PASS_BYTES_PER_HIDDEN_VALUE = 64
# The share of the GPU that "auto" leaves free in any case.
_MARGIN = 0.1


def check_settings(config: Any) -> None:
    if config.parallel_config.enable_eplb:
        raise Declined("--enable-eplb moves experts between GPUs, where the cache has only some of them")
    if config.model_config.enable_sleep_mode:
        raise Declined("--enable-sleep-mode would not free the cache's GPU memory")


def threads(config: Any) -> Options:
    """The ranks on a machine share its cores."""
    parallel = config.parallel_config
    ranks = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    return {"threads": max(len(os.sched_getaffinity(0)) // ranks, 1)} if ranks > 1 else {}


def _kv_cache_bytes(config: Any) -> int:
    """What was asked for, or else enough for one sequence of the greatest length, without which vLLM does not start."""
    if given := config.cache_config.kv_cache_memory_bytes:
        return int(given)
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_kv_heads(parallel) * (1 if model.use_mla else 2)
    values = model.get_num_layers_by_block_type(parallel) * heads * model.get_head_size() * model.max_model_len
    return int(values * get_kv_cache_torch_dtype(config.cache_config.cache_dtype, model.dtype).itemsize)


def _reserve_bytes(config: Any, device: torch.device) -> int:
    """What vLLM is yet to take, or to leave alone. Its other weights are on the GPU already."""
    model, scheduler = config.model_config, config.scheduler_config
    peak = max(
        scheduler.max_num_seqs * model.get_vocab_size() * _SAMPLING_BYTES_PER_LOGIT,
        scheduler.max_num_batched_tokens * model.get_hidden_size() * _PASS_BYTES_PER_HIDDEN_VALUE,
    )
    unused = 0 if config.cache_config.kv_cache_memory_bytes else 1 - config.cache_config.gpu_memory_utilization
    left_alone = max(unused - _MARGIN, 0) * torch.cuda.get_device_properties(device).total_memory
    return int(_kv_cache_bytes(config) + peak + left_alone)


@functools.cache
def _leave_experts_on_the_host() -> None:
    """vLLM 0.26 moves a layer's parameters to the GPU before it hands them over, and there may be no room."""
    stock = utils.device_loading_context

    def device_loading_context(module: nn.Module, device: torch.device) -> Any:
        method = getattr(module, "quant_method", None)
        stays = isinstance(method, ExpertsMethod) and method.block.cache is not None
        return contextlib.nullcontext(module) if stays else stock(module, device)

    rebind("vllm.", {"device_loading_context": (stock, device_loading_context)})


def attach(size: str, layers: list[Any], config: Any, device: torch.device) -> str:
    """Fails before any weight is read if memory is short. Returns words for the log."""
    methods: list[ExpertsMethod] = [layer.quant_method for layer in layers]
    plans = [m.block.probe(m.pieces(layer), m.block.fusion) for m, layer in zip(methods, layers, strict=True)]
    reserve = _reserve_bytes(config, device) if size.strip().lower() == "auto" and device.type == "cuda" else 0
    # vLLM holds every expert in host memory before we get the first, and we free them a layer at a time.
    cache = ExpertCache(size, plans, reserve_bytes=reserve, gradual=True)
    try:
        info = cache.info()
    except Error as error:
        raise type(error)(f"MOE_EXPERT_CACHE={size}: {error}") from error
    for method in methods:
        method.block.cache = cache
    _leave_experts_on_the_host()
    return (
        f"an expert cache of {info.device_bytes / 2**30:.2f} GiB, for {info.resident_experts} of {info.experts} experts"
    )
