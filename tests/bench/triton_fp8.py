"""Times fp8-block experts beside vLLM's Triton kernel, on a Hopper GPU.

    python3 -m pip download --no-deps --only-binary=:all: vllm==0.35.0
    python3 tests/bench/triton_fp8.py vllm-0.35.0-*.whl --moe build/bin/moe

vLLM is not installed: its kernel, launcher and tuned tiles are read from the wheel. The method is that of `moe bench`.
Each of the two GEMMs gets the fastest of vLLM's default tiles, its tuned ones, and a few others. vLLM needs whole
groups of 128, so other widths are padded. The script fails if either side's output is wrong.

"GEMMs" are vLLM's two launches alone. "Layer" adds quantizing the input, SiLU-mul-quantize and the sum over experts,
as three Triton kernels that stand in for vLLM's CUDA ones. Neither includes sorting the tokens by expert.
"""

import argparse
import ast
import functools
import itertools
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

VERSION = "0.35.0"
FOLDER = "vllm/model_executor/layers/fused_moe"
FUNCTIONS = {
    "utils.py": ("enable_swap_ab",),
    "fused_moe.py": (
        "write_zeros_to_output",
        "fused_moe_kernel",
        "invoke_fused_moe_triton_kernel",
        "get_default_config",
    ),
}
SHAPES = {
    "qwen3-30b": (128, 8, 2048, 768),
    "mixtral": (8, 2, 4096, 14336),
    "deepseek-v3-tp8": (256, 8, 7168, 256),
    "qwen3-next": (512, 10, 2048, 512),
    "gpt-oss-20b": (32, 4, 2880, 2880),
}
GROUP = 128
FP8 = torch.float8_e4m3fn
CACHE_BYTES = 50 << 20
TOLERANCE = 2e-2


class Cell(NamedTuple):
    shape: str
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    def calls(self) -> int:
        return 16 if self.tokens < 256 else 4 if self.tokens < 4096 else 2

    def copies(self) -> int:
        """So many that twice the cache is read between two uses of one."""
        touched = self.experts * (1 - (1 - self.top_k / self.experts) ** self.tokens)
        read = 3 * touched * self.hidden * self.intermediate
        return next((n for n in (2, 4, 8) if (n - 1) * read >= 2 * CACHE_BYTES), 16)


class Tiles(NamedTuple):
    """The fields are vLLM's keys."""

    BLOCK_SIZE_M: int
    BLOCK_SIZE_N: int
    GROUP_SIZE_M: int
    num_warps: int
    num_stages: int
    USE_TMA: bool = True
    BLOCK_SIZE_K: int = GROUP

    def __str__(self) -> str:
        return "{}x{} g{} w{} s{}".format(*self) + ("" if self.USE_TMA else " no TMA")


class Quantized(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


# ---- vLLM ----

# The globals of vLLM's functions: what they would have imported, as it is on Hopper with default settings.
vllm: dict[str, Any] = {
    "__name__": "vllm",
    "Any": Any,
    "functools": functools,
    "torch": torch,
    "triton": triton,
    "tl": tl,
    "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
    "current_platform": SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_device_capability=lambda wanted: wanted == 90,
        is_device_capability_family=lambda wanted: wanted == 90,
    ),
    "resolve_moe_use_td": lambda: False,
    "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
    "set_triton_allocator": lambda _: None,  # only descriptors that a kernel makes need it
}


def load_vllm(wheel: zipfile.ZipFile, scratch: str) -> None:
    for file, names in FUNCTIONS.items():
        path = wheel.extract(f"{FOLDER}/{file}", scratch)  # Triton reads a kernel's source from its file
        module = ast.parse(Path(path).read_bytes())
        module.body = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in names]
        exec(compile(module, path, "exec"), vllm)


