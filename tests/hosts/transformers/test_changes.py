"""Whatever is done to a model from from_pretrained gives transformers' result, or one of our errors."""

# mypy: allow-untyped-defs

import copy
import functools
import io
import pickle
import shutil

import moe_runtime as moe
import peft
import pytest
import safetensors.torch
import support
import tiny
import torch
from moe_runtime.transformers import from_pretrained
from tiny import TOKENS, logits, theirs
from torch import nn
from torch.nn.utils import parametrize, prune

assert_close = functools.partial(support.assert_close, tolerance=tiny.QUANTIZED_TOLERANCE)


@pytest.fixture(scope="module", params=["qwen", "laguna"])
def saved(request, tmp_path_factory):
    """A checkpoint with quantized attention and experts, and one with the same values unquantized."""
    root = tmp_path_factory.mktemp("changes")
    plain = shutil.copytree(request.getfixturevalue(request.param), root / "plain")
    return tiny.quantize(plain, root / "quantized", "awq"), plain


def block(model):
    return model.model.layers[1].mlp


def down(model):
    return block(model).experts.down_proj


def attention(model):
    return model.model.layers[1].self_attn.o_proj


def in_inference_mode(model):
    with torch.inference_mode():
        down(model).mul_(2)


def add_through_data(model):
    down(model).data += 1


def load(model, assign=False):
    state = {"model.norm.weight": torch.zeros(64), "model.layers.1.mlp.experts.down_proj": torch.ones(4, 64, 32)}
    model.load_state_dict(state, strict=False, assign=assign)


EDITS = {
    "in place": lambda m: down(m).zero_(),
    "data": add_through_data,
    "new data": lambda m: setattr(down(m), "data", torch.ones(4, 64, 32)),
    "slice": lambda m: down(m).__setitem__(0, 1.0),
    "state_dict": lambda m: m.state_dict()["model.layers.1.mlp.experts.down_proj"].mul_(2),
    "out": lambda m: torch.add(torch.ones(4, 64, 32), 1, out=down(m)),
    "init": lambda m: nn.init.normal_(down(m)),
    "inference mode": in_inference_mode,
    "numpy": lambda m: down(m).numpy(),
    "parameter": lambda m: setattr(block(m).experts, "down_proj", nn.Parameter(torch.ones(4, 64, 32))),
    "delete": lambda m: delattr(block(m).experts, "down_proj"),
    "activation": lambda m: setattr(block(m).experts, "act_fn", nn.ReLU()),
    "activation's hook": lambda m: block(m).experts.act_fn.register_forward_hook(lambda *_: 0),
    "load_state_dict": load,
    "assign": lambda m: load(m, assign=True),
    "load a module": lambda m: block(m).experts.load_state_dict({"down_proj": torch.ones(4, 64, 32)}, strict=False),
    "functional_call": lambda m: torch.func.functional_call(attention(m), {"weight": torch.eye(64)}, torch.ones(64)),
    "parametrize": lambda m: parametrize.register_parametrization(attention(m), "weight", nn.Tanh()),
    "prune": lambda m: prune.l1_unstructured(attention(m), "weight", 0.5),
    "attention": lambda m: attention(m).weight.mul_(2),
    "bias": lambda m: setattr(attention(m), "bias", nn.Parameter(torch.ones(64))),
    "train": lambda m: down(m).requires_grad_(),
    "double": lambda m: m.double(),
    "meta": lambda m: m.to("meta"),
    "class": lambda m: setattr(block(m).experts, "__class__", nn.Identity),
    "swap": lambda m: torch.utils.swap_tensors(down(m), nn.Parameter(torch.ones(4, 64, 32))),
    "swap into": lambda m: torch.utils.swap_tensors(m.model.norm.weight, down(m)),
    "pickle": pickle.dumps,
    "pickle a block": lambda m: pickle.dumps(block(m)),
    "torch.save": lambda m: torch.save(m.model, io.BytesIO()),
    "torch.save state": lambda m: torch.save(m.state_dict(), io.BytesIO()),
    "safetensors": lambda m: safetensors.torch.save(m.state_dict()),
}


@pytest.fixture(scope="module")
def loaded(saved):
    return from_pretrained(saved[0]), logits(theirs(saved[1]))


