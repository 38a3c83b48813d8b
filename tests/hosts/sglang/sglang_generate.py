"""Greedy tokens from SGLang's offline engine, started once for each of RUNS: sglang_generate.py MODEL FOLDER

Importing SGLang is most of a start, so it is done once, and every engine and rank is forked from this process.
"""

import importlib
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path
from unittest import mock

# The tokens are not a chat, whose template would hold today's date.
PROMPTS = ["Why is the sky blue? Answer in detail.\n", "def fibonacci(n):"]
NEW_TOKENS = 16
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "context_length": 128,
    "max_total_tokens": 256,
    "max_running_requests": 2,
    "host": "127.0.0.1",
    "log_level": "info",
    "watchdog_timeout": 900,
}
# The options and the environment of each.
RUNS = {
    "two_ranks": ({"tp_size": 2}, {}),
    "stock": ({}, {"SGLANG_PLUGINS": "count_runs"}),
    "one_rank": ({}, {}),
}


def generate(model, folder, name):
    from sglang.srt.entrypoints.engine import Engine

    options, environment = RUNS[name]
    with (folder / f"{name}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # The ranks meet through a file, since PyTorch's store would listen on every interface.
    os.environ.update(environment, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{folder / name}.store")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with mock.patch.object(multiprocessing, "set_start_method"):
        engine = Engine(model_path=model, nccl_port=port, **OPTIONS | options)
    answers = engine.generate(PROMPTS, {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True})
    result = {"tokens": [answer["output_ids"] for answer in answers], "text": answers[0]["text"]}
    (folder / f"{name}.json").write_text(json.dumps(result))
    engine.shutdown()


if __name__ == "__main__":
    for module in "entrypoints.engine", "managers.scheduler", "managers.tp_worker", "models.registry":
        importlib.import_module(f"sglang.srt.{module}")
    for name in RUNS:
        process = multiprocessing.get_context("fork").Process(
            target=generate, args=(sys.argv[1], Path(sys.argv[2]), name)
        )
        process.start()
        process.join()
