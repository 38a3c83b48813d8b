"""Times vLLM's whole offline engine with and without moe-runtime, on one GPU and with random weights.

A model's engines start side by side and are then timed in turn. A decode step is the difference between generating 112
and 16 tokens, over 96, with CUDA graphs and temperature 1. Prefill is 4 prompts of 2048 tokens.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import random
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from model_configs import MODELS

SEQUENCES = (1, 8, 32, 128)
SHORT, LONG, PROMPT = 16, 112, 32
PREFILL_SEQUENCES, PREFILL_TOKENS = 4, 2048
# Uniform routing gives 1 and a collapsed one experts / top_k, which is 8 or more. Trained models lie between.
BUSIEST_EXPERT = 4.0


def start(model: str, variant: str, folder: Path, options: argparse.Namespace) -> Any:
    """`variant` is "ours", "stock", or one of vLLM's MoE backends."""
    if variant != "ours":
        from importlib.metadata import entry_points

        groups = ("vllm.general_plugins", "vllm.platform_plugins")
        others = {point.name for group in groups for point in entry_points(group=group)} - {"moe_runtime"}
        os.environ["VLLM_PLUGINS"] = ",".join(others)
    elif "quantization_config" not in MODELS[model]:  # which a worker extension would otherwise leave to vLLM
        os.environ.setdefault("MOE_BACKEND", "cuda_marlin")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM

    arguments: dict[str, Any] = {"moe_backend": "auto" if variant in ("ours", "stock") else variant}
    if "text_config" in MODELS[model]:
        # A sequence of this model holds 63 MB of recurrent state.
        arguments |= {"language_model_only": True, "kv_cache_memory_bytes": 12 << 30}
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        worker_extension_cls="vllm_worker.Extension",
        max_model_len=PREFILL_TOKENS + LONG,
        max_num_seqs=max(SEQUENCES),
        max_num_batched_tokens=PREFILL_SEQUENCES * PREFILL_TOKENS,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.05,  # only checked against what is free, since the cache's size is given
        **({"kv_cache_memory_bytes": 3 << 30} | arguments | options.engine),
    )


def measure(llm: Any, options: argparse.Namespace) -> dict[str, Any]:
    from vllm import SamplingParams

    draw = random.Random(0)

    def generate(prompts: list[list[int]], tokens: int, **keywords: Any) -> Any:
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **keywords)
        return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [draw.choices(range(100_000), k=length) for _ in range(count)]

    def milliseconds(count: int, length: int, tokens: int) -> float:
        batch, begin = prompts(count, length), time.perf_counter()
        generate(batch, tokens)
        return (time.perf_counter() - begin) * 1e3

    def step(count: int) -> float:
        return (milliseconds(count, PROMPT, LONG) - milliseconds(count, PROMPT, SHORT)) / (LONG - SHORT)

    result: dict[str, Any] = {"steps": {}}
    for count in options.sequences:
        milliseconds(count, PROMPT, SHORT)
        result["steps"][count] = statistics.median(step(count) for _ in range(options.repeats))
    llm.collective_rpc("peak_bytes")
    prefills = [milliseconds(PREFILL_SEQUENCES, PREFILL_TOKENS, 1) for _ in range(options.repeats + 1)]
    result |= {"prefill": statistics.median(prefills[1:]), "peak_bytes": llm.collective_rpc("peak_bytes")[0]}

    print(result, flush=True)

    # Routing is counted on what the model itself has sampled, which is what the timed steps were fed.
    outputs = [request.outputs[0] for request in generate(prompts(max(options.sequences), PROMPT), SHORT, logprobs=1)]
    result["finite"] = all(math.isfinite(output.cumulative_logprob) for output in outputs)
    llm.collective_rpc("watch_routing")
    generate([[token for output in outputs for token in output.token_ids]], 1)
    return result | llm.collective_rpc("facts")[0]


