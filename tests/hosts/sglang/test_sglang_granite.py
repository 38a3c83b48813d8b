"""A trained model in SGLang's real engine on the CPU, against stock SGLang's greedy tokens in f32."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import huggingface_hub
import pytest
from sglang_environment import HERE, import_only

MODEL, LAYERS = "ibm-granite/granite-3.1-1b-a400m-instruct", 24
TOOK = f"runs {LAYERS} MoE layers (router and experts; f32 on cpu)"
PATIENCE_SECONDS = 1500


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    try:
        model = huggingface_hub.snapshot_download(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    folder = tmp_path_factory.mktemp("granite")
    import_only("granitemoe")
    command = [sys.executable, HERE / "sglang_generate.py", model, folder]
    process = subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, process_group=0)
    try:
        assert process.wait(PATIENCE_SECONDS) == 0
    finally:  # the engines' ranks go too, whatever has become of them
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return folder


def outcome(folder, name):
    """The result, the log, and the layers that we ran on each rank."""
    log, result = (folder / f"{name}.log").read_text(), folder / f"{name}.json"
    assert result.exists(), log[-4000:]
    ranks = dict(re.findall(r"process (\d+) ran (\d+) layers", log))
    return json.loads(result.read_text()), log, [int(layers) for layers in ranks.values()]


@pytest.mark.parametrize(("name", "ranks"), [("one_rank", 1), ("two_ranks", 2)])
def test_greedy_tokens_are_stocks(folder, name, ranks):
    stock, log, ran = outcome(folder, "stock")
    assert ran == [0] and TOOK not in log
    assert "scatter" in stock["text"], "the model does not answer the question, so the test's environment is wrong"

    ours, log, ran = outcome(folder, name)
    assert ran == [LAYERS] * ranks
    assert ours["tokens"] == stock["tokens"]
    assert log.count(TOOK) == 1 and "runs the routed experts" not in log