def candidates(wheel: zipfile.ZipFile, cell: Cell) -> list[Tiles]:
    """vLLM's default comes first. Tiles tuned for an H200 count too, as it has the H100's processors."""
    sizes = cell.tokens, cell.experts, cell.intermediate, cell.hidden, cell.top_k
    configs = [vllm["get_default_config"](*sizes, "fp8_w8a8", [GROUP, GROUP])]
    for device in ("NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"):
        name = f"E={cell.experts},N={cell.intermediate},device_name={device},dtype=fp8_w8a8,block_shape=[128,128]"
        if (path := f"{FOLDER}/configs/{name}.json") in wheel.namelist():
            tuned = {int(key): config for key, config in json.loads(wheel.read(path)).items() if key.isdigit()}
            configs.append(tuned[min(tuned, key=lambda tokens: abs(tokens - cell.tokens))])
    found = [Tiles(**{key: config[key] for key in Tiles._fields if key in config}) for config in configs]
    found.append(found[0]._replace(USE_TMA=False))
    rows = cell.tokens * cell.top_k / cell.experts
    if cell.tokens <= 4:
        found += [Tiles(16, 32, 1, 4, 5), Tiles(16, 64, 1, 4, 6), Tiles(16, 128, 1, 4, 4)]
    elif rows <= 8:
        found += [Tiles(16, 64, 1, 4, 4), Tiles(16, 128, 1, 4, 3), Tiles(16, 128, 1, 4, 4)]
    elif rows <= 32:
        found += [Tiles(32, 128, 1, 4, 3), Tiles(32, 64, 1, 4, 4), Tiles(64, 128, 1, 4, 3), Tiles(64, 128, 1, 4, 4)]
    else:
        found += [Tiles(64, 128, 1, 4, 3), Tiles(64, 128, 16, 4, 4), Tiles(64, 256, 16, 8, 3)]
        found += [Tiles(128, 128, 16, 8, 3), Tiles(128, 128, 16, 8, 4)]
    return list(dict.fromkeys(found))


# ---- The layer ----


