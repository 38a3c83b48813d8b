"""Times the fused SiLU-mul-quantize op beside torch.compile of the same formula, on an NVIDIA GPU.

    python3 tests/bench/silu_quantize.py build/lib/libmoe.so

It prints a table, and fails if the op disagrees with PyTorch's separate steps. Workers compile side by side, and take
turns on the GPU.
"""

import argparse
import ctypes
import itertools
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
MOE_DTYPES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
MOE_PLATFORM_CUDA = 1
GRAPH_BYTES = 2 << 30  # so much that what the cache still holds at the end hardly counts
MOST_CALLS = 64
FLUSH_BYTES = 256 << 20
REPLAYS = 9

gpu_turn = multiprocessing.get_context("fork").RLock()
Quantized = tuple[torch.Tensor, torch.Tensor]


class Cell(NamedTuple):
    tokens: int
    width: int
    dtype: str
    group: int

    def bytes_moved(self) -> int:
        return self.tokens * (5 * self.width + 4 * self.width // self.group)


class Config(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("struct_size", "flags", "dtype", "width", "group_size", "scale_type")),
        ("scale_layout", ctypes.c_uint32),
        ("max_scale", ctypes.c_float),
        ("max_tokens", ctypes.c_uint32),
    )


class RunArgs(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_uint32),
        ("num_tokens", ctypes.c_uint32),
        *((name, ctypes.c_void_p) for name in ("input", "output", "ids", "weights", "logits", "stream", "workspace")),
        ("workspace_bytes", ctypes.c_uint64),
        ("output_scales", ctypes.c_void_p),
    )


