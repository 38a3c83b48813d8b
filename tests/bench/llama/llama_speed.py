"""Times Qwen3-30B-A3B in Q4_K, with random weights and uniform routing, in llama.cpp with and without libggml-moe.so.

All settings are loaded at once, which takes 17 GB of memory for each, and then take turns. run.sh builds what it needs.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Setting(NamedTuple):
    name: str
    options: tuple[str, ...] = ()
    expert_cache: str | None = None  # None is stock


class Load(NamedTuple):
    name: str
    tokens: int
    sequences: int
    steps: int


LAYER_MIB = 324  # of one layer's experts
CACHE_MIB_PER_LAYER = LAYER_MIB // 4


def on_cpu(_: int) -> list[Setting]:
    return [Setting("stock"), Setting("stock, --no-repack", ("no-repack",)), Setting("ours", (), "0")]


def fixed_split(cpu_layers: int) -> list[Setting]:
    """Mapped weights may be repacked for decode, and pinned ones cross the link faster."""
    option = f"n-cpu-moe={cpu_layers}"
    return [
        Setting(f"stock, -ncmoe {cpu_layers}", (option,)),
        Setting(f"stock, -ncmoe {cpu_layers} --load-mode none", (option, "no-mmap")),
    ]


def with_gpu(layers: int) -> list[Setting]:
    """Stock gets one layer on the GPU, for the memory that we take for experts in transit."""
    return [*fixed_split(layers - 1), Setting("ours, -cmoe", ("cpu-moe",), "0")]


def with_cache(layers: int) -> list[Setting]:
    """Each has GPU memory for a quarter of the experts."""
    mib = layers * CACHE_MIB_PER_LAYER
    options = ("cpu-moe", "no-mmap", f"moe-cache-mib={mib}")
    name = f"stock, -cmoe --load-mode none --moe-cache-mib {mib} --moe-cache-cpu-share"
    return [
        *fixed_split(layers - layers // 4),
        *(Setting(f"{name} {share}", (*options, f"cpu-share={share}")) for share in (0, 0.75)),
        Setting(f"ours, -cmoe, MOE_EXPERT_CACHE={mib}MiB", ("cpu-moe",), f"{mib}MiB"),
    ]


SETTINGS = {"cpu": on_cpu, "cmoe": with_gpu, "cache": with_cache}
DECODE = [Load("Decode, 1 sequence", 1, 1, 16), Load("Decode, 8", 1, 8, 4)]
SETTLE_SECONDS = 0.05  # for the threads of the setting before to stop spinning


class Engine:
    def __init__(self, setting: Setting, model: Path, arguments: argparse.Namespace) -> None:
        self.setting = setting
        self.log = model.with_name(f"{id(self)}.log")
        environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
        environment["LLAMA_MOE_RANDOM_ROUTING"] = "1"
        if setting.expert_cache is not None:
            environment |= {"GGML_BACKEND_PATH": str(arguments.backend), "MOE_EXPERT_CACHE": setting.expert_cache}
        command = [arguments.program, "time", model, str(arguments.threads), *setting.options]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )

    def read(self) -> str:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.setting.name} ended with {self.process.wait()}:\n{self.log.read_text()[-3000:]}")
        return line

    def time(self, load: Load) -> float:
        time.sleep(SETTLE_SECONDS)
        print(load.tokens, load.sequences, load.steps, file=self.process.stdin, flush=True)
        return float(self.read())

    def finish(self, has_gpu: bool) -> None:
        """Fails unless the experts ran where the setting says."""
        self.process.communicate()
        log = self.log.read_text()
        we_ran = re.search(r"computed [1-9]\d* expert subgraphs, and left 0 products", log) is not None
        if we_ran != (self.setting.expert_cache is not None) or ("CUDA0 model buffer" in log) != has_gpu:
            sys.exit(f"{self.setting.name} did not run as it should:\n{log[-3000:]}")


def compare(model: Path, arguments: argparse.Namespace) -> None:
    has_gpu = arguments.settings != "cpu"
    prompt = 2048 if has_gpu else 512
    loads = [
        *DECODE,
        *(Load(f"Prefill, {tokens}", tokens, 1, 1) for tokens in ((128, 512, prompt) if has_gpu else (prompt,))),
    ]
    engines = [Engine(setting, model, arguments) for setting in SETTINGS[arguments.settings](arguments.layers)]
    for engine in engines:
        engine.read()
    rates: dict[tuple[Engine, Load], list[float]] = {}
    for load in loads:
        for _ in range(arguments.rounds if load in DECODE else arguments.prefill_rounds):
            for engine in engines:
                rates.setdefault((engine, load), []).append(engine.time(load))
                print(f"{engine.setting.name}: {load.name}: {rates[engine, load][-1]}", file=sys.stderr)
    print("| Tokens a second |", " | ".join(load.name for load in loads), "|\n|---|" + "--:|" * len(loads))
    for engine in engines:
        medians = (statistics.median_high(rates[engine, load]) for load in loads)
        print(f"| {engine.setting.name} |", " | ".join(f"{rate:.1f}" for rate in medians), "|", flush=True)
    for engine in engines:
        engine.finish(has_gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", choices=SETTINGS)
    parser.add_argument("--program", type=Path, required=True, help="time_llama")
    parser.add_argument("--backend", type=Path, required=True, help="libggml-moe.so")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="of decode")
    parser.add_argument("--prefill-rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.settings == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        subprocess.run([arguments.program, "write", model, str(arguments.layers)], check=True)
        compare(model, arguments)


if __name__ == "__main__":
    main()