@triton.jit
def quantize_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, groups: tl.tensor, width: tl.tensor, gated: tl.constexpr
) -> None:
    """Eight groups of 128 to a program."""
    group = tl.program_id(0) * 8 + tl.arange(0, 8)
    live = group < groups
    at = group[:, None] * 128 + tl.arange(0, 128)
    if gated:
        gate_at = at + (group // (width // 128) * width)[:, None]
        gate = tl.load(x + gate_at, live[:, None]).to(tl.float32)
        values = gate * tl.sigmoid(gate) * tl.load(x + gate_at + width, live[:, None]).to(tl.float32)
    else:
        values = tl.load(x + at, live[:, None]).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(codes + at, (values / scale[:, None]).to(tl.float8e4nv), live[:, None])
    tl.store(scales + group, scale, live)


@triton.jit
def sum_kernel(parts: tl.tensor, output: tl.tensor, width: tl.tensor, top_k: tl.constexpr) -> None:
    token = tl.program_id(1)
    column = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for slot in tl.static_range(top_k):
        total += tl.load(parts + (token * top_k + slot) * width + column, column < width).to(tl.float32)
    tl.store(output + token * width + column, total, column < width)


def quantize(x: torch.Tensor, into: Quantized) -> None:
    groups, width = into.scales.numel(), into.codes.shape[1]
    quantize_kernel[(triton.cdiv(groups, 8),)](x, *into, groups, width, x.shape[-1] != width)


class Layer:
    """The buffers and the steps of a cell's calls. `empty` allocates as torch.empty does."""

    def __init__(self, cell: Cell, empty: Callable[..., torch.Tensor]) -> None:
        def quantized(*size: int, block_rows: int = 1) -> Quantized:
            blocks = (*size[:-2], size[-2] // block_rows, size[-1] // GROUP)
            return Quantized(empty(size, dtype=FP8), empty(blocks, dtype=torch.float32))

        _, tokens, experts, top_k, hidden, intermediate = self.cell = cell
        self.empty = empty
        self.input, self.output = (empty((tokens, hidden), dtype=torch.bfloat16) for _ in range(2))
        self.operands = quantized(tokens, hidden), quantized(tokens * top_k, intermediate)
        self.products = [empty((tokens, top_k, n), dtype=torch.bfloat16) for n in (2 * intermediate, hidden)]
        sizes = (2 * intermediate, hidden), (hidden, intermediate)
        self.banks = [[quantized(experts, *size, block_rows=GROUP) for size in sizes] for _ in range(cell.copies())]
        self.ids = [empty((tokens, top_k), dtype=torch.int32) for _ in range(cell.calls())]
        self.weights = [empty((tokens, top_k), dtype=torch.float32) for _ in range(cell.calls())]
        self.routes: dict[tuple[int, int], tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]] = {}

    def randomize(self) -> None:
        self.input.normal_()
        for ids, weights in zip(self.ids, self.weights, strict=True):
            ids.copy_(torch.rand(len(ids), self.cell.experts, device=ids.device).topk(self.cell.top_k).indices)
            weights.uniform_(0.1, 1)
        for first, *others in zip(*self.banks, strict=True):
            first.codes.copy_(torch.empty_like(first.codes, dtype=torch.bfloat16).normal_(0, 128).clamp_(-448, 448))
            first.scales.uniform_(0.5, 2).div_(128 * first.codes.shape[-1] ** 0.5)
            for other in others:
                other.codes.copy_(first.codes)
                other.scales.copy_(first.scales)

    def route(self, call: int, rows: int) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
        """The slots in order of expert, padded to tiles of `rows`; each tile's expert; and the padded count."""
        ids, experts = self.ids[call].view(-1), self.cell.experts
        slots = len(ids)
        padded = self.empty((1,), dtype=torch.int32)
        if 4 * slots <= experts:  # vLLM then gives each slot a tile, and does not sort
            return None, ids, padded if ids.is_meta else padded.fill_(slots * rows)
        most = slots + min(slots, experts) * (rows - 1)
        order, owners = (self.empty((size,), dtype=torch.int32) for size in (most, triton.cdiv(most, rows)))
        if ids.is_meta:
            return order, owners, padded
        by_expert, slot = ids.cpu().long().sort(stable=True)
        counts = torch.bincount(by_expert, minlength=experts)
        tiles = (counts + rows - 1) // rows
        padding = tiles * rows - counts
        places = torch.arange(slots) + (padding.cumsum(0) - padding)[by_expert]
        order.copy_(torch.full((most,), slots).index_put_((places,), slot))
        owners.fill_(-1)[: int(tiles.sum())].copy_(torch.repeat_interleave(tiles))
        return order, owners, padded.fill_(int(tiles.sum()) * rows)

    def gemm(self, which: int, tiles: Tiles, call: int) -> None:
        """`which` is 0 for gate and up, 1 for down."""
        key = call, tiles.BLOCK_SIZE_M
        if key not in self.routes:
            self.routes[key] = self.route(*key)
        operand, bank = self.operands[which], self.banks[call % len(self.banks)][which]
        vllm["invoke_fused_moe_triton_kernel"](
            *(operand.codes, bank.codes, self.products[which], operand.scales, bank.scales),
            self.weights[call] if which else None,
            *self.routes[key],
            mul_routed_weight=bool(which),
            top_k=1 if which else self.cell.top_k,
            config=tiles._asdict(),
            compute_type=tl.bfloat16,
            use_fp8_w8a8=True,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=[GROUP, GROUP],
        )

    def gemms(self, pair: tuple[Tiles, Tiles], call: int) -> None:
        for which, tiles in enumerate(pair):
            self.gemm(which, tiles, call)

    def whole(self, pair: tuple[Tiles, Tiles], call: int) -> None:
        for which, x in enumerate((self.input, self.products[0])):
            quantize(x, self.operands[which])
            self.gemm(which, pair[which], call)
        grid = triton.cdiv(self.cell.hidden, 1024), self.cell.tokens
        sum_kernel[grid](self.products[1], self.output, self.cell.hidden, self.cell.top_k)


def error_of(layer: Layer, call: int, token: int) -> float:
    """The relative distance of a token's output from that of plain PyTorch."""

    def product(x: torch.Tensor, bank: Quantized, expert: int) -> torch.Tensor:
        groups = x.float().view(-1, GROUP)
        scales = groups.abs().amax(1, keepdim=True) / 448
        rounded = ((groups / scales).to(FP8).float() * scales).view(-1)
        spread = bank.scales[expert].repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
        return (bank.codes[expert].float() * spread * rounded).sum(1)

    gate_up, down = layer.banks[0]
    expected = torch.zeros_like(layer.output[token], dtype=torch.float32)
    for expert, weight in zip(layer.ids[call][token].tolist(), layer.weights[call][token].tolist(), strict=True):
        gate, up = product(layer.input[token], gate_up, expert).bfloat16().float().chunk(2)
        expected += weight * product(torch.nn.functional.silu(gate) * up, down, expert)
    return float((layer.output[token] - expected).norm() / expected.norm())


# ---- Compiling ahead ----


class Placeholder(torch.Tensor):
    """A tensor without memory. vLLM asks for the device to choose between kernels."""

    device = torch.device("cuda")


def only_compile() -> None:
    """Makes a worker fill Triton's cache without touching the GPU, on which `moe bench` runs meanwhile."""
    os.nice(19)
    hopper = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: hopper)
    )
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *arguments, **options: run(*arguments, **options | {"warmup": True})


def compile_layer(cell: Cell, tiles: Tiles) -> None:
    layer = Layer(cell, lambda size, dtype: torch.empty(size, dtype=dtype, device="meta").as_subclass(Placeholder))
    layer.whole((tiles, tiles), 0)


# ---- Timing ----


def microseconds(step: Callable[[int], None], calls: int, budget: float) -> float:
    """The median for one call, of 3 to 51 replays that take about `budget` microseconds together."""

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while Python launches the timed replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end))

    for call in range(calls):
        step(call)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in range(calls):
            step(call)
        graph.capture_end()
    count = min(max(int(budget / 2 / replay()), 3), 51)
    return statistics.median(replay() for _ in range(count)) / calls


