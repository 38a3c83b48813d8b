"""Builds an MoE model with our method in its layers, if its settings allow."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend, is_moe_runner_backend_explicit
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel
from torch import nn

from .. import Options
from .._engines.policy import Declined, Report
from .._engines.settings import cache_refusal, cache_size, forced_backend
from . import logger
from ._experts import ExpertsMethod
from ._routers import take_routers

# These fill the parameters that a layer creates. The others restore what SGLang's own kernels had packed.
_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "runai_streamer", "mistral", "pt", "npcache", "dummy")

# Many of SGLang's models hand their experts' parameters to kernels of their own, or apply a part of the routing
# themselves. So a module of sglang.srt.models is listed only once a test has shown that its block is right.
_FAMILIES = (
    *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_vl_moe", "mixtral", "granitemoe", "olmoe", "gpt_oss"),
    *("deepseek_v2", "glm4_moe", "glm4_moe_lite", "minimax_m2", "hunyuan", "ernie4"),
)

# With the others that SGLang may choose, a model's own code changes its routing to suit them.
_PLAIN_RUNNERS = ("auto", "triton", "marlin")


def _check_device(device: torch.device) -> None:
    if not forced_backend():
        raise Declined("no gain has been measured under SGLang; to try it, set MOE_BACKEND to one of `moe backends`")
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise Declined("SGLang lays out and scales experts differently on this device, which has not been tested")


def _check_settings(model_config: Any, load_config: Any) -> None:
    settings, runner, all_to_all = get_exec(), get_moe_runner_backend(), get_moe_a2a_backend()
    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    options = {
        "--enable-lora": get_lora().enable_lora or get_lora().lora_paths,
        f"--moe-runner-backend {runner.value}": is_moe_runner_backend_explicit(runner),
        f"--moe-a2a-backend {all_to_all.value}": not all_to_all.is_none(),
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
        "--weight-cache-mode": get_model().weight_cache_mode != "off",
        "--remote-instance-weight-loader-start-seed-via-transfer-engine": (
            get_model().remote_instance_weight_loader_start_seed_via_transfer_engine
        ),
        "--elastic-ep-backend": settings.moe.elastic_ep_backend,
        "--enable-paged-experts": settings.moe.enable_paged_experts,
        "--kt-weight-path": settings.moe.kt_weight_path,
        "--dwdp-size": get_parallel().dwdp_size > 1,
        "--cpu-offload-gb": settings.offload.cpu_offload_gb > 0,
        "--offload-group-size": settings.offload.offload_group_size > 0,
        "--enable-memory-saver": settings.features.enable_memory_saver,
        "--enable-nvidia-megakernel": settings.kernel.enable_nvidia_megakernel,
        "--enable-torch-compile": settings.graph.enable_torch_compile,
    }
    for option, used in options.items():
        if used:
            raise Declined(f"{option} needs SGLang's own kernels; start without it to use ours")
    if runner.value not in _PLAIN_RUNNERS:
        raise Declined(f"SGLang has arranged this model for its {runner.value} kernels")
    model = get_model_architecture(model_config)[0]
    if model.__module__.removeprefix("sglang.srt.models.") not in _FAMILIES:
        raise Declined(f"it has not been tested with SGLang's {model.__name__}")


class Builder:
    """Stands in for the constructor of FusedMoE while one model is built."""

    def __init__(self, construct: Callable[..., None], model_config: Any, load_config: Any) -> None:
        self._construct, self._model_config, self._load_config = construct, model_config, load_config
        self._device = torch.empty(0).device
        self._options: Options = {
            "device": self._device,
            "dtype": model_config.dtype,
            "batch_invariant": get_exec().deterministic.enable_deterministic_inference,
        }
        if self._device.type == "cpu":
            self._options["threads"] = torch.get_num_threads()
        self._report = Report("SGLang", logger)
        # SGLang prints every logger, and the library has a line for each part of each layer.
        library = logging.getLogger("moe_runtime")
        if library.level == logging.NOTSET and library.getEffectiveLevel() == logging.INFO:
            library.setLevel(logging.WARNING)

    def construct(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        if cache_size():
            raise cache_refusal("it has no expert cache under SGLang")
        call = inspect.signature(self._construct).bind(layer, *arguments, **keywords)
        given = {name: value for name, value in call.arguments.items() if name != "self"}
        try:
            _check_device(self._device)
            _check_settings(self._model_config, self._load_config)
            if type(layer) is not FusedMoE or given.get("quant_method") is not None:
                raise Declined(f"this model's {type(layer).__name__} computes more than plain experts")
            self._probe(given)
            given["quant_method"] = self._method()
        except Declined as reason:
            self._report.left(reason)
        self._construct(layer, **given)

    def finish(self, model: nn.Module) -> None:
        take_routers(model)
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, ExpertsMethod):
                self._report.took(method.block.name, method.describe(module))

    def log(self) -> None:
        if get_parallel().tp_rank == 0:
            self._report.log()

    def _method(self, rank: int | None = None) -> ExpertsMethod:
        return ExpertsMethod(self._options, dummy=self._load_config.load_format == "dummy", rank=rank)

    def _probe(self, given: dict[str, Any]) -> None:
        """Builds the layer without memory, as the first rank and as the last, whose shares are the two extremes.

        Every rank probes both, for they must all come to the same decision.
        """
        for rank in sorted({0, get_parallel().moe_tp_size - 1}):
            sketch, method = FusedMoE.__new__(FusedMoE), self._method(rank)
            with torch.device("meta"):
                self._construct(sketch, **given | {"quant_method": method})
            method.probe(sketch)
