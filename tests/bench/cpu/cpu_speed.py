"""Prints the table of docs/performance.md that sets the cpu backend beside kt-kernel, PyTorch and ggml."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import contestants
import torch
from contestants import Problem, Run
from torch import Tensor

SHAPES = {"qwen3-30b": (128, 8, 2048, 768), "gpt-oss-20b": (32, 4, 2880, 2880)}
# ggml's nearest type, and the relative error beyond which an output is wrong. It includes the weights' rounding.
FORMATS = {"bf16": ("bf16", 0.02), "int8-channel": ("q8_0", 0.06), "int4-channel": ("q4_0", 0.35)}
CONTESTANTS = {"cpu": contestants.ours, "kt-kernel": contestants.kt_kernel, "PyTorch": contestants.pytorch}
PEERS = ("kt-kernel", "PyTorch", "ggml")
LEAST_ROUNDS = 3
WARM_UP_ROUNDS = 2
# kt-kernel's caller spins beside its workers, so it may be faster with a core left over. It is timed both ways.
SPARE_CORES = {"kt-kernel": (0, 1)}


def random_stack(experts: int, rows: int, cols: int) -> Tensor:
    """Each expert is a window on one pool of random values."""
    pool = (torch.randn(rows * cols + experts) * 0.02).bfloat16()
    return pool.as_strided((experts, rows, cols), (1, cols, 1)).contiguous()


def expected_output(problem: Problem, token: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate, up = (stack[ids].float() @ token.float() for stack in (problem.gate, problem.up))
    return weights @ (problem.down[ids].float() @ (torch.nn.functional.silu(gate) * up)[..., None])[..., 0]


def time_run(run: Run, problem: Problem, inputs: Tensor, seconds: float, tolerance: float) -> float:
    """The median, in milliseconds, with uniform routing. The last run is checked."""
    routings = torch.rand(8, len(inputs), len(problem.up)).topk(problem.top_k).indices.contiguous()
    weights = torch.full(routings.shape[1:], 1 / problem.top_k)
    for ids in routings[-WARM_UP_ROUNDS:]:
        run(inputs, ids, weights)
    times: list[float] = []
    while len(times) < LEAST_ROUNDS or sum(times) < seconds:
        ids = routings[len(times) % len(routings)]
        start = time.perf_counter()
        output = run(inputs, ids, weights)
        times.append(time.perf_counter() - start)
    expected = expected_output(problem, inputs[-1], ids[-1], weights[-1])
    error = float((output[-1] - expected).norm() / expected.norm())
    if not error < tolerance:
        raise SystemExit(f"{run.__qualname__} has a relative error of {error:.3g}")
    return statistics.median(times) * 1e3


def time_ggml(options: argparse.Namespace) -> dict[str, float]:
    """From the table of tests/bench/ggml."""
    command = [options.ggml, "--formats", ",".join(FORMATS[name][0] for name in options.formats), "--peer-only"]
    for name in ("shape", "tokens", "threads", "seconds"):
        command += [f"--{name}", str(getattr(options, name))]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    times = [float(line.split("|")[5]) for line in lines if line.startswith(f"| {options.shape} ")]
    print(f"ggml: {times} ms", file=sys.stderr, flush=True)
    return dict(zip(options.formats, times, strict=True))


def time_contestant(who: str, threads: int, options: argparse.Namespace) -> dict[str, float]:
    torch.set_num_threads(threads)
    torch.manual_seed(1)
    experts, top_k, hidden, width = SHAPES[options.shape]
    stacks = (random_stack(experts, *size) for size in ((width, hidden), (width, hidden), (hidden, width)))
    problem = Problem(next(stacks), next(stacks), next(stacks), top_k, options.tokens, threads)
    inputs = torch.randn(options.tokens, hidden).bfloat16()
    times = {}
    for name in options.formats:
        times[name] = time_run(CONTESTANTS[who](problem, name), problem, inputs, options.seconds, FORMATS[name][1])
        print(f"{who}, {name}, {threads} threads: {times[name]:.2f} ms", file=sys.stderr, flush=True)
    return times


def time_apart(who: str, options: argparse.Namespace) -> dict[str, float]:
    """Each setting has a process of its own, since all keep threads that spin, and kt-kernel binds them to cores."""
    tries = []
    for threads in {max(options.threads - spare, 1) for spare in SPARE_CORES.get(who, (0,))}:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            tries.append(process.submit(time_contestant, who, threads, options).result())
    return {name: min(times[name] for times in tries) for name in options.formats}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", required=True, help="the program that times ggml")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=list(FORMATS))
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=1, help="for each cell")
    options = parser.parse_args()

    times = {who: time_apart(who, options) for who in CONTESTANTS} | {"ggml": time_ggml(options)}

    print(f"\n{options.shape}, {options.tokens} tokens, {options.threads} threads. Times are in milliseconds.\n")
    print(f"| Format | {' | '.join(PEERS)} | `cpu` | x the fastest |\n|---|--:|--:|--:|--:|--:|")
    ratios = [min(times[peer][name] for peer in PEERS) / times["cpu"][name] for name in options.formats]
    for name, ratio in zip(options.formats, ratios, strict=True):
        print(f"| `{name}` | {' | '.join(f'{times[who][name]:.1f}' for who in (*PEERS, 'cpu'))} | {ratio:.2f} |")
    print(f"\n{statistics.geometric_mean(ratios):.2f} times the fastest peer in geometric mean.")


if __name__ == "__main__":
    main()
