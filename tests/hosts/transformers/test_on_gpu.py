"""Devices and graphs, which only a GPU can show."""

# mypy: allow-untyped-defs

import copy
import shutil

import moe_runtime as moe
import pytest
import tiny
import torch
from moe_runtime.transformers import from_pretrained
from support import assert_close
from tiny import backends, logits, packed_linears, theirs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
# A whole model in f16, whose every step rounds. With all the experts picked, no rounding can change a token's choice.
TOLERANCE = 2e-2
SIZES = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128, "num_experts_per_tok": 4}
HALF = {"dtype": torch.float16, "keep_inputs": True}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    torch.manual_seed(0)
    return {name: tiny.save(name, tmp_path_factory.mktemp(name), **SIZES) for name in ("qwen3_moe", "laguna")}


def is_on_gpu(model):
    names = [*backends(model), *(linear.backend for linear in packed_linears(model).values())]
    return bool(names) and all(name.startswith(("cuda", "cutlass")) for name in names)


@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("family", ["qwen3_moe", "laguna"])
def test_a_quantized_model_runs_whole(plain, family, method, tmp_path):
    source = shutil.copytree(plain[family], tmp_path / "plain")
    model = from_pretrained(tiny.quantize(source, tmp_path / "q", method), device_map="cuda", **HALF)
    assert packed_linears(model) and is_on_gpu(model)
    assert_close(logits(model), logits(theirs(source)), TOLERANCE)


@pytest.mark.parametrize("family", list(tiny.QUANTIZED)[:10])
def test_each_of_the_most_downloaded_families_plain_and_quantized(family, tmp_path):
    plain = tiny.save(
        family, tmp_path / "plain", **{"top_k_experts" if family == "gemma4" else "num_experts_per_tok": 4}
    )
    quantized = tiny.quantize(plain, tmp_path / "q", tiny.QUANTIZED[family])
    expected = logits(theirs(plain))
    for folder in plain, quantized:
        model = from_pretrained(folder, device_map="cuda", **HALF)
        assert is_on_gpu(model) and bool(packed_linears(model)) == (folder is quantized)
        # transformers 5.17 keeps this family's norms in f32, and then cannot multiply their results by 16-bit weights.
        with torch.autocast("cuda", torch.float16, enabled=family == "deepseek_v4"):
            actual = logits(model)
        assert_close(actual, expected, TOLERANCE)


def test_a_model_moves_generates_and_gives_router_logits(plain):
    model, original = from_pretrained(plain["qwen3_moe"], **HALF).cuda(), theirs(plain["qwen3_moe"])
    assert is_on_gpu(model)
    actual, expected = (x(tiny.TOKENS.to(x.device), output_router_logits=True) for x in (model, original))
    assert_close(torch.stack(actual.router_logits).cpu(), torch.stack(expected.router_logits), TOLERANCE)
    assert model.generate(tiny.TOKENS.cuda(), min_new_tokens=4, max_new_tokens=4).shape == (1, 16)
    assert backends(model.cpu()) == ["cpu", "cpu"]
    assert_close(logits(model), expected.logits, TOLERANCE)


@pytest.mark.parametrize("part", ["", ".mlp", ".mlp.experts"])
def test_experts_that_the_device_map_leaves_on_the_cpu_run_there(plain, part):
    original = theirs(plain["qwen3_moe"])
    leaves = {name.rpartition(".")[0] for name, _ in (*original.named_parameters(), *original.named_buffers())}
    places = {name: 0 for name in leaves if not name.startswith(f"model.layers.1{part}")}
    model = from_pretrained(plain["qwen3_moe"], device_map=places | {f"model.layers.1{part}": "cpu"}, **HALF)
    assert backends(model) == ["cuda_marlin", "cpu"]
    assert_close(model(tiny.TOKENS.cuda()).logits.cpu(), logits(original), TOLERANCE)


def test_experts_interface_follows_an_edit_until_a_graph_is_captured(plain):
    original = theirs(plain["qwen3_moe"], dtype=torch.float16, device_map="cuda")
    model = copy.deepcopy(original)
    model.set_experts_implementation("moe_runtime")
    ours, reference = (x.model.layers[0].mlp for x in (model, original))
    input = torch.randn(1, 8, 128, dtype=torch.float16, device="cuda")
    ours(input)
    assert ours.experts._moe_runtime.packing.module.layer.backend == "cuda_marlin"
    for block in ours, reference:
        block.experts.down_proj.data *= -1
    assert_close(ours(input), reference(input))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = ours(input)
    input.normal_()
    graph.replay()
    assert_close(output, reference(input))
    with pytest.raises(moe.UnsupportedError, match="which a CUDA graph uses"):
        ours.experts.down_proj.data *= -1
