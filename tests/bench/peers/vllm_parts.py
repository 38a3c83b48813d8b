"""Pieces of vLLM, taken from its installed files without importing it, which would need its whole engine."""

import ast
import functools
import importlib.metadata
import json
import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

MOE = "model_executor/layers/fused_moe"
QUANTIZATION = "model_executor/layers/quantization/utils"

# The globals of vLLM's functions: what they would have imported, as it is on Hopper with default settings.
SURROUNDINGS: dict[str, Any] = {
    "__name__": "vllm",
    "Any": Any,
    "FakeTensor": (),
    "functools": functools,
    "json": json,
    "math": math,
    "os": os,
    "torch": torch,
    "triton": triton,
    "tl": tl,
    "ops": torch.ops._moe_C,
    "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
    "current_platform": SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_integrated_gpu=lambda _: False,
        get_device_capability=lambda _: (9, 0),
        is_device_capability=lambda wanted: wanted == 90,
        is_device_capability_family=lambda wanted: wanted == 90,
    ),
    "next_power_of_2": triton.next_power_of_2,
    "resolve_moe_use_td": lambda: False,
    "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
    "set_triton_allocator": lambda _: None,  # only descriptors that a kernel makes need it
}


def path_of(file: str) -> Path:
    return Path(str(importlib.metadata.distribution("vllm").locate_file(f"vllm/{file}")))


def take(file: str, *names: str, **given: Any) -> SimpleNamespace:
    """Runs the definitions of `names` in one of vLLM's files."""
    path = path_of(file)
    module = ast.parse(path.read_bytes())
    module.body = [
        node
        for node in module.body
        if (isinstance(node, ast.FunctionDef) and node.name in names and "@overload" not in ast.unparse(node))
        or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names)
    ]
    scope = SURROUNDINGS | given
    exec(compile(module, path, "exec"), scope)
    return SimpleNamespace(**scope)


# Both keep to PyTorch's stable interface, so they load on other versions than the one that vLLM asks for.
for library in ("_C", "_moe_C"):
    torch.ops.load_library(path_of(f"{library}_stable_libtorch.abi3.so"))

align = take(f"{MOE}/moe_align_block_size.py", "moe_align_block_size").moe_align_block_size


def silu_and_mul(products: torch.Tensor) -> torch.Tensor:
    inner = products.new_empty(len(products), products.shape[1] // 2)
    torch.ops._C.silu_and_mul(inner, products)
    return inner


def sum_slots(products: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    output = torch.empty_like(input)
    torch.ops._moe_C.moe_sum(products.view(len(input), -1, input.shape[1]), output)
    return output


class Permutation:
    """vLLM's kernels for layers whose GEMMs take each expert's rows side by side."""

    def __init__(self, tokens: int, top_k: int, experts: int) -> None:
        self.top_k, self.experts = top_k, experts
        self.pairs = torch.arange(tokens * top_k, dtype=torch.int32).view(tokens, top_k)
        self.offsets = torch.empty(experts + 1, dtype=torch.int64)
        self.rows, self.sources, *scratch = (torch.zeros_like(self.pairs) for _ in range(5))
        size = torch.ops._moe_C.moe_permute_sort_workspace_size(tokens * top_k, experts)
        self.scratch = torch.empty(size, dtype=torch.int8), *scratch

    def sort(self, ids: torch.Tensor) -> None:
        """Sets the first row of each expert, and the row of each pair."""
        torch.ops._moe_C.moe_prepare_scatter(
            ids, self.pairs, None, self.experts, self.experts, self.offsets, self.rows, *self.scratch
        )

    def gather(self, input: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Sorts, and copies each pair's token to its row."""
        rows = input.new_empty(ids.numel(), input.shape[1])
        torch.ops._moe_C.moe_permute_with_scratch(
            *(input, ids, self.pairs, None, self.experts, self.experts, self.top_k),
            *(rows, self.offsets, self.rows, self.sources.view(-1), *self.scratch),
        )
        return rows

    def combine(self, products: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        output = products.new_empty(len(weights), products.shape[1])
        torch.ops._moe_C.moe_unpermute(products, weights, self.rows.view(-1), self.offsets, self.top_k, output)
        return output