@pytest.mark.parametrize("edit", EDITS)
def test_what_cannot_take_effect_is_refused_and_changes_nothing(loaded, edit):
    model = copy.deepcopy(loaded[0])
    with pytest.raises(moe.UnsupportedError):
        EDITS[edit](model)
    assert_close(logits(model), loaded[1])


@pytest.mark.parametrize(
    "edit",
    [
        lambda b: b.gate.weight.mul_(2),
        lambda b: b.gate.weight[0].zero_(),
        lambda b: b.gate.weight.data.T[1:].add_(1),
        lambda b: setattr(b.gate, "top_k", 3),
        lambda b: setattr(b, "gate", nn.Identity()),
        lambda b: b.gate.half(),
        lambda b: setattr(b.gate, "__class__", nn.Identity),
        lambda b: torch.utils.swap_tensors(b.gate.weight, nn.Parameter(torch.ones(4, 64))),
        lambda b: b.shared_expert.up_proj.weight.zero_(),
        lambda b: b.shared_expert.register_forward_hook(lambda *_: 0),
        lambda b: b.shared_expert(torch.ones(1, 64)),
        lambda b: setattr(b.experts, "forward", lambda *_: 0),
        lambda b: b.experts.register_forward_pre_hook(lambda *_: None),
    ],
)
def test_the_parts_of_a_whole_block_are_locked(qwen, edit):
    with pytest.raises(moe.UnsupportedError, match=r"layers\.1\.mlp"):
        edit(block(from_pretrained(qwen)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: block(m).gate.register_forward_hook(lambda _, args, out: (*out[:2], (out[2] + 1) % 4)),
        lambda m: block(m).gate.register_forward_pre_hook(lambda _, args: -args[0]),
        lambda m: block(m).register_forward_hook(lambda _, args, out: -out),
        lambda m: attention(m).register_forward_hook(lambda _, args, out: -out),
        lambda m: m.model.layers.__setitem__(0, copy.deepcopy(m.model.layers[1])),
        lambda m: m.load_state_dict(m.state_dict() | {"model.norm.weight": torch.arange(64.0)}),
    ],
)
def test_what_can_take_effect_does(saved, loaded, edit):
    model, original = copy.deepcopy(loaded[0]), theirs(saved[1])
    edit(model), edit(original)
    assert (logits(original) - loaded[1]).norm() > 0.01 * loaded[1].norm()
    assert_close(logits(model), logits(original))
    assert_close(logits(loaded[0]), loaded[1])


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_router_that_stays_transformers_can_be_changed(laguna, top_k):
    models = from_pretrained(laguna), theirs(laguna)
    for model in models:
        block(model).gate.top_k = top_k
        block(model).gate.weight.neg_()
    assert_close(*map(logits, models))


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "granitemoeshared"])
def test_a_block_called_by_itself_returns_what_transformers_does(family, tmp_path):
    layers = from_pretrained(tiny.save(family, tmp_path)).model.layers[1], theirs(tmp_path).model.layers[1]
    input = torch.randn(2, 3, 64)
    for name in {"mlp", "feed_forward", "block_sparse_moe", "shared_mlp"} & layers[1]._modules.keys():
        for actual, expected in zip(*(getattr(layer, name)(input) for layer in layers), strict=True):
            assert_close(actual.clone(), expected)


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_global_hook_never_misses_a_module(loaded, kind):
    register = getattr(nn.modules.module, f"register_module_{kind}_hook")
    with register(lambda *_: None), pytest.raises(moe.UnsupportedError, match="global forward hook"):
        logits(loaded[0])
    assert_close(logits(loaded[0]), loaded[1])


def test_a_cast_never_undoes_a_rounding(saved):
    for model in from_pretrained(saved[1]).bfloat16(), from_pretrained(saved[1], dtype=torch.bfloat16):
        with pytest.raises(moe.UnsupportedError, match=r"rounded from torch\.float32 to torch\.bfloat16"):
            model.float()
        assert logits(model).dtype == torch.bfloat16


