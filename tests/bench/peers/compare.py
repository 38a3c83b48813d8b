"""Times `moe bench`'s grid and the same cells on its peers, on a Hopper GPU. report.py makes tables of the result.

    python3 -m pip install --no-deps -r tests/bench/peers/requirements.txt
    python3 tests/bench/peers/compare.py results.json --moe build/bin/moe

Each peer runs the whole layer, given ids and weights, and a time counts only if the output is right. A peer that fails
loses those cells and no others. The file is rewritten after each step."""

import argparse
import functools
import importlib
import importlib.metadata
import math
import multiprocessing
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ours
import torch
from grid import GROUPS, PEERS, SHAPES, Record, save
from problem import Call, Layer, Peer, Problem
from timing import Timer, product_rates

TOLERANCE = 2e-2
# A sum that differs in its last bits may round to the next FP8 number. Were all rounded afresh, that would add 3.7%.
FP8_TOLERANCE = 4e-2
CHECKS = {"long": ours.long_batches, "sweeps": ours.sweeps, "shapes": ours.other_shapes}
Key = tuple[str, int]  # a cell's routing and tokens


class Job(NamedTuple):
    """The cells that share a peer's weights, each with the mean number of experts that a call of ours picked."""

    peer: str
    shape: str
    format: str
    touched: dict[Key, float]


def peer_class(name: str) -> type[Peer]:
    return importlib.import_module(f"peer_{name}").Experts


def formats_of(peer: str) -> tuple[str, ...]:
    return peer_class(peer).formats


def variants_of(job: Job) -> Iterator[tuple[Key, str, Layer, list[Call], Problem]]:
    kind, shape = peer_class(job.peer), SHAPES[job.shape]
    hidden, inner = (size + -size % step for size, step in zip(shape[2:], kind.multiples(job.format), strict=True))
    problem = Problem(shape._replace(hidden=hidden, intermediate=inner), job.format)
    peer = kind(problem)
    for (routing, tokens), touched in job.touched.items():
        calls = problem.calls(tokens, routing, touched)
        for name, layer in peer.variants(tokens).items():
            yield (routing, tokens), name, layer, calls, problem


def compile_job(job: Job) -> None:
    for _, _, layer, calls, _ in variants_of(job):
        layer(calls[0])
    torch.cuda.empty_cache()


@functools.cache
def shared_timer() -> Timer:
    return Timer()


def time_job(job: Job) -> dict[Key, float]:
    timer = shared_timer()
    best: dict[Key, float] = {}
    for key, name, layer, calls, problem in variants_of(job):
        output = timer.capture([functools.partial(layer, call) for call in calls])
        microseconds = timer.microseconds(best.get(key, math.inf))
        error = problem.error(output)
        right = error <= (FP8_TOLERANCE if job.format == "fp8-block" else TOLERANCE)
        if right:
            best[key] = min(best.get(key, math.inf), microseconds)
        remark = "" if right else "WRONG"
        print(*job[:3], *key, name, f"{microseconds:.1f} us", f"error {error:.1e}", remark, sep="\t", flush=True)
    return best


def on_gpu(seconds: int, work: Callable[..., Any], *arguments: Any) -> Any:
    signal.alarm(seconds)  # ends a process whose kernel hangs
    try:
        with torch.device("cuda"):
            return work(*arguments)
    finally:
        signal.alarm(0)


def new_pool(processes: int) -> ProcessPoolExecutor:
    """Forking saves importing PyTorch again, and is safe since this process neither starts CUDA nor imports a peer."""
    return ProcessPoolExecutor(processes, multiprocessing.get_context("fork"))


def plan(peer: str, formats: tuple[str, ...], cells: list[Record]) -> list[Job]:
    """Routing is the same in every format. One token reads top_k experts, which gives the bytes of one."""
    jobs = []
    for name in dict.fromkeys(cell["shape"] for cell in cells):
        shape, rows = SHAPES[name], [cell for cell in cells if cell["shape"] == name]
        read = {
            (cell["routing"], cell["tokens"]): cell["bytes"] - 4 * cell["tokens"] * shape.hidden
            for cell in rows
            if cell["format"] == rows[0]["format"]
        }
        touched = {key: shape.top_k * size / read["uniform", 1] for key, size in read.items()}
        wanted = {"bf16", *(cell["format"] for cell in rows)}
        jobs += [Job(peer, name, format, touched) for format in formats if format in wanted]
    return jobs


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.pool, self.start = options, new_pool(1), time.monotonic()
        self.results: Record = {"versions": {}, "failures": []}

    def attempt(self, name: str, step: Callable[..., Record | None], *arguments: Any) -> None:
        """Adds what a step returns to the results, or else its failure."""
        try:
            self.results |= step(*arguments) or {}
        except Exception as failure:
            traceback.print_exc()
            self.results["failures"].append(f"{name}: {type(failure).__name__}: {failure}".splitlines()[0])
        save(self.results, self.options.results)
        print(f"{time.monotonic() - self.start:.1f} s: {name}", flush=True)

    def in_worker(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.pool.submit(on_gpu, self.options.patience, work, *arguments).result()
        except Exception:  # a CUDA error spoils its process
            self.pool.shutdown()
            self.pool = new_pool(1)
            raise

    def add_job(self, job: Job) -> None:
        times = self.in_worker(time_job, job)
        for cell in self.results["cells"]:
            key = cell["routing"], cell["tokens"]
            if cell["shape"] == job.shape and job.format in (cell["format"], "bf16") and key in times:
                cell[job.peer] = round(times[key], 2)
        if len(times) < len(job.touched):
            raise RuntimeError(f"the output is wrong in {len(job.touched) - len(times)} cells")

    def add_peer(self, peer: str) -> None:
        jobs = plan(peer, self.in_worker(formats_of, peer), self.results["cells"])
        for package in ("torch", "triton", "vllm", *(["humming-kernels"] if peer == "humming" else [])):
            self.results["versions"][package] = importlib.metadata.version(package)
        if self.options.compilers and peer in ("humming", "triton"):
            with new_pool(self.options.compilers) as pool:
                for job in jobs:  # a failure will show again when the job is timed
                    pool.submit(on_gpu, self.options.patience, compile_job, job)
        for job in jobs:
            self.attempt(" ".join(job[:3]), self.add_job, job)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--moe", default="moe", help="the path of the moe command")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS), help="our targets off the grid")
    parser.add_argument("--compilers", type=int, default=4, help="processes that compile first; 0 if that is done")
    parser.add_argument("--patience", type=int, default=600, help="seconds that a peer has for one shape and format")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    run = Run(options)
    for peer in options.peers:
        run.pool.submit(formats_of, peer)  # imports take long, and need no GPU
    lists = "--shape", ",".join(options.shapes), "--format", ",".join(options.formats)
    run.attempt("moe bench", ours.grid, options.moe, *lists)
    run.attempt("products", lambda: {"product_operations_per_second": run.in_worker(product_rates)})
    for check in options.checks:
        run.attempt(check, CHECKS[check], options.moe)
    for peer in options.peers:
        run.attempt(peer, run.add_peer, peer)
    sys.exit("\n".join(run.results["failures"]) or None)


if __name__ == "__main__":
    main()
