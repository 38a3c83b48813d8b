"""Times the packing of a Qwen3-30B-A3B layer's experts from GPU memory, in five layouts.

A rate is the stored bytes over the wall time of the whole Python call, as the median of 5 after one that warms up. The
memory is the most that PyTorch's allocator held beside the source and the result.
"""

import statistics
import time
from collections.abc import Callable

import moe_runtime as moe
import torch
from moe_runtime import Matrix
from torch import Tensor

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
GROUP = 128
REPEATS = 5
DEVICE = "cuda"


def words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (EXPERTS, *shape), dtype=torch.int32, device=DEVICE)


def scales(dtype: torch.dtype, *shape: int) -> Tensor:
    return ((1 + torch.rand(EXPERTS, *shape, device=DEVICE)) / 256).to(dtype)


def compressed_tensors(rows: int, cols: int) -> Matrix:
    return Matrix.compressed_tensors(words(rows, cols // 8), scales(torch.bfloat16, rows, cols // GROUP))


def gptq(rows: int, cols: int) -> Matrix:
    return Matrix.gptq(words(cols // 8, rows), scales(torch.float16, cols // GROUP, rows))


def awq(rows: int, cols: int) -> Matrix:
    groups = cols // GROUP
    return Matrix.awq(words(cols, rows // 8), scales(torch.float16, groups, rows), words(groups, rows // 8))


def fp8_block(rows: int, cols: int) -> Matrix:
    finite = words(rows, cols // 4) & ~0x40404040  # without the exponent's top bit, no code is NaN
    by_block = scales(torch.float32, rows // GROUP, cols // GROUP)
    return Matrix.fp8(finite.view(torch.float8_e4m3fn), by_block, block=(GROUP, GROUP), inputs="fp8-g128")


def nvfp4(rows: int, cols: int) -> Matrix:
    by_block = (256 * scales(torch.float32, rows, cols // 16)).to(torch.float8_e4m3fn)
    return Matrix.modelopt(words(rows, cols // 8).view(torch.uint8), by_block, scales(torch.float32))


def seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        del result  # outside the timing
    return statistics.median(times[1:])


def measure(layout: Callable[[int, int], Matrix]) -> str:
    (gate, up), down = layout(2 * WIDTH, HIDDEN).split(), layout(HIDDEN, WIDTH)

    def load(mutable: bool) -> moe.Layer:
        return moe.Layer.from_weights(gate, up, down, top_k=TOP_K, device=DEVICE, mutable=mutable)

    torch.cuda.reset_peak_memory_stats()
    layer = load(True)
    beside = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    calls = lambda: load(False), lambda: load(True), lambda: layer.set_weights(gate, up, down)
    size = layer.plan.stored_bytes
    rates = " | ".join(f"{size / seconds(call) / 1e9:.0f}" for call in calls)
    return f"| {layout.__name__} | {layer.backend} | {size / 1e6:.0f} | {rates} | {beside / 2**20:.0f} |"


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Layout | Backend | MB | Immutable, GB/s | Mutable, GB/s | set_weights, GB/s | Beside, MiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for layout in compressed_tensors, gptq, awq, fp8_block, nvfp4:
        print(measure(layout), flush=True)


if __name__ == "__main__":
    main()
