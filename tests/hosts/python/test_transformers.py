"""Whole transformers models, through from_pretrained and through ExpertsInterface."""

import gc
import shutil
import sys
import weakref

import moe_runtime as moe
import pytest
import torch
import transformers
from moe_runtime.torch import MoE
from moe_runtime.transformers import from_pretrained
from support import FIXTURES, MANIFEST, assert_close, example, folder
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.append(str(FIXTURES))
import fixture
import models
from producers import compressed, fp8

TOKENS = torch.arange(3, 15)[None]
QWEN = models.Model("qwen3_moe", hidden=128, width=256, layer=1)


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def backends(model):
    return [module.layer.backend for module in model.modules() if isinstance(module, MoE)]


@pytest.mark.parametrize("name", MANIFEST)
def test_every_fixture_becomes_a_block_of_its_model(name):
    """A fixture holds only its block, so transformers fills the rest at random."""
    model = from_pretrained(folder(name), dtype=torch.float32)
    assert backends(model) == ["cpu"]
    assert not [key for key in model.state_dict() if "expert" in key]
    input, expected = example(name)
    block = next(module for module in model.modules() if isinstance(module, MoE))
    output = block(input)
    assert_close(output[0] if isinstance(output, tuple) else output, expected)


FAMILIES = sorted({entry["model_type"] for entry in MANIFEST.values()})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_transformers_logits(family, tmp_path):
    name = next(
        name
        for name, entry in MANIFEST.items()
        if entry["model_type"] == family and entry["weight_type"] in ("bf16", "f32")
    )
    theirs = models.auto_class(models.Model(family)).from_pretrained(folder(name), dtype=torch.float32)
    theirs.save_pretrained(tmp_path)
    if family == "kimi_k25":
        compressed.as_kimi_is_published(tmp_path)
    ours, expected = from_pretrained(tmp_path), theirs(TOKENS, use_cache=False).logits
    assert type(ours) is type(theirs) and backends(ours) == ["cpu"]
    assert_close(ours(TOKENS, use_cache=False).logits, expected)


class Shapes(TorchDispatchMode):
    """Collects the last two sizes of every tensor that gets memory."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.seen.add(tuple(result.shape[-2:]))
        return result


def quantized(tmp_path, quantize):
    """A whole quantized checkpoint, and transformers' logits from the values that it stands for."""
    models.build(QWEN).save_pretrained(tmp_path / "source")
    values = quantize(tmp_path / "source", tmp_path / "quantized")
    tensors = {name: t.float() for name, t in fixture.read_weights(tmp_path / "source").items()} | values
    fixture.write_checkpoint(tmp_path / "source", tmp_path / "plain", tensors, None)
    return tmp_path / "quantized", fixture.load_in_f32(QWEN, tmp_path / "plain")(TOKENS).logits


def int4(*ignored):
    return lambda *folders: compressed.quantize([compressed.integers(4, 32)], [*compressed.ROUTERS, *ignored], *folders)


@pytest.mark.parametrize("quantize", [int4("re:.*self_attn.*"), lambda *folders: fp8.quantize({}, *folders)])
def test_quantized_experts_are_never_unpacked(tmp_path, monkeypatch, quantize):
    path, expected = quantized(tmp_path, quantize)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    down = QWEN.hidden, QWEN.width
    with Shapes() as shapes:
        fixture.load_in_f32(QWEN, tmp_path / "plain")
    assert down in shapes.seen
    with Shapes() as shapes:
        model = from_pretrained(path, dtype=torch.float32)
    assert shapes.seen and down not in shapes.seen
    assert model.model.layers[0].mlp.layer.resident_bytes < 1.1 * QWEN.experts * 3 * QWEN.hidden * QWEN.width
    assert_close(model(TOKENS).logits, expected)


def fp8_throughout(source, target):
    """One block of scales covers each of the attention's matrices."""
    values, tensors = fp8.quantize({}, source, target), fixture.read_weights(target)
    for name in [name for name in tensors if "self_attn" in name and "proj" in name]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = torch.full((1, 1), 1 / 64)
        values[name] = tensors[name].float() / 64
    fixture.write_weights(target / "model.safetensors", tensors)
    return values


@pytest.mark.parametrize("quantize", [int4(), fp8_throughout])
def test_quantized_attention_is_left_to_transformers(tmp_path, quantize):
    path, expected = quantized(tmp_path, quantize)
    model = from_pretrained(path, dtype=torch.float32)
    assert backends(model) == ["cpu", "cpu"]
    # Its own unpacking rounds the attention's weights to bf16.
    assert_close(model(TOKENS).logits, expected, 1e-2)


def test_attention_that_transformers_would_misread_is_refused(tmp_path):
    tensors = fixture.read_weights(folder("modelopt-fp8"))
    tensors["model.layers.0.self_attn.q_proj.weight"] = torch.zeros(8, 8, dtype=torch.float8_e4m3fn)
    shutil.copytree(folder("modelopt-fp8"), tmp_path, dirs_exist_ok=True)
    fixture.write_weights(tmp_path / "model.safetensors", tensors)
    with pytest.raises(moe.UnsupportedError, match=r"q_proj\.weight' is outside the MoE blocks .* modelopt"):
        from_pretrained(tmp_path)


def test_a_model_generates_compiles_and_is_not_saved_without_its_experts(tmp_path):
    theirs = models.build(QWEN).float()
    theirs.save_pretrained(tmp_path)
    ours = from_pretrained(tmp_path, device_map="cpu", backend="reference")
    assert backends(ours) == ["reference", "reference"]
    assert torch.equal(ours.generate(TOKENS, max_new_tokens=8), theirs.generate(TOKENS, max_new_tokens=8))
    assert_close(torch.compile(ours, backend="eager", fullgraph=True)(TOKENS).logits, theirs(TOKENS).logits)
    with pytest.raises(moe.UnsupportedError, match="would be missing"):
        ours.save_pretrained(tmp_path / "copy")


def test_a_dropped_model_frees_its_layers():
    layer = weakref.ref(from_pretrained(folder("mixtral")).model.layers[0].mlp.layer)
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "nemotron_h"])
def test_experts_interface_follows_the_weights(family):
    model = models.build(models.Model(family)).float()
    (experts,) = (module for name, module in model.named_modules() if name.endswith(".experts"))
    for _ in range(2):
        model.set_experts_implementation("eager")
        expected = model(TOKENS, use_cache=False).logits
        model.set_experts_implementation("moe_runtime")
        assert_close(model(TOKENS, use_cache=False).logits, expected)
        assert experts._moe_runtime[1].layer.backend == "cpu"
        experts.down_proj.neg_()


def test_experts_interface_compiles_whole_after_a_first_call():
    model = models.build(QWEN)
    model.set_experts_implementation("moe_runtime")
    expected = model(TOKENS).logits
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(TOKENS).logits, expected)


@pytest.mark.parametrize(
    ("model", "words"),
    [(models.Model("gpt_oss"), "biases"), (models.Model("mixtral", config={"hidden_act": "tanh"}), "activation")],
)
def test_experts_interface_refuses_what_it_would_get_wrong(model, words):
    network = transformers.AutoModelForCausalLM.from_config(
        models.make_config(model), experts_implementation="moe_runtime"
    )
    with pytest.raises(moe.UnsupportedError, match=words):
        network(TOKENS)
