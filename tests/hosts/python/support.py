"""The fixtures' checkpoints, and the comparison that the tests share."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

FIXTURES = Path(__file__).parents[2] / "fixtures"
MANIFEST = json.loads((FIXTURES / "manifest.json").read_text())
_HEADER = (Path(__file__).parents[3] / "core/verify/tolerance.h").read_text()
TABLE = {name: float(value) for name, value in re.findall(r"^#define MOE_(\w+) (\S+)$", _HEADER, re.MULTILINE)}
TOLERANCES = {
    torch.float32: TABLE["TOLERANCE_F32_QUANTIZED_WEIGHTS"],
    torch.bfloat16: TABLE["TOLERANCE_16_BIT"],
    torch.float16: TABLE["TOLERANCE_16_BIT"],
}


def folder(name):
    return FIXTURES / "checkpoints" / name


def example(name, dtype=torch.float32, device="cpu"):
    """A fixture's input, and the output that transformers gave."""
    stored = load_file(folder(name) / "io.safetensors")
    return stored["hidden_states"].to(device, dtype, copy=True), stored["expected"].to(device)


def token_ids(name, device="cpu"):
    """Those of a fixture's input; None if its router reads none."""
    stored = load_file(folder(name) / "io.safetensors").get("token_ids")
    return None if stored is None else stored.flatten().to(device, torch.int32)


def assert_close(actual, expected, tolerance=None):
    """The comparison of core/verify/tolerance.h: the whole, and then each row."""
    actual = torch.as_tensor(actual)
    assert actual.shape == expected.shape
    tolerance = tolerance or TOLERANCES[actual.dtype]
    errors, sizes = (actual.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
    assert errors.norm() <= tolerance * sizes.norm()
    least = TABLE["LEAST_ROW_SHARE"] * sizes.square().mean().sqrt()
    assert (errors <= TABLE["ROW_ALLOWANCE"] * tolerance * sizes.maximum(least)).all()