class Fused:
    """The op on cuda_fp8, with f32 scales by row."""

    def __init__(self, library: str, cell: Cell) -> None:
        self.moe = ctypes.CDLL(library)
        self.cell = cell
        dtype, scale_type = MOE_DTYPES[DTYPES[cell.dtype]], MOE_DTYPES[torch.float32]
        config = Config(ctypes.sizeof(Config), 0, dtype, cell.width, cell.group, scale_type)
        runtime = self.create("moe_runtime_open", None)
        device = self.create("moe_device_open", runtime, MOE_PLATFORM_CUDA, 0)
        plan = self.create("moe_plan_create_silu_quantize", device, ctypes.byref(config), b"cuda_fp8")
        self.layer = self.create("moe_layer_prepare", plan, None, None)

    def call(self, function: str, *arguments: object) -> None:
        error = ctypes.create_string_buffer(2048)
        if getattr(self.moe, function)(*arguments, error):
            raise RuntimeError(f"{function}: {error.value.decode()}")

    def create(self, function: str, *arguments: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self.call(function, *arguments, ctypes.byref(handle))
        return handle

    def __call__(self, x: torch.Tensor) -> Quantized:
        codes = x.new_empty((len(x), self.cell.width), dtype=torch.float8_e4m3fn)
        scales = x.new_empty((len(x), self.cell.width // self.cell.group), dtype=torch.float32)
        args = RunArgs(ctypes.sizeof(RunArgs), len(x), x.data_ptr(), codes.data_ptr(), output_scales=scales.data_ptr())
        args.stream = torch.cuda.current_stream().cuda_stream
        self.call("moe_layer_run", self.layer, ctypes.byref(args))
        return codes, scales


def formula(x: torch.Tensor, group: int, fp8_max: float | torch.Tensor = 448.0) -> Quantized:
    gate, up = x.chunk(2, dim=-1)
    values = (torch.nn.functional.silu(gate) * up).float().view(x.shape[0], -1, group)
    scales = values.abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / fp8_max
    codes = (values / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(x.shape[0], -1), scales.squeeze(-1)


def agrees(fused: Fused, x: torch.Tensor) -> bool:
    codes, scales = fused(x)
    # PyTorch divides by a tensor, but multiplies by the inverse of a plain number.
    expected_codes, expected_scales = formula(x, fused.cell.group, torch.tensor(448.0, device="cuda"))

    def rank(fp8: torch.Tensor) -> torch.Tensor:
        bits = fp8.view(torch.uint8).short()
        return torch.where(bits > 127, 128 - bits, bits)

    unequal = int((scales != expected_scales).sum())
    steps = int((rank(codes) - rank(expected_codes)).abs().max())
    if unequal or steps > 1:
        print(f"{fused.cell}: {unequal} scales differ from PyTorch's, and codes by up to {steps} steps", flush=True)
    return unequal == 0 and steps <= 1


def agrees_on_every_gate(library: str, dtype: str) -> bool:
    gates = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device="cuda").view(DTYPES[dtype])
    gates = gates[gates.isfinite()]
    x = gates.new_ones((len(gates), 128))
    x[:, :64] = gates[:, None]
    with gpu_turn:
        return agrees(Fused(library, Cell(len(gates), 64, dtype, 64)), x)


def microseconds(function: Callable[[torch.Tensor], Quantized], inputs: list[torch.Tensor]) -> float:
    """The median for one call, in a graph whose calls each have their own input and output."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        outputs = [function(x) for x in inputs]
        graph.capture_end()
    filler = torch.ones(FLUSH_BYTES // 4, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + REPLAYS)]
    for start, end in events:
        filler.sum()  # empties the cache, and leaves nothing to write back
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events[1:]) / len(outputs)


def inductor_in_turn(graph: Any, examples: list[torch.Tensor]) -> Callable[..., Any]:
    """torch.compile's default backend. Its first call tunes the kernels, which needs the GPU to itself."""
    compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)

    def run(*arguments: torch.Tensor) -> Any:
        with gpu_turn:
            outputs = compiled(*arguments)
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize()
            return outputs

    return run


def time_cell(library: str, cell: Cell) -> tuple[tuple[float, float], bool]:
    shape, dtype = (cell.tokens, 2 * cell.width), DTYPES[cell.dtype]
    torch._dynamo.reset()
    compiled = torch.compile(formula, backend=inductor_in_turn, dynamic=False, fullgraph=True)
    with gpu_turn:
        example = torch.randn(shape, dtype=dtype, device="cuda")
        torch.cuda.synchronize()
    compiled(example, cell.group)
    with gpu_turn, torch.compiler.set_stance("fail_on_recompile"):
        calls = min(GRAPH_BYTES // cell.bytes_moved() + 1, MOST_CALLS)
        inputs = [torch.randn_like(example) for _ in range(calls)]
        fused = Fused(library, cell)
        right = agrees(fused, example)
        times = microseconds(fused, inputs), microseconds(lambda x: compiled(x, cell.group), inputs)
        del inputs
        torch.cuda.empty_cache()
    print(f"{cell}: {times[0]:.2f} us, and torch.compile {times[1]:.2f} us", file=sys.stderr, flush=True)
    return times, right


def device_name() -> str:
    """For a worker to call: a process that has opened the GPU cannot fork."""
    return str(torch.cuda.get_device_name())


def report(times: dict[Cell, tuple[float, float]]) -> None:
    columns = sorted({(cell.dtype, cell.group) for cell in times})
    print("| Tokens | D | " + " | ".join(f"{dtype}, {group}" for dtype, group in columns) + " | TB/s |")
    print("|" + "--:|" * (3 + len(columns)))
    for tokens, width in sorted({(cell.tokens, cell.width) for cell in times}):
        cells = [Cell(tokens, width, *column) for column in columns]
        pairs = " | ".join(f"{times[cell][0]:.1f} ({times[cell][1]:.1f})" for cell in cells)
        print(f"| {tokens} | {width} | {pairs} | {min(c.bytes_moved() / times[c][0] for c in cells) / 1e6:.2f} |")
    ratios = [peer / ours for ours, peer in times.values()]
    print(f"\nMicroseconds (torch.compile's); it takes {min(ratios):.2f} to {max(ratios):.2f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", help="the path of libmoe.so")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 128, 512, 2048])
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 2048, 4096, 5120, 14336])
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 14))
    options = parser.parse_args()
    cells = [Cell(*cell) for cell in itertools.product(options.tokens, options.widths, DTYPES, (64, 128))]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with multiprocessing.get_context("fork").Pool(options.workers) as pool:
        results = pool.starmap(time_cell, [(options.library, cell) for cell in cells], chunksize=1)
        report({cell: times for cell, (times, _) in zip(cells, results, strict=True)})
        checks = [right for _, right in results]
        checks += pool.starmap(agrees_on_every_gate, [(options.library, dtype) for dtype in DTYPES])
        print(f"{pool.apply(device_name)}, PyTorch {torch.__version__}: {sum(checks)} of {len(checks)} checks agree.")
    sys.exit(not all(checks))


if __name__ == "__main__":
    main()