def serve(pipe: Connection, model: str, variant: str, folder: Path, options: argparse.Namespace) -> None:
    log = (options.output / f"{model}.{variant}.log").open("w")
    for stream in sys.stdout, sys.stderr:
        os.dup2(log.fileno(), stream.fileno())
    begin = time.perf_counter()
    llm = start(model, variant, folder, options)
    try:
        pipe.send(time.perf_counter() - begin)
        pipe.recv()
        pipe.send(measure(llm, options))
        pipe.recv()  # shutting down now would disturb the next engine's timing
    finally:
        llm.llm_engine.engine_core.shutdown()  # or this process would wait for the engine's as it exits


def fault(name: str, result: dict[str, Any]) -> str | None:
    """Why a timing does not count."""
    if (result["blocks"] > 0) != name.endswith(".ours"):
        return f"{result['blocks']} blocks ran on moe-runtime"
    if not result["finite"]:
        return "the logits are not finite"
    if result["busiest_expert"] > BUSIEST_EXPERT or result["experts_used"] < 0.95:
        return f"the routing is narrow: the busiest expert has {result['busiest_expert']:.1f} times its share"
    return None


def compare(models: list[str], options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    engines, results = [], {}
    for entry in models:
        model, *backends = entry.split("+")
        folder, config = options.output / model, json.loads(json.dumps(MODELS[model]))
        if options.layers:
            config.get("text_config", config)["num_hidden_layers"] = options.layers
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        for variant in "stock", *backends, "ours":
            pipe, theirs = multiprocessing.Pipe()
            arguments = (theirs, model, variant, folder, options)
            process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            engines.append((f"{model}.{variant}", pipe, process))
    for _, pipe, _ in engines:
        pipe.poll(None)
    for name, pipe, _ in engines:
        try:
            start_seconds = pipe.recv()
            pipe.send(None)
            result = pipe.recv() | {"start_seconds": start_seconds}
            (options.output / f"{name}.json").write_text(json.dumps(result))
            if not (why := fault(name, result)):
                results[name] = result
            print(f"| {name} | failed: {why} |" if why else row(name, results), flush=True)
        except (EOFError, OSError):
            print(f"| {name} | failed: see {options.output / name}.log |", flush=True)
    for _, pipe, _ in engines:
        with contextlib.suppress(OSError):
            pipe.send(None)
    for _, _, process in engines:
        process.join()
    return results


def row(name: str, results: dict[str, dict[str, Any]]) -> str:
    def times(result: dict[str, Any]) -> list[float]:
        return [*result["steps"].values(), result["prefill"]]

    result, stock = results[name], results.get(f"{name.rpartition('.')[0]}.stock")
    cells = [f"{ms:.2f}" for ms in times(result)]
    if stock and stock is not result:
        cells = [f"{ms:.2f} ({base / ms:.2f}x)" for ms, base in zip(times(result), times(stock), strict=True)]
    memory = [f"{result[key] / 2**30:.2f}" for key in ("weights_bytes", "peak_bytes")]
    return f"| {' | '.join([name, *cells, *memory, str(round(result['start_seconds'])), result['device']])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = [model for model in MODELS if "bf16" not in model]
    about = f"of {', '.join(MODELS)}; MODEL+BACKEND also times one of vLLM's --moe-backend"
    parser.add_argument("models", nargs="*", default=default, metavar="MODEL", help=about)
    parser.add_argument("--together", action="store_true", help="start all the models at once, if the GPU holds them")
    parser.add_argument("--sequences", type=int, nargs="+", default=SEQUENCES)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a small GPU")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    parser.add_argument("--output", type=Path, default=Path("vllm-speed"), help="a folder for logs and results")
    options = parser.parse_args()
    if unknown := {entry.split("+")[0] for entry in options.models} - MODELS.keys():
        parser.error(f"unknown model: {', '.join(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)

    steps = [f"Step of {count}, ms" for count in options.sequences]
    columns = ["Engine", *steps, "Prefill, ms", "Weights, GiB", "Peak, GiB", "Start, s", "Device"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    results: dict[str, dict[str, Any]] = {}
    for models in [options.models] if options.together else [[model] for model in options.models]:
        results |= compare(models, options)
    sys.exit(len(results) < sum(entry.count("+") + 2 for entry in options.models))


if __name__ == "__main__":
    main()
