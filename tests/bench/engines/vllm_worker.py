"""Runs inside vLLM's worker, which imports it as an extension before it loads the model."""

import collections
import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

# Small enough that a token's embedding stays the largest part of its hidden state, which spreads the routing.
# Attention adds much the same to every token of a sequence, which would grow from layer to layer, so it is smaller yet.
WEIGHT_DEVIATION, ATTENTION_OUTPUT_DEVIATION = 0.01, 0.002
INT4_DEVIATION, FP4_DEVIATION, FP8_DEVIATION = 4.0, 2.9, 64.0
FP4_SCALE_BYTE = 127 - 8
POOL = 1 << 24
IDLE_MICROSECONDS = 5  # a longer gap between two kernels is the host's doing


def _tile(tensor: Tensor, pool: Tensor) -> None:
    """Each piece starts anywhere in the pool. Layers with the same weights would all push the tokens the same way."""
    for part in tensor.view(-1).view(torch.uint8).split(POOL // 2):
        start = int(torch.randint(POOL // 2, (), device="cpu"))
        part.copy_(pool[start : start + len(part)])


def _fill(loader: Any, model: nn.Module, model_config: Any) -> None:
    """vLLM's dummy weights leave codes empty and activations near zero, which is faster than any real model."""
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    torch.manual_seed(0)
    nibbles = torch.randint(1, 16, (2, POOL), dtype=torch.uint8, device=device)  # -7 to 7, whose mean is zero
    pools = {
        torch.int32: nibbles[0] | nibbles[1] << 4,
        torch.uint8: torch.randint(0, 256, (POOL,), dtype=torch.uint8, device=device),
        torch.float8_e4m3fn: (torch.randn(POOL, device=device) * FP8_DEVIATION)
        .to(torch.float8_e4m3fn)
        .view(torch.uint8),
    }
    for path, module in model.named_modules():
        deviation = ATTENTION_OUTPUT_DEVIATION if path.endswith(("o_proj", "out_proj")) else WEIGHT_DEVIATION
        for name, parameter in module.named_parameters(recurse=False):
            tensor, kind = parameter.data, type(module).__name__
            if name.endswith("weight_scale") and tensor.element_size() == 1:
                tensor.fill_(FP4_SCALE_BYTE if tensor.dtype is torch.uint8 else 1)
            elif "weight_scale" in name:
                codes = FP8_DEVIATION if "inv" in name else FP4_DEVIATION if "scale_2" in name else INT4_DEVIATION
                tensor.fill_(deviation / codes)
            elif "input_scale" in name:
                tensor.fill_(0.01)
            elif "scale" in name or "g_idx" in name or "shape" in name:
                continue
            elif tensor.dtype in pools:
                _tile(tensor, pools[tensor.dtype])
            elif "Norm" in kind:
                tensor.fill_(0 if "Gemma" in kind or "Qwen3_5" in kind else 1)  # those add 1
            else:
                tensor.normal_(0, 1 if path.endswith(("embed_tokens", "embedding")) else deviation)


DummyModelLoader.load_weights = _fill


class Extension:
    model_runner: Any

    def _modules(self) -> dict[str, Any]:
        return dict(self.model_runner.get_model().named_modules())

    def watch_routing(self) -> None:
        """Counts each expert's tokens in the last layer, for batches that are too long to be graphs."""
        modules = self._modules()
        path = [path for path, module in modules.items() if isinstance(module, MoERunner)][-1]
        runner, block = modules[path], modules[path.rpartition(".")[0]]
        weight = (block.gate if hasattr(block, "gate") else block.router).weight
        stock = runner._forward_impl
        self._loads = torch.zeros(len(weight), device=weight.device)

        def forward(hidden: Tensor, *others: Any) -> Any:
            ids = (hidden[:, : weight.shape[1]] @ weight.T).topk(runner.moe_config.experts_per_token).indices
            self._loads += ids.flatten().bincount(minlength=len(weight))
            return stock(hidden, *others)

        runner._forward_impl = forward

    def watch_kernels(self) -> None:
        self._kernels = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._kernels.start()

    def kernel_times(self) -> dict[str, list[float]]:
        """Launches and microseconds. Kernels overlap, so each counts from the end of the one before it."""
        torch.cuda.synchronize()
        self._kernels.stop()
        events = [event for event in self._kernels.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        events.sort(key=lambda event: event.time_range.end)
        totals: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0.0])
        for before, event in itertools.pairwise(events):
            gap = event.time_range.start - before.time_range.end
            idle = gap if gap > IDLE_MICROSECONDS else 0
            for name, time in (event.name, event.time_range.end - before.time_range.end - idle), ("idle", idle):
                totals[name][0] += time > 0
                totals[name][1] += time
        return dict(sorted(totals.items(), key=lambda item: -item[1][1]))

    def facts(self) -> dict[str, Any]:
        methods = [getattr(module, "quant_method", None) for module in self._modules().values()]
        on_gpu = torch.cuda.is_initialized()
        cache = next((method.block.cache for method in methods if method and hasattr(method, "block")), None)
        return {
            "cache": cache and dataclasses.asdict(cache.info()),
            "device": torch.cuda.get_device_name() if on_gpu else "CPU",
            "blocks": sum(method.block.runs > 0 for method in methods if method and hasattr(method, "block")),
            "projections": sum(method.dense.runs > 0 for method in methods if method and hasattr(method, "dense")),
            "busiest_expert": float(self._loads.max() / self._loads.mean()),
            "experts_used": float((self._loads > 0).float().mean()),
            "held_bytes": torch.cuda.memory_allocated() if on_gpu else 0,
            "weights_bytes": int(self.model_runner.model_memory_usage) if on_gpu else 0,
        }

    def peak_bytes(self) -> int:
        """Since the last call."""
        if not torch.cuda.is_initialized():
            return 0
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return int(peak)