def time_peer(layer: Layer, choices: list[Tiles]) -> tuple[float, float]:
    """The times of the GEMMs and of the layer, which are NaN if the output is wrong."""
    cell = layer.cell
    layer.randomize()
    layer.whole((choices[0], choices[0]), 0)  # gives both GEMMs real operands
    times = [
        {tiles: microseconds(functools.partial(layer.gemm, which, tiles), cell.calls(), 3e3) for tiles in choices}
        for which in range(2)
    ]
    # One sort serves both GEMMs, so their tiles have the same rows.
    pairs = [(one, other) for one in choices for other in choices if one.BLOCK_SIZE_M == other.BLOCK_SIZE_M]
    best = min(pairs, key=lambda pair: times[0][pair[0]] + times[1][pair[1]])
    results = []
    for step in (layer.gemms, layer.whole):
        time.sleep(0.05)  # tuning must not leave the clock lowered by the power limit
        layer.output.fill_(torch.nan)
        results.append(microseconds(functools.partial(step, best), cell.calls(), 1e5))
    error = error_of(layer, cell.calls() - 1, cell.tokens - 1)
    tried = "; ".join(f"{tiles}: {times[0][tiles]:.1f} + {times[1][tiles]:.1f}" for tiles in choices)
    print(f"{cell.shape}, {cell.tokens}: error {error:.1e} with {best[0]} and {best[1]}, of {tried}", file=sys.stderr)
    return (results[0], results[1]) if error <= TOLERANCE else (math.nan, math.nan)


def time_ours(moe: str, cells: list[Cell]) -> list[dict[str, Any]]:
    shapes = ",".join(dict.fromkeys("x".join(map(str, SHAPES[cell.shape])) for cell in cells))
    tokens = ",".join(dict.fromkeys(str(cell.tokens) for cell in cells))
    command = [moe, "bench", "--format", "fp8-block", "--shape", shapes, "--tokens", tokens, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    results: list[dict[str, Any]] = json.loads(done.stdout or "{}").get("results", [])
    if len(results) != len(cells):  # a wrong output fails the command too, but leaves only its own cell without a time
        sys.exit(f"moe bench ended with status {done.returncode} after {len(results)} cells\n{done.stdout}")
    return results


def compare(moe: str, plan: dict[Cell, list[Tiles]]) -> None:
    wrong = 0
    with multiprocessing.get_context("fork").Pool(max(len(os.sched_getaffinity(0)) - 2, 1), only_compile) as pool:
        jobs = {cell: pool.starmap_async(compile_layer, [(cell, tiles) for tiles in plan[cell]], 1) for cell in plan}
        results = time_ours(moe, list(plan))
        print("| Shape | Tokens | Ours | Floor | vLLM's GEMMs | vLLM's layer | Layer / ours |")
        print("|---|" + "--:|" * 6)
        for cell, result in zip(plan, results, strict=True):
            jobs[cell].get()
            gemms, whole = time_peer(Layer(cell, functools.partial(torch.empty, device="cuda")), plan[cell])
            ours = result["microseconds"] or math.nan
            wrong += math.isnan(whole / ours)
            times = " | ".join(f"{value:.1f}" for value in (ours, result["floor_microseconds"], gemms, whole))
            print(f"| `{cell.shape}` | {cell.tokens} | {times} | {whole / ours:.2f} |", flush=True)
    backends = ", ".join(sorted({result["backend"] for result in results}))
    print(f"\nMicroseconds. {torch.cuda.get_device_name()}; {backends}; vLLM {VERSION}, Triton {triton.__version__}.")
    if wrong:
        sys.exit(f"The output is wrong in {wrong} cells, whose times read nan.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", help=f"the wheel of vLLM {VERSION}")
    parser.add_argument("--moe", default="moe", help="the path of the moe command")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024, 4096])
    options = parser.parse_args()
    with zipfile.ZipFile(options.wheel) as wheel, tempfile.TemporaryDirectory() as scratch:
        if f"vllm-{VERSION}.dist-info/METADATA" not in wheel.namelist():
            parser.error(f"{options.wheel} is not vLLM {VERSION}")
        load_vllm(wheel, scratch)
        plan = {}
        for shape, tokens in itertools.product(options.shapes, options.tokens):
            experts, top_k, *widths = SHAPES[shape]
            cell = Cell(shape, tokens, experts, top_k, *(triton.cdiv(width, GROUP) * GROUP for width in widths))
            plan[cell] = candidates(wheel, cell)
        compare(options.moe, plan)


if __name__ == "__main__":
    main()
