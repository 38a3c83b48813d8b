"""A trained model in vLLM's real engine on the CPU, against stock vLLM's greedy tokens in f32."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import huggingface_hub
import pytest
from engine_environment import HERE, ON_GPU
from generate import NEW_TOKENS, OPTIONS, PROMPTS

pytestmark = pytest.mark.skipif(ON_GPU, reason="test_engine_on_gpu.py runs the engine on a machine with a GPU")

MODEL, LAYERS = "ibm-granite/granite-3.1-1b-a400m-instruct", 24
TOOK = f"runs {LAYERS} MoE layers (router and experts; f32 on cpu)"
PATIENCE_SECONDS = 900


@pytest.fixture(scope="module")
def model():
    try:
        return huggingface_hub.snapshot_download(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@contextlib.contextmanager
def started(command, log, **environment):
    """The engine's workers go with it, whatever becomes of the test."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"} | environment
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *command], env=environment, stdout=file, stderr=file, process_group=0
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def generate(model, log, options, **environment):
    command = [HERE / "generate.py", model, json.dumps(options)]
    with started(command, log, VLLM_ENABLE_V1_MULTIPROCESSING="0", **environment) as process:
        assert process.wait(PATIENCE_SECONDS) == 0, log.read_text()[-4000:]
    return json.loads(re.search(r"^result: (.*)", log.read_text(), re.MULTILINE)[1]) | {"log": log.read_text()}


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    result = generate(model, tmp_path_factory.mktemp("stock") / "log", {}, VLLM_PLUGINS="on_cpu")
    assert result["ranks"][0]["blocks"] == 0 and "moe-runtime" not in result["log"]
    assert "scatter" in result["text"], "the model does not answer the question, so the test's platform is wrong"
    return result["tokens"]


def test_vllm_serve(model, stock, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    command += ["--distributed-executor-backend=uni"]
    for name, value in OPTIONS.items():
        flag = f"--{name.replace('_', '-')}"
        command += [flag] if value is True else [flag, value if isinstance(value, str) else json.dumps(value)]
    question = {
        "prompt": PROMPTS,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    log, deadline = tmp_path / "log", time.monotonic() + PATIENCE_SECONDS

    with started(command, log, VLLM_ENABLE_V1_MULTIPROCESSING="0") as server:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(url, json.dumps(question).encode(), headers), timeout=300) as answer:
            assert [choice["token_ids"] for choice in json.load(answer)["choices"]] == stock
    # The layers have no other weights left to run on.
    assert log.read_text().count(TOOK) == 1


def test_two_ranks(model, stock, tmp_path):
    result = generate(model, tmp_path / "log", {"tensor_parallel_size": 2})
    assert [rank["blocks"] for rank in result["ranks"]] == [LAYERS, LAYERS]
    assert result["tokens"] == stock
    assert result["log"].count(TOOK) == 1
