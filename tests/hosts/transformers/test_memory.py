"""What a model takes while it loads and afterwards, and what transformers is told of it."""

# mypy: allow-untyped-defs

import gc
import weakref
from pathlib import Path

import moe_runtime as moe
import pytest
import tiny
import torch
from moe_runtime.torch import MoE
from moe_runtime.transformers import from_pretrained
from torch.utils._python_dispatch import TorchDispatchMode

FAMILIES = ["qwen3_moe", "laguna"]


def expert_bytes(model):
    return sum(module.layer.resident_bytes for module in model.modules() if isinstance(module, MoE))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_footprint_and_the_device_map_count_the_experts(family, tmp_path):
    original = tiny.theirs(tiny.save(family, tmp_path, moe_intermediate_size=1024))
    whole = original.get_memory_footprint()
    for quantize in None, "int4-g32":
        model = from_pretrained(tmp_path, quantize=quantize)
        rest = whole - 2 * 4 * 3 * 1024 * 64 * 4
        footprint = model.get_memory_footprint()
        assert type(footprint) is int and footprint == pytest.approx(rest + expert_bytes(model), abs=4)
        assert model.num_parameters() == original.num_parameters()
    limited = {"device_map": "auto", "max_memory": {"cpu": whole // 2}, "offload_folder": tmp_path / "offloaded"}
    with pytest.raises(moe.UnsupportedError, match="on disk"):
        from_pretrained(tmp_path, **limited)
    assert tiny.backends(from_pretrained(tmp_path, quantize="int4-g32", **limited)) == ["cpu", "cpu"]


@pytest.mark.parametrize("family", ["granitemoe", "laguna"])
def test_loading_maps_no_more_than_a_layer_and_reports_progress(family, tmp_path, capsys):
    tiny.build(family).save_pretrained(tmp_path, max_shard_size="100KB")
    steps = []

    def progress(done, total):
        steps.append((done, total, str(tmp_path) in Path("/proc/self/maps").read_text()))

    model = from_pretrained(tmp_path, progress=progress)
    done, totals, mapped = zip(*steps, strict=True)
    assert mapped == (False, False) and len(list(tmp_path.glob("*.safetensors"))) > 2
    assert 0 < done[0] < done[1] == totals[0] == pytest.approx(expert_bytes(model), rel=0.1)
    assert "Packing weights: 100%" in capsys.readouterr().err
    assert not [link for link in Path("/proc/self/fd").iterdir() if tmp_path in link.resolve().parents]


class Shapes(TorchDispatchMode):
    """Collects the last two sizes of every tensor of 16 or 32 bits that gets memory."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
            self.seen.add(tuple(result.shape[-2:]))
        return result


def test_quantized_matrices_are_never_dequantized(tmp_path, monkeypatch):
    plain = tiny.save("qwen3_moe", tmp_path / "plain", moe_intermediate_size=256)
    quantized = tiny.quantize(plain, tmp_path / "quantized", "compressed-tensors")
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    matrices = {(64, 256), (64, 64)}
    with Shapes() as shapes:
        tiny.theirs(plain)
    assert matrices <= shapes.seen
    with Shapes() as shapes:
        model = from_pretrained(quantized)
    assert shapes.seen and not matrices & shapes.seen
    assert expert_bytes(model) < 2 * 4 * 3 * 64 * 256


@pytest.mark.parametrize("saved", ["qwen", "laguna"])
def test_a_dropped_model_frees_its_layers(saved, request):
    model = from_pretrained(request.getfixturevalue(saved))
    layers = [weakref.ref(module.layer) for module in model.modules() if isinstance(module, MoE)]
    del model
    gc.collect()
    assert [layer() for layer in layers] == [None, None]
