"""Our side of the comparison, all of it through the `moe` command."""

import json
import subprocess

from grid import SHAPES, Record

GRID_SHAPES = ",".join(SHAPES)
# DeepSeek-V2-Lite, Granite 3B, a rank of 8 of Llama 4 Scout, and a rank of 4 of GLM-4.5.
OTHER_SHAPES = "64x6x2048x1408,40x8x1536x512,16x1x5120x1024,160x8x5120x384"
ONE_FOR_EACH_BACKEND = "int4-g128,fp8-block"


def bench(moe: str, *options: str) -> Record:
    """A wrong output fails the command too, but leaves only its own cell without a time."""
    done = subprocess.run([moe, "bench", "--platform", "cuda", "--json", *options], stdout=subprocess.PIPE)
    answer = json.loads(done.stdout or "{}")
    if done.returncode and all(cell["microseconds"] for cell in answer.get("results", [])):
        raise RuntimeError(f"moe bench {' '.join(options)} ended with status {done.returncode}")
    return answer


def cells(answer: Record, *keys: str) -> list[Record]:
    return [
        {key: cell[key] for key in ("shape", "format", "tokens", *keys)}
        | {"ours": cell["microseconds"] and round(cell["microseconds"], 2)}
        for cell in answer["results"]
    ]


def grid(moe: str, *options: str) -> Record:
    answer = bench(moe, "--grid", *options)
    rates = {key: answer[key] for key in ("device", "read_bytes_per_second", "operations_per_second")}
    return rates | {"cells": cells(answer, "routing", "bytes", "operations")}


def other_shapes(moe: str) -> Record:
    answer = bench(moe, "--shape", OTHER_SHAPES, "--format", ONE_FOR_EACH_BACKEND)
    return {"other_shapes": cells(answer, "bytes", "operations")}


def long_batches(moe: str) -> Record:
    answer = bench(moe, "--shape", GRID_SHAPES, "--format", ONE_FOR_EACH_BACKEND, "--tokens", "4096,40960")
    return {"long_batches": cells(answer, "workspace_bytes")}


def sweeps(moe: str) -> Record:
    """For each shape and format, a list of tokens, bytes and microseconds."""
    answer = bench(moe, "--shape", GRID_SHAPES, "--format", ONE_FOR_EACH_BACKEND, "--sweep", "8192", "--replays", "3")
    found: dict[tuple[str, str], list[list[float]]] = {}
    for cell in cells(answer, "bytes"):
        found.setdefault((cell["shape"], cell["format"]), []).append([cell["tokens"], cell["bytes"], cell["ours"]])
    return {"sweeps": [{"shape": shape, "format": format, "steps": steps} for (shape, format), steps in found.items()]}
