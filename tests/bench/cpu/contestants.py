"""One layer of routed experts on each contestant. Each packs the same bf16 weights in its own way."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import moe_runtime as moe
import torch
from torch import Tensor

Run = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From inputs, expert ids and routing weights to outputs."""
Product = Callable[[Tensor], Tensor]

INT4_GROUP = 256  # the largest that PyTorch's kernel takes
KT_TOKEN_STEP = 32  # kt-kernel's buffers hold a multiple of this


@dataclass
class Problem:
    """Stacks of [experts, outputs, inputs]."""

    gate: Tensor
    up: Tensor
    down: Tensor
    top_k: int
    most_tokens: int
    threads: int


def ours(problem: Problem, format_name: str) -> Run:
    layer = moe.Layer.from_weights(
        problem.gate,
        problem.up,
        problem.down,
        top_k=problem.top_k,
        quantize=None if format_name == "bf16" else format_name,
        int8_inputs=True,
        backend="cpu",
        threads=problem.threads,
    )
    workspace = torch.zeros(layer.workspace_bytes(problem.most_tokens), dtype=torch.uint8)

    def run(inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = torch.empty_like(inputs)
        return layer.run(inputs, output, expert_ids=ids.int(), expert_weights=weights, workspace=workspace)

    return run


def _bf16_product(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], "")


def _to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(-1, keepdim=True).float() / 127
    return (values / scales).round().to(torch.int8), scales


def _int8_product(weight: Tensor) -> Product:
    codes, scales = _to_int8(weight)

    def product(rows: Tensor) -> Tensor:
        row_codes, row_scales = _to_int8(rows)
        return (torch._int_mm(row_codes, codes.t()) * row_scales * scales.t()).bfloat16()

    return product


def _int4_product(weight: Tensor) -> Product:
    groups = weight.view(len(weight), -1, INT4_GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 7
    codes = ((groups / scales).round() + 8).int().view(weight.shape)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales_and_zeros = torch.cat([scales, torch.zeros_like(scales)], -1).transpose(0, 1).contiguous()
    return lambda rows: torch._weight_int4pack_mm_for_cpu(rows, packed, INT4_GROUP, scales_and_zeros)


def pytorch(problem: Problem, format_name: str) -> Run:
    """Pairs sorted by expert, and a product on packed weights for each, with gate and up fused."""
    pack = {"bf16": _bf16_product, "int8-channel": _int8_product, "int4-channel": _int4_product}[format_name]
    gate_up = [pack(torch.cat(pair)) for pair in zip(problem.gate, problem.up, strict=True)]
    down = [pack(weight) for weight in problem.down]

    def run(inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order = ids.flatten().argsort()
        counts = ids.flatten().bincount(minlength=len(down)).tolist()

        def multiply(products: list[Product], rows: Tensor) -> Tensor:
            return torch.cat([f(part) for f, part in zip(products, rows.split(counts), strict=True) if len(part)])

        gate, up = multiply(gate_up, inputs[order // problem.top_k]).chunk(2, -1)
        results = multiply(down, torch.nn.functional.silu(gate) * up)[order.argsort()]
        return torch.bmm(weights.bfloat16()[:, None], results.view(*ids.shape, -1))[:, 0]

    return run


@functools.cache
def _kt_extension(threads: int) -> tuple[Any, Any]:
    """Its compiled module alone, as the package around it needs a serving stack; and its threads."""
    package = importlib.util.find_spec("kt_kernel")
    if not package or not package.submodule_search_locations:
        raise ImportError("kt-kernel is not installed")
    variant = "amx" if "amx_tile" in Path("/proc/cpuinfo").read_text() else "avx512_bf16"
    path = next(Path(package.submodule_search_locations[0]).glob(f"_kt_kernel_ext_{variant}.*.so"))
    spec = importlib.util.spec_from_file_location("kt_kernel_ext", path)
    assert spec
    extension = importlib.util.module_from_spec(spec)
    config = extension.WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [threads]
    return extension, extension.CPUInfer(config)


def kt_kernel(problem: Problem, format_name: str) -> Run:
    extension, pool = _kt_extension(problem.threads)
    experts, width, hidden = problem.up.shape
    on_gpu = torch.zeros(experts, dtype=torch.bool)
    config = extension.moe.MOEConfig(experts, problem.top_k, hidden, width, on_gpu.data_ptr())
    config.pool, config.max_len = pool.backend_, -(-problem.most_tokens // KT_TOKEN_STEP) * KT_TOKEN_STEP
    config.gate_proj, config.up_proj, config.down_proj = (
        w.data_ptr() for w in (problem.gate, problem.up, problem.down)
    )
    name = {"bf16": "AMXBF16_MOE", "int8-channel": "AMXInt8_MOE", "int4-channel": "AMXInt4_MOE"}[format_name]
    layer = getattr(extension.moe, name)(config)
    identity = torch.arange(experts)
    pool.submit(layer.load_weights_task(identity.data_ptr()))
    pool.sync()

    def run(inputs: Tensor, ids: Tensor, weights: Tensor, _kept: Tensor = on_gpu) -> Tensor:
        output = torch.empty_like(inputs)
        tokens = torch.tensor([len(inputs)], dtype=torch.int32)
        pointers = (tensor.data_ptr() for tensor in (ids, weights, inputs, output))
        pool.submit(layer.forward_task(tokens.data_ptr(), problem.top_k, *pointers, False))
        pool.sync()
        return output

    return run
