"""Times two parts of Qwen3-30B-A3B against vLLM's kernels on a Hopper GPU: the int4 projections, and bf16 experts."""

import functools
from collections.abc import Callable, Sequence

import torch
from moe_runtime import Layer, Linear, Matrix
from moe_runtime.torch import MoE
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.scalar_type import scalar_types

TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
EXPERTS, TOP_K, HIDDEN, WIDTH, GROUP = 128, 8, 2048, 768, 128
PROJECTIONS = ((5120, 2048), (2048, 4096))
COPIES, REPLAYS = 24, 5  # that many of a projection do not fit the L2 cache


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    begin.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) * 1e3 / (REPLAYS * len(calls))


def time_projection(rows: int, cols: int) -> None:
    codes = [torch.randint(-(2**31), 2**31 - 1, (rows, cols // 8), dtype=torch.int32) for _ in range(COPIES)]
    scales, kind = torch.rand(rows, cols // GROUP).bfloat16() / 100, scalar_types.uint4b8
    linears = [Linear.from_weights(Matrix.compressed_tensors(c, scales), device="cuda", mutable=True) for c in codes]
    packed = [ops.machete_prepack_B(c.t(), torch.bfloat16, kind, torch.bfloat16) for c in codes]
    machete = functools.partial(ops.machete_mm, b_type=kind, b_group_scales=scales.t().contiguous(), b_group_size=GROUP)
    for tokens in TOKENS:
        x = torch.randn(tokens, cols).bfloat16()
        output = x.new_empty(tokens, rows)
        ours = microseconds([functools.partial(linear.run, x, output) for linear in linears])
        theirs = microseconds([functools.partial(machete, a=x, b_q=weight) for weight in packed])
        print(f"int4 {rows} x {cols}, {tokens} tokens: ours {ours:.1f} us, Machete {theirs:.1f}", flush=True)


def time_experts() -> None:
    gate_up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, dtype=torch.bfloat16) / 50
    down = torch.randn(EXPERTS, HIDDEN, WIDTH, dtype=torch.bfloat16) / 50
    gate, up = Matrix.plain(gate_up).split()
    layer = MoE(Layer.from_weights(gate, up, down, top_k=TOP_K, device="cuda", mutable=True, num_ids=0))
    for tokens in TOKENS:
        x, weights = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, TOP_K)
        routings = [torch.rand(tokens, EXPERTS).topk(TOP_K).indices.int() for _ in range(COPIES)]
        ours = microseconds([functools.partial(layer.forward, x, ids, weights) for ids in routings])
        theirs = microseconds([functools.partial(fused_experts, x, gate_up, down, weights, ids) for ids in routings])
        print(f"bf16 experts, {tokens} tokens: ours {ours:.1f} us, Triton {theirs:.1f}", flush=True)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    for shape in PROJECTIONS:
        time_projection(*shape)
    time_experts()