def test_a_cast_packs_the_layers_again(saved, tmp_path):
    file = shutil.copytree(saved[0], tmp_path / "bf16") / "model.safetensors"
    stored = safetensors.torch.load(file.read_bytes())
    rounded = {key: x.bfloat16() for key, x in stored.items() if x.dtype == torch.float32 and "scales" not in key}
    safetensors.torch.save_file(stored | rounded, file, {"format": "pt"})
    model = from_pretrained(file.parent, dtype=torch.bfloat16)
    twin, original = copy.deepcopy(model), theirs(saved[1], dtype=torch.float32)
    for name, parameter in original.named_parameters():
        if type(model.get_parameter(name)) is nn.Parameter:
            parameter.copy_(model.get_parameter(name))
        elif name in rounded:
            parameter.copy_(rounded[name])
    with torch.inference_mode():
        assert model.float().to("cpu") is model
    assert {x.dtype for x in model.parameters()} == {torch.float32} and attention(model).layer.dtype == "f32"
    assert_close(logits(model), logits(original))
    assert logits(twin).dtype == torch.bfloat16
    assert block(model).half()(torch.ones(1, 1, 64).half()).dtype == torch.float16


def test_a_model_that_was_loaded_in_inference_mode_runs_outside_it(saved, loaded):
    with torch.inference_mode():
        model = from_pretrained(saved[0])
        assert_close(model(TOKENS, output_router_logits=True).logits, loaded[1])
        model.state_dict()
    assert_close(logits(model), loaded[1])


def test_a_cast_is_refused_once_the_files_have_changed(qwen, tmp_path):
    path = shutil.copytree(qwen, tmp_path / "copy")
    model = from_pretrained(path)
    tiny.save("qwen2_moe", path)
    with pytest.raises(moe.FileError, match="has changed"):
        model.half()
    assert_close(logits(model), logits(theirs(qwen)))


def test_autocast_feeds_a_packed_module_another_type(loaded):
    input = torch.randn(4, 64).bfloat16()
    with torch.autocast("cpu"):
        assert logits(loaded[0]).isfinite().all()
        support.assert_close(attention(loaded[0])(input), attention(loaded[0])(input.float()))


def test_no_part_is_saved_without_its_experts(loaded, tmp_path):
    shard = tmp_path / "model-00001-of-00002.safetensors"
    shard.write_text("weights")
    for model in loaded[0], loaded[0].model, copy.deepcopy(loaded[0]).model:
        with pytest.raises(moe.UnsupportedError, match="cannot be saved"):
            model.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == [shard]


def test_training_is_refused(loaded, tmp_path):
    with torch.enable_grad(), pytest.raises(moe.UnsupportedError, match="no backward pass"):
        loaded[0](TOKENS, labels=TOKENS).loss.backward()
    with pytest.raises(moe.UnsupportedError, match="jitter_noise"):
        from_pretrained(tiny.save("mixtral", tmp_path, router_jitter_noise=0.1)).train()


def save_adapter(plain, folder, **targets):
    adapted = peft.get_peft_model(theirs(plain), peft.LoraConfig(r=4, init_lora_weights=False, **targets))
    adapted.save_pretrained(folder)
    return logits(adapted)


def test_an_adapter_on_attention_runs_but_is_not_merged(saved, loaded, tmp_path):
    expected = save_adapter(saved[1], tmp_path / "adapter", target_modules=["q_proj", "o_proj"])
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(loaded[0]), tmp_path / "adapter")
    assert_close(logits(adapted), expected)
    with pytest.raises(moe.UnsupportedError, match="q_proj"):
        adapted.merge_and_unload()
    by_name = from_pretrained(tmp_path / "adapter")
    assert_close(logits(by_name), expected)
    by_name.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/adapter_model.safetensors").exists()


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "laguna"])
def test_an_adapter_never_loses_its_expert_part(family, tmp_path):
    plain = tiny.save(family, tmp_path / "plain")
    targets = {"target_parameters": ["experts.down_proj"]} if family == "laguna" else {}
    save_adapter(plain, tmp_path / "adapter", target_modules="all-linear", **targets)

    def load_into(model):
        model.load_adapter(tmp_path / "adapter")
        return model

    for adapt in load_into, lambda model: peft.PeftModel.from_pretrained(model, tmp_path / "adapter"):
        with pytest.raises(moe.UnsupportedError, match=r"mlp.* is packed"):
            logits(adapt(from_pretrained(plain)))
    with pytest.raises(moe.UnsupportedError, match=r"mlp.* is packed"):
        logits(from_pretrained(tmp_path / "adapter"))
