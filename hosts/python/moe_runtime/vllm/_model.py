"""Builds an MoE model with our methods in it, if its settings allow."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.utils import get_model_architecture

from .. import Options
from .._engines.policy import Declined, Report, check_device
from .._engines.settings import cache_refusal
from . import _cache, _reload, logger
from ._blocks import hide_from_compiler, take_around_experts
from ._experts import ExpertsMethod, take_experts
from ._linear import take_projections
from ._loading import Loading

# These fill the parameters that a layer creates. The others restore what vLLM's own kernels had packed.
_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("mistral", "pt", "npcache", "dummy"),
)

# Most models in the package vllm.models hand their experts' parameters to kernels of their own. These do not.
_PLAIN_MODELS = ("qwen3_5", "nemotron_h", "deepseek_v32", "minicpm5_moe")

# Of a GPU's memory, which leaves room for a model's other weights.
_EXPERTS_SHARE = 0.8


def _check_settings(config: Any, model_config: Any) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    package = get_model_architecture(model_config)[0].__module__.split(".")
    dispatches = parallel.enable_expert_parallel and parallel.all2all_backend != "allgather_reducescatter"
    options = {
        "--enable-lora": config.lora_config is not None,
        f"--moe-backend {config.kernel_config.moe_backend}": config.kernel_config.moe_backend != "auto",
        f"--load-format {config.load_config.load_format}": config.load_config.load_format not in _LOAD_FORMATS,
        f"--all2all-backend {parallel.all2all_backend}": dispatches,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb > 0,
        "--offload-group-size": offload.prefetch.offload_group_size > 0,
        "--monokernel": isinstance(config.additional_config, dict) and "decode_backend" in config.additional_config,
        "VLLM_MARLIN_INPUT_DTYPE": bool(os.environ.get("VLLM_MARLIN_INPUT_DTYPE")),
        "VLLM_RELOAD_MODE=direct": os.environ.get("VLLM_RELOAD_MODE") == "direct",
    }
    for option, used in options.items():
        if used:
            raise Declined(f"{option} needs vLLM's own kernels; start without it to use ours")
    if package[:2] == ["vllm", "models"] and package[2] not in _PLAIN_MODELS:
        raise Declined(f"vLLM has kernels of its own for {package[2]}")


def _room_for_a_layer(config: Any, model_config: Any, device: torch.device) -> float:
    """With sleep mode, what we free while packing is not returned until the whole model is loaded."""
    if not config.model_config.enable_sleep_mode or device.type != "cuda":
        return math.inf
    memory = torch.cuda.get_device_properties(device).total_memory
    return float(memory * _EXPERTS_SHARE / 2 / model_config.get_num_layers(config.parallel_config))


def build(initialize: Callable[[], nn.Module], config: Any, model_config: Any) -> nn.Module:
    device = torch.device(config.device_config.device)
    options: Options = {"device": device, "dtype": model_config.dtype, "batch_invariant": envs.VLLM_BATCH_INVARIANT}
    if device.type == "cpu":
        options["threads"] = torch.get_num_threads()
    size = _cache.size_for(model_config, config)
    if size:
        options.update(_cache.threads(config))
    parallel = config.parallel_config
    loading = Loading(
        options,
        dummy=config.load_config.load_format == "dummy",
        trained=bool(parallel.worker_extension_cls) or parallel.distributed_executor_backend == "external_launcher",
        cached=bool(size),
        layer_bytes=_room_for_a_layer(config, model_config, device),
    )
    report = Report("vLLM", logger)
    stock = RoutedExperts._get_quant_method

    def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        def make_stock() -> Any:
            return stock(layer, prefix, quant_config, moe_config)

        try:
            check_device(device)
            _check_settings(config, model_config)
            if size:
                _cache.check_settings(size, config)
            return take_experts(layer, make_stock, loading)
        except Declined as reason:
            if size:
                raise cache_refusal(reason) from None
            report.left(reason)
        return make_stock()

    # vLLM's registry of replacements goes by exact class, so it misses subclasses, and admits one plugin only.
    RoutedExperts._get_quant_method = get_quant_method
    try:
        model = initialize()
    except Exception:
        report.log()  # vLLM may have refused what we left to it
        raise
    finally:
        RoutedExperts._get_quant_method = stock

    layers: list[Any] = [m for m in model.modules() if isinstance(getattr(m, "quant_method", None), ExpertsMethod)]
    notes = []
    if layers:
        take_around_experts(model, config, loading)
        hide_from_compiler(model)
        for layer in layers:
            report.took(layer.quant_method.block.name, layer.quant_method.describe())
        if size:
            notes.append(_cache.attach(size, model, layers, config, device))
        if config.kernel_config.linear_backend == "auto":
            take_projections(model, loading, report)
        _reload.watch()
        _enter_in_compile_key(report.digest())
    elif size and parallel.pipeline_parallel_size == 1:
        raise cache_refusal("this model has experts of its own kind")
    if get_tensor_model_parallel_rank() == 0:
        report.log(*notes)
    return model


def _enter_in_compile_key(digest: str) -> None:
    """Otherwise vLLM would load graphs that it had compiled without us. Its variables are a part of the key."""
    earlier = envs.environment_variables.get("MOE_RUNTIME_LAYERS", str)()  # a draft model is built after its target
    envs.environment_variables["MOE_RUNTIME_LAYERS"] = lambda: earlier + digest
