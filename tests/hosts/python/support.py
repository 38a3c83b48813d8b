"""The fixtures' checkpoints, and the comparison that the tests share."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

FIXTURES = Path(__file__).parents[2] / "fixtures"
MANIFEST = json.loads((FIXTURES / "manifest.json").read_text())
# Those of tests/suites/models, for a backend other than `reference`.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}


def folder(name):
    return FIXTURES / "checkpoints" / name


def example(name, dtype=torch.float32, device="cpu"):
    """A fixture's input, and the output that transformers gave."""
    stored = load_file(folder(name) / "io.safetensors")
    return stored["hidden_states"].to(device, dtype, copy=True), stored["expected"].to(device)


def assert_close(actual, expected, tolerance=None):
    actual = torch.as_tensor(actual)
    assert actual.shape == expected.shape
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error <= (tolerance or TOLERANCES[actual.dtype])
