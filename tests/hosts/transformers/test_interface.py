"""set_experts_implementation: the packed copy follows transformers' weights, however they are changed."""

# mypy: allow-untyped-defs

import copy
import pickle

import moe_runtime as moe
import moe_runtime.transformers
import numpy as np
import peft
import pytest
import tiny
import torch
from moe_runtime.transformers import _watch
from support import assert_close
from tiny import TOKENS, logits
from torch import nn


def experts(model):
    return [module for name, module in model.named_modules() if name.endswith("experts")][-1]


@pytest.fixture
def packings(monkeypatch):
    """The backend of each layer that has been packed."""
    made, original = [], moe.Layer.from_weights

    def from_weights(*args, **keywords):
        layer = original(*args, **keywords)
        made.append(layer.backend)
        return layer

    monkeypatch.setattr(moe.Layer, "from_weights", from_weights)
    return made


def pair(family="qwen3_moe"):
    """Two equal models, of which the first is ours."""
    original = tiny.build(family)
    original.set_experts_implementation("eager")
    model = copy.deepcopy(original)
    model.set_experts_implementation("moe_runtime")
    return model, original


@pytest.mark.parametrize("family", ["qwen2_moe", "nemotron_h", "gpt_oss", "deepseek_v4", "gemma4"])
def test_a_family_gives_transformers_logits(family, packings):
    model, original = pair(family)
    assert_close(logits(model), logits(original))
    assert packings == ["cpu", "cpu"]


def add_through_data(model):
    experts(model).down_proj.data += 0.1


def load_in_inference_mode(model):
    with torch.inference_mode():
        model.load_state_dict({k: -v if "down_proj" in k else v for k, v in model.state_dict().items()})


def merge_adapter(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=[], target_parameters=["experts.down_proj"])
    peft.get_peft_model(model, config).merge_and_unload()


def take_a_step(model):
    weight = experts(model).down_proj
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.1, fused=True).step()


