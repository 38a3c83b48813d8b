"""Times vLLM's whole offline engine with and without moe-runtime, on one GPU and with random weights.

A model's engines start side by side and then take turns. A decode step is the difference between generating 112
and 16 tokens, over 96, with CUDA graphs and temperature 1. Prefill is 4 prompts of 2048 tokens.
"""

import argparse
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
PREFILL_SEQUENCES, PREFILL_TOKENS, PREFILLS = 4, 2048, 3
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
        # A sequence of this model holds 63 MB of recurrent state. Its default kernel for prefill needs FlashInfer.
        arguments |= {"language_model_only": True, "kv_cache_memory_bytes": 12 << 30, "gdn_prefill_backend": "triton"}
    if options.offload_gb and variant != "ours":
        arguments |= {"cpu_offload_gb": options.offload_gb, "cpu_offload_params": {"experts"}}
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


class Engine:
    """In a process of its own, where `serve` calls the methods that the parent names."""

    def __init__(self, llm: Any, options: argparse.Namespace) -> None:
        self._llm, self._options, self._draw = llm, options, random.Random(0)

    def _generate(self, prompts: list[list[int]], tokens: int, **keywords: Any) -> Any:
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **keywords)
        return self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        return [self._draw.choices(range(100_000), k=length) for _ in range(count)]

    def _milliseconds(self, count: int, length: int, tokens: int) -> float:
        batch, begin = self._prompts(count, length), time.perf_counter()
        self._generate(batch, tokens)
        return (time.perf_counter() - begin) * 1e3

    def _in_worker(self, method: str) -> Any:
        return self._llm.collective_rpc(method)[0]

    def warm_up(self) -> None:
        for count in self._options.sequences:
            self._milliseconds(count, PROMPT, SHORT)
        self._milliseconds(PREFILL_SEQUENCES, PREFILL_TOKENS, 1)
        self._in_worker("peak_bytes")

    def time(self) -> list[float]:
        """A step for each number of sequences, and then prefill."""
        steps = [
            (self._milliseconds(count, PROMPT, LONG) - self._milliseconds(count, PROMPT, SHORT)) / (LONG - SHORT)
            for count in self._options.sequences
        ]
        # Now and then the host adds tens of milliseconds to one.
        return [*steps, min(self._milliseconds(PREFILL_SEQUENCES, PREFILL_TOKENS, 1) for _ in range(PREFILLS))]

    def profile(self) -> dict[str, Any]:
        runs = {"decode": (self._options.sequences[0], 1, SHORT), "prefill": (PREFILL_SEQUENCES, PREFILL_TOKENS, 1)}
        profiles = {}
        for name, run in runs.items():
            self._in_worker("watch_kernels")
            self._milliseconds(*run)
            profiles[name] = self._in_worker("kernel_times")
        return profiles

    def facts(self) -> dict[str, Any]:
        peak = self._in_worker("peak_bytes")
        # Routing is counted on what the model itself has sampled, which is what the timed steps were fed.
        requests = self._generate(self._prompts(max(SEQUENCES), PROMPT), SHORT, logprobs=1)
        outputs = [request.outputs[0] for request in requests]
        self._in_worker("watch_routing")
        self._generate([[token for output in outputs for token in output.token_ids]], 1)
        finite = all(math.isfinite(output.cumulative_logprob) for output in outputs)
        return {"peak_bytes": peak, "finite": finite, **self._in_worker("facts")}


def serve(pipe: Connection, model: str, variant: str, folder: Path, options: argparse.Namespace) -> None:
    log = (options.output / f"{model}.{variant}.log").open("w")
    for stream in sys.stdout, sys.stderr:
        os.dup2(log.fileno(), stream.fileno())
    begin = time.perf_counter()
    llm = start(model, variant, folder, options)
    try:
        start_seconds, engine = time.perf_counter() - begin, Engine(llm, options)
        engine.warm_up()
        print(f"Ready, after a start of {start_seconds:.0f} s", flush=True)
        pipe.send(start_seconds)
        while method := pipe.recv():
            answer = getattr(engine, method)()
            print(f"{method}: {answer}", flush=True)
            pipe.send(answer)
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


