"""Times the linear op on the attention projections of Qwen3-30B-A3B and Llama 3 8B, beside PyTorch's bf16 product.

A time is the median replay of a CUDA graph, over its calls. Each call has weights of its own, four times the L2 cache
in all, and follows an ordinary kernel as it would in a model; that kernel's time is taken off.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import moe_runtime as moe
import torch
from torch import Tensor

SHAPES = (5120, 2048), (2048, 4096), (6144, 4096), (4096, 14336)
TOKENS = 1, 8, 16, 32, 128, 1024, 8192
GROUP = 128
CACHES = 4
REPLAYS = 9
TOLERANCE = 1e-2


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    between = torch.zeros(1, device="cuda")

    def replayed(work: Sequence[Callable[[], object]]) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in work:
                between.add_(1)
                call()
        times = []
        for _ in range(REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(1e3 * start.elapsed_time(end) / len(work))
        return float(statistics.median(times))

    return replayed(calls) - replayed([lambda: None] * len(calls))


def int4_weights(rows: int, cols: int) -> tuple[moe.Matrix, Tensor]:
    codes = torch.randint(-8, 8, (rows, cols), dtype=torch.int8, device="cuda")
    scales = ((1 + torch.rand(rows, cols // GROUP, device="cuda")) / 256).bfloat16()
    return moe.Matrix.compressed_tensors(codes, scales), codes.float() * scales.float().repeat_interleave(GROUP, 1)


def copies(size: int) -> int:
    return max(int(CACHES * torch.cuda.get_device_properties().L2_cache_size / size), 8)


def time_ours(linears: Sequence[moe.Linear], values: Tensor, tokens: int) -> float:
    x = torch.randn(tokens, values.shape[1], device="cuda").bfloat16()
    y = x.new_full((tokens, values.shape[0]), float("nan"))
    wanted = x.float() @ values.T
    error = float((linears[0].run(x, y).float() - wanted).norm() / wanted.norm())
    if not error <= TOLERANCE:
        raise RuntimeError(f"{tuple(values.shape)} at {tokens} tokens is off by {error}")
    return microseconds([partial(linear.run, x, y) for linear in linears])


def time_torch(weights: Sequence[Tensor], tokens: int) -> float:
    x = torch.randn(tokens, weights[0].shape[1], device="cuda").bfloat16()
    calls = [partial(torch.nn.functional.linear, x, weight) for weight in weights]
    calls[0]()
    return microseconds(calls)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: us for int4-g128 (and for bf16)\n")
    print("| Outputs x inputs | " + " | ".join(map(str, TOKENS)) + " |\n|---|" + "--:|" * len(TOKENS))
    for rows, cols in SHAPES:
        matrix, values = int4_weights(rows, cols)
        linears = [moe.Linear.from_weights(matrix, device="cuda") for _ in range(copies(rows * cols // 2))]
        plain = [values.bfloat16() for _ in range(copies(2 * rows * cols))]
        cells = [f"{time_ours(linears, values, n):.1f} ({time_torch(plain, n):.1f})" for n in TOKENS]
        print(f"| {rows} x {cols} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