EDITS = {
    "in place": lambda m: experts(m).gate_up_proj.neg_(),
    "data": add_through_data,
    "new data": lambda m: setattr(experts(m).down_proj, "data", experts(m).down_proj.flip(0)),
    "columns": lambda m: experts(m).down_proj.data.copy_(experts(m).down_proj.roll(8, 2)),
    "signs": lambda m: experts(m).down_proj.data[..., 1::2].neg_(),
    "parameter": lambda m: setattr(experts(m), "down_proj", nn.Parameter(-experts(m).down_proj)),
    "inference mode": load_in_inference_mode,
    "numpy": lambda m: experts(m).down_proj.detach().numpy().fill(0.1),
    "storage": lambda m: experts(m).down_proj.untyped_storage().fill_(0),
    "optimizer": take_a_step,
    "merge_and_unload": merge_adapter,
    "activation": lambda m: setattr(experts(m), "act_fn", nn.GELU()),
    "forward": lambda m: setattr(experts(m).act_fn, "forward", nn.functional.gelu),
    "top_k": lambda m: setattr(m.model.layers[1].mlp.gate, "top_k", 3),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect(edit, packings):
    model, original = pair()
    before = logits(model)
    EDITS[edit](model), EDITS[edit](original)
    assert (logits(original) - before).norm() > 0.01 * before.norm()
    assert_close(logits(model), logits(original))
    assert len(packings) > 2


def test_weights_made_in_inference_mode_are_followed():
    with torch.inference_mode():
        model, original = pair()
        logits(model)
        load_in_inference_mode(model), load_in_inference_mode(original)
        assert experts(model).down_proj.is_inference()
        assert_close(logits(model), logits(original))


@pytest.mark.parametrize("alias", [torch.Tensor.detach, torch.Tensor.numpy, np.from_dlpack])
def test_a_write_through_an_earlier_alias_takes_effect(alias):
    model, original = pair()
    views = [alias(experts(x).down_proj.detach()) for x in (model, original)]
    for _ in range(2):
        assert_close(logits(model), logits(original))
        for view in views:
            view *= -2
    del views, view
    assert_close(logits(model), logits(original))


def test_tied_weights_are_followed_by_both_modules():
    model, original = pair()
    for x in model, original:
        x.model.layers[0].mlp.experts.down_proj = experts(x).down_proj
        logits(x)
        add_through_data(x)
    assert_close(logits(model), logits(original))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_unchanged_weights_are_neither_packed_nor_read_again(family, packings, tmp_path):
    """Granite's stacks are left in their mapped file by transformers."""
    model = tiny.theirs(tiny.save(family, tmp_path))
    model.set_experts_implementation("moe_runtime")
    expected = logits(model)
    model.save_pretrained(tmp_path / "copy")
    logits(model)
    with torch.profiler.profile() as profile:
        again = logits(model)
    assert torch.equal(again, expected)
    assert len(packings) == 2 and "aten::equal" not in {event.name for event in profile.events()}
    add_through_data(model)
    changed = logits(model)
    model.set_experts_implementation("eager")
    assert_close(changed, logits(model))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_decode_step_takes_no_checksum(qwen, mode, monkeypatch):
    """Each takes a copy of an expert in int64."""
    taken, checksum = [], _watch._checksum
    monkeypatch.setattr(_watch, "_checksum", lambda matrix: taken.append(matrix.shape) or checksum(matrix))
    model = tiny.theirs(qwen, dtype=torch.bfloat16)
    model.set_experts_implementation("moe_runtime")
    with mode():
        model(TOKENS)
        assert taken
        taken.clear()
        model.generate(TOKENS, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    assert not taken


def test_an_adapter_on_the_experts_applies_and_can_be_turned_off():
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear")
    results = []
    for model in pair():
        logits(model)
        torch.manual_seed(1)
        adapted = peft.get_peft_model(model, copy.deepcopy(config))
        assert any("experts" in name and "lora" in name for name in adapted.state_dict())
        with adapted.disable_adapter():
            without = logits(adapted)
        results.append(torch.stack([without, logits(adapted), logits(adapted)]))
    assert_close(*results)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights_and_a_cast_is_followed(duplicate):
    model, original = pair()
    before = logits(model)
    twin = duplicate(model)
    add_through_data(twin), add_through_data(original)
    assert_close(logits(twin), logits(original))
    assert torch.equal(logits(model), before)
    assert_close(logits(twin.half().float()), logits(original.half().float()))


def test_a_compiled_model_follows_its_weights():
    model, original = pair()
    logits(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_close(logits(compiled), logits(original))
        add_through_data(model), add_through_data(original)


def test_weights_in_a_captured_graph_cannot_be_changed(monkeypatch):
    model, original = pair()
    logits(model)
    with monkeypatch.context() as patch:
        patch.setattr("moe_runtime.transformers._interface._is_capturing", lambda _: True)
        logits(model)
    with pytest.raises(moe.UnsupportedError, match="which a CUDA graph uses"):
        add_through_data(model)
    assert_close(logits(model), logits(original))


def test_a_gradient_for_the_experts_alone_is_refused():
    model, _ = pair()
    model.requires_grad_(False)
    experts(model).requires_grad_(True)
    with torch.enable_grad(), pytest.raises(moe.UnsupportedError, match="no backward pass"):
        model(TOKENS, labels=TOKENS).loss.backward()


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_the_activation_is_refused(register):
    model, original = pair()
    logits(model)
    with getattr(experts(model).act_fn, register)(lambda *_: None), pytest.raises(moe.UnsupportedError, match="hook"):
        logits(model)
    assert_close(logits(model), logits(original))


def test_an_unknown_activation_is_refused():
    model = tiny.build("mixtral", hidden_act="tanh")
    model.set_experts_implementation("moe_runtime")
    with pytest.raises(moe.UnsupportedError, match="MixtralExperts has an activation of its own"):
        logits(model)
