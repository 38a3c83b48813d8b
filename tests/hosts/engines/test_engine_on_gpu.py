"""Whole engines on a GPU, with graphs on: a small checkpoint of each format against stock vLLM."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoints
import pytest
import torch
from engine_environment import HERE, ON_GPU

pytestmark = pytest.mark.skipif(not ON_GPU, reason="there is no NVIDIA GPU")

# The compiler takes most of a start, so most engines have graphs without it.
GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 4, 8, 32]}}
COMPILED = {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 8, 32]}}
COMPILED_FORMATS = ("ct-int4",)
RELOADED_FORMATS = ("ct-int4", "fp8-block", "gpt-oss-mxfp4")
CACHED_FORMATS = RELOADED_FORMATS
# vLLM 0.26 does not reload gpt-oss's attention sinks, so that model does not survive sleep at level 2.
SLEEPING_FORMATS = ("ct-int4", "fp8-block")

# Relative to the spread of a position's logits. Two layers of bf16 leave about 1e-2 between two right engines. Each
# rounding of activations to FP8 costs 3e-2, and the two engines round at different points.
TOLERANCE, FP8_TOLERANCE = 3e-2, 8e-2


class Engines:
    """Starts them all at once, since a start keeps only one core busy."""

    def __init__(self, folder):
        self.folder, self.pool, self.runs = folder, ThreadPoolExecutor(os.cpu_count()), {}
        self.logs = Path(os.environ.get("MOE_TEST_LOGS", folder))

    def start(self, name, model, options, **environment):
        def run():
            output, log = self.folder / f"{name}.pt", self.logs / f"{name}.log"
            command = [sys.executable, HERE / "logits.py", self.folder / model, output, json.dumps(options)]
            with log.open("w") as file:
                status = subprocess.call(command, env=os.environ | environment, stdout=file, stderr=file)
            assert status == 0, log.read_text()[-3000:]
            return torch.load(output) | {"log": log.read_text()}

        self.runs[name] = self.pool.submit(run)

    def __getitem__(self, name):
        return self.runs[name].result()


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    engines = Engines(tmp_path_factory.mktemp("engines"))
    for name in sorted(checkpoints.FORMATS, key=lambda name: name not in COMPILED_FORMATS):
        checkpoints.write(name, engines.folder / name)
        options = COMPILED if name in COMPILED_FORMATS else GRAPHS
        engines.start(f"{name}.stock", name, options, VLLM_PLUGINS="")
        if name in RELOADED_FORMATS:
            checkpoints.write(name, engines.folder / f"{name}-other", seed=1)
            options = options | {
                "other": str(engines.folder / f"{name}-other"),
                "enable_sleep_mode": name in SLEEPING_FORMATS,
            }
        # A worker extension leaves unquantized weights to vLLM, unless a backend is named.
        engines.start(name, name, options, **({"MOE_BACKEND": "cuda_marlin"} if name == "bf16" else {}))
    for name in CACHED_FORMATS:
        other = {"other": str(engines.folder / f"{name}-other")}
        options = COMPILED if name in COMPILED_FORMATS else GRAPHS
        engines.start(f"{name}.cached", name, options | other, MOE_EXPERT_CACHE="0" if "fp8" in name else "50%")
    engines.start("auto", "ct-int4", GRAPHS, MOE_EXPERT_CACHE="auto")
    engines.start("other.stock", "ct-int4-other", GRAPHS, VLLM_PLUGINS="")
    engines.start("dummy", "ct-nvfp4", GRAPHS | {"load_format": "dummy"})
    engines.start("invariant", "ct-int4", GRAPHS | {"attention_backend": "FLASH_ATTN"}, VLLM_BATCH_INVARIANT="1")
    yield engines
    engines.pool.shutdown()


def errors(actual, expected):
    actual, expected = (rows - rows.mean(1, keepdim=True) for rows in (actual, expected))
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


def assert_close(actual, expected, tolerance):
    """Stock rounds the router's logits to bf16 and we do not, so a few tokens go to another expert."""
    found = errors(actual, expected)
    print(f"median error {found.median():.4f}, within the tolerance {(found <= tolerance).float().mean():.0%}")
    assert found.isfinite().all() and (found <= tolerance).float().mean() >= 0.75, found


@pytest.mark.parametrize("name", checkpoints.FORMATS)
def test_logits_are_stocks(engines, name):
    ours, stock = engines[name], engines[f"{name}.stock"]
    assert stock["ran"]["blocks"] == 0 and "moe-runtime" not in stock["log"]
    assert ours["ran"]["blocks"] == checkpoints.LAYERS
    assert ours["ran"]["backends"] == ["cuda_fp8" if "fp8" in name else "cuda_marlin"]
    assert ours["ran"]["projections"] == (2 * checkpoints.LAYERS if name in checkpoints.INTEGER_FORMATS else 0)
    assert ours["calls while decoding"] == 0, "a step did not replay a graph"
    for part in "prefill", "decode":
        assert_close(ours[part], stock[part], FP8_TOLERANCE if "fp8" in name else TOLERANCE)


@pytest.mark.parametrize("name", RELOADED_FORMATS)
def test_sleep_and_reloads_keep_the_graphs_right(engines, name):
    ours = engines[name]
    assert errors(ours["other"], ours["decode"]).median() > 1
    assert name not in SLEEPING_FORMATS or torch.equal(ours["other after sleep"], ours["other"])
    assert torch.equal(ours["reloaded"], ours["decode"])


@pytest.mark.parametrize("name", CACHED_FORMATS)
def test_an_expert_cache_gives_the_resident_logits(engines, name):
    cached, resident = engines[f"{name}.cached"], engines[name]
    cache = cached["ran"]["cache"]
    assert cache["resident_experts"] < cache["experts"] and cache["computed_misses"] + cache["fetched_misses"] > 0
    assert "an expert cache of" in cached["log"] and cached["calls while decoding"] == 0
    for part in "prefill", "decode", "other", "reloaded":
        assert_close(cached[part], resident[part], FP8_TOLERANCE if "fp8" in name else TOLERANCE)


def test_an_automatic_cache_holds_a_model_that_fits(engines):
    cache = engines["auto"]["ran"]["cache"]
    assert cache["resident_experts"] == cache["experts"] == checkpoints.LAYERS * checkpoints.EXPERTS
    assert_close(engines["auto"]["decode"], engines["ct-int4.stock"]["decode"], TOLERANCE)


def test_a_reload_gives_what_a_start_gives(engines):
    assert_close(engines["ct-int4"]["other"], engines["other.stock"]["decode"], TOLERANCE)


def test_dummy_weights(engines):
    assert engines["dummy"]["ran"]["blocks"] == checkpoints.LAYERS and engines["dummy"]["decode"].isfinite().all()


def test_batch_invariance(engines):
    ours = engines["invariant"]
    assert ours["ran"]["blocks"] == checkpoints.LAYERS
    assert torch.equal(ours["alone"], ours["decode"][: len(ours["alone"])])