def launch(models: list[str], options: argparse.Namespace) -> dict[str, Connection]:
    pipes = {}
    for entry in models:
        model, *backends = entry.split("+")
        folder, config = options.output / model, json.loads(json.dumps(MODELS[model]))
        if options.layers:
            config.get("text_config", config)["num_hidden_layers"] = options.layers
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        for variant in "stock", *backends, "ours":
            pipes[f"{model}.{variant}"], theirs = multiprocessing.Pipe()
            arguments = (theirs, model, variant, folder, options)
            multiprocessing.get_context("spawn").Process(target=serve, args=arguments).start()
            theirs.close()
    return pipes


def compare(models: list[str], options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    pipes = launch(models, options)

    def ask_each(method: str | None) -> dict[str, Any]:
        """One engine at a time. One that has died is dropped."""
        answers = {}
        for name, pipe in list(pipes.items()):
            try:
                if method:
                    pipe.send(method)
                answers[name] = pipe.recv()
            except (EOFError, OSError):
                print(f"| {name} | failed: see {options.output / name}.log |", flush=True)
                del pipes[name]
        return answers

    starts = ask_each(None)
    rounds = [ask_each("time") for _ in range(options.repeats)]
    results = {}
    for name, facts in ask_each("facts").items():
        times = [each[name] for each in rounds]
        medians = [statistics.median(column) for column in zip(*times, strict=True)]
        result = facts | {"rounds": times, "milliseconds": medians, "start_seconds": starts[name]}
        (options.output / f"{name}.json").write_text(json.dumps(result))
        if not (why := fault(name, result)):
            results[name] = result
        print(f"| {name} | failed: {why} |" if why else row(name, results), flush=True)
    for name, profile in ask_each("profile").items() if options.profile else ():
        (options.output / f"{name}.profile.json").write_text(json.dumps(profile, indent=1))
    for pipe in pipes.values():
        pipe.send(None)
    for process in multiprocessing.active_children():
        process.join()
    return results


def row(name: str, results: dict[str, dict[str, Any]]) -> str:
    result, stock = results[name], results.get(f"{name.rpartition('.')[0]}.stock")
    cells = [f"{ms:.2f}" for ms in result["milliseconds"]]
    if stock and stock is not result:
        pairs = zip(result["milliseconds"], stock["milliseconds"], strict=True)
        cells = [f"{ms:.2f} ({base / ms:.2f}x)" for ms, base in pairs]
    memory = [f"{result[key] / 2**30:.2f}" for key in ("weights_bytes", "held_bytes", "peak_bytes")]
    return f"| {' | '.join([name, *cells, *memory, str(round(result['start_seconds'])), result['device']])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = [model for model in MODELS if "bf16" not in model]
    about = f"of {', '.join(MODELS)}; MODEL+BACKEND also times one of vLLM's --moe-backend"
    parser.add_argument("models", nargs="*", default=default, metavar="MODEL", help=about)
    parser.add_argument("--together", action="store_true", help="start all the models at once, if the GPU holds them")
    parser.add_argument("--sequences", type=int, nargs="+", default=SEQUENCES)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--profile", action="store_true", help="also write each kernel's time into the output folder")
    parser.add_argument("--offload-gb", type=float, help="vLLM's engines keep so much of their experts on the host")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a small GPU")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    parser.add_argument("--output", type=Path, default=Path("vllm-speed"), help="a folder for logs and results")
    options = parser.parse_args()
    if unknown := {entry.split("+")[0] for entry in options.models} - MODELS.keys():
        parser.error(f"unknown model: {', '.join(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)

    steps = [f"Step of {count}, ms" for count in options.sequences]
    columns = ["Engine", *steps, "Prefill, ms", "Weights, GiB", "Held, GiB", "Peak, GiB", "Start, s", "Device"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    results: dict[str, dict[str, Any]] = {}
    for models in [options.models] if options.together else [[model] for model in options.models]:
        results |= compare(models, options)
    sys.exit(len(results) < sum(entry.count("+") + 2 for entry in options.models))


if __name__ == "__main__":
    main()
