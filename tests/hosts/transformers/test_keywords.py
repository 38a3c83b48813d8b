"""Each keyword of from_pretrained means what it does to transformers, or is refused."""

# mypy: allow-untyped-defs

import inspect
import re
import shutil

import moe_runtime as moe
import pytest
import tiny
import torch
import transformers
from moe_runtime.transformers import from_pretrained
from support import assert_close
from tiny import TOKENS, backends, logits, theirs


def differ(first, second):
    return (first - second).norm() > 0.05 * second.norm()


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
@pytest.mark.parametrize("family", ["qwen2_moe", "laguna"])
def test_a_variant_brings_its_own_experts(family, shard_size, tmp_path):
    first, second = tiny.build(family), tiny.build(family)
    second.save_pretrained(tmp_path, variant="v2", max_shard_size=shard_size)
    first.save_pretrained(tmp_path / "default")
    shutil.copy(tmp_path / "default/model.safetensors", tmp_path)
    assert_close(logits(from_pretrained(tmp_path, variant="v2")), logits(second))
    assert_close(logits(from_pretrained(tmp_path)), logits(first))
    with pytest.raises(moe.FileError, match="v3"):
        from_pretrained(tmp_path, variant="v3")


def test_a_config_may_name_the_weights(qwen, tmp_path):
    other = tiny.build("qwen2_moe")
    other.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    shutil.copy(qwen / "model.safetensors", tmp_path)
    assert_close(logits(from_pretrained(tiny.edit(tmp_path, transformers_weights="other.safetensors"))), logits(other))


@pytest.mark.parametrize(
    "fields", [{"num_experts_per_tok": 3}, {"norm_topk_prob": True}, {"hidden_act": "relu2"}, {"num_hidden_layers": 1}]
)
def test_the_callers_config_is_the_blocks_too(qwen, tmp_path, fields):
    fields = fields | ({"layer_types": ["full_attention"]} if "num_hidden_layers" in fields else {})
    expected = logits(theirs(qwen, **fields))
    assert differ(logits(theirs(qwen)), expected)
    config = transformers.AutoConfig.from_pretrained(qwen, **fields)
    config.save_pretrained(tmp_path)
    before = config.to_dict()
    plain = transformers.AutoConfig.from_pretrained(qwen)
    for keywords in fields, {"config": config}, {"config": tmp_path}, {"config": plain} | fields:
        model = from_pretrained(qwen, **keywords)
        assert hasattr(model.model.layers[0].mlp, "layer")
        assert_close(logits(model), expected)
    assert config.to_dict() == before


def test_other_keywords_reach_the_config_and_the_loader(qwen):
    settings = transformers.GenerationConfig(max_new_tokens=3)
    model = from_pretrained(qwen, use_cache=False, attn_implementation="eager", generation_config=settings)
    assert not model.config.use_cache and model.config._attn_implementation == "eager"
    assert model(TOKENS).past_key_values is None and model.generation_config.max_new_tokens == 3
    for keywords in {"dtype": "float16"}, {"torch_dtype": torch.float16}:
        assert from_pretrained(qwen, **keywords).model.layers[0].mlp.layer.dtype == "f16"
    model = from_pretrained(qwen.parent, subfolder=qwen.name, low_cpu_mem_usage=True, trust_remote_code=True)
    assert_close(logits(model), logits(theirs(qwen)))
    with pytest.raises(TypeError, match="use_cash"):
        from_pretrained(qwen, use_cash=False)


def test_a_keyword_reaches_the_text_model_of_a_wrapper(tmp_path):
    original = theirs(tiny.save("qwen3_vl_moe", tmp_path), text_config={"num_experts_per_tok": 3})
    assert differ(logits(theirs(tmp_path)), logits(original))
    for keywords in {"num_experts_per_tok": 3}, {"text_config": {"num_experts_per_tok": 3}}:
        assert_close(logits(from_pretrained(tmp_path, **keywords)), logits(original))


def test_key_mapping_applies_to_the_experts(qwen):
    swap = {r"experts\.0\.": "experts.X.", r"experts\.1\.": "experts.0.", r"experts\.X\.": "experts.1."}
    moved = {r"layers\.0\.": "layers.X.", r"layers\.1\.": "layers.0.", r"layers\.X\.": "layers.1."}
    expected = logits(theirs(qwen, key_mapping=moved))
    assert differ(expected, logits(theirs(qwen)))
    assert_close(logits(from_pretrained(qwen, key_mapping=moved)), expected)
    with pytest.raises(moe.FormatError, match="in another order"):
        from_pretrained(qwen, key_mapping=swap)


def test_a_hub_name_is_found_in_the_cache_at_its_revision(qwen, tmp_path):
    entry = tmp_path / "models--someone--tiny"
    shutil.copytree(qwen, entry / "snapshots" / ("a" * 40))
    other = tiny.save("qwen2_moe", entry / "snapshots" / ("b" * 40))
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text("a" * 40)
    (entry / "refs/next").write_text("b" * 40)
    model = from_pretrained("someone/tiny", revision="next", cache_dir=tmp_path, local_files_only=True)
    assert model.name_or_path == "someone/tiny" and hasattr(model.model.layers[0].mlp, "layer")
    assert_close(logits(model), logits(theirs(other)))


def test_router_logits_and_their_loss_are_transformers(qwen, tmp_path):
    expected = theirs(qwen)(TOKENS, labels=TOKENS, output_router_logits=True)
    stored = tiny.edit(shutil.copytree(qwen, tmp_path / "copy"), output_router_logits=True)
    model = from_pretrained(qwen)
    for actual in (
        model(TOKENS, labels=TOKENS, output_router_logits=True),
        from_pretrained(stored)(TOKENS, labels=TOKENS),
        from_pretrained(qwen, output_router_logits=True)(TOKENS, labels=TOKENS),
    ):
        assert_close(torch.stack(actual.router_logits), torch.stack(expected.router_logits))
        assert_close(torch.stack([actual.aux_loss, actual.loss]), torch.stack([expected.aux_loss, expected.loss]))
    with torch.profiler.profile() as profile:
        model(TOKENS)
    assert "aten::topk" not in {event.name for event in profile.events()}, "transformers' router still runs"


def whole_map(**places):
    parts = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")
    names = ["lm_head", *(f"model.{name}" for name in ("embed_tokens", "norm", "rotary_emb", "layers.0"))]
    return dict.fromkeys(names, "cpu") | {f"model.layers.1.{part}": places.get(part, "cpu") for part in parts}


@pytest.mark.parametrize(
    ("place", "error", "words"),
    [("disk", moe.UnsupportedError, "disk"), ("meta", moe.UnsupportedError, "meta"), (99, moe.DeviceError, "cuda:99")],
)
def test_a_device_map_entry_for_the_block_is_heeded(qwen, tmp_path, place, error, words):
    with pytest.raises(error, match=rf"layers\.1\.mlp .*{words}"):
        from_pretrained(qwen, device_map=whole_map(mlp=place), offload_folder=tmp_path)


def test_the_rest_of_a_layer_may_be_offloaded(qwen, tmp_path):
    model = from_pretrained(qwen, device_map=whole_map(self_attn="disk"), offload_folder=tmp_path)
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta and backends(model) == ["cpu", "cpu"]
    assert_close(logits(model), logits(theirs(qwen)))


def test_a_device_map_may_split_a_block(qwen, tmp_path):
    places = whole_map() | {"model.layers.1.mlp.shared_expert": "disk"}
    places |= {f"model.layers.1.mlp.{part}": "cpu" for part in ("gate", "experts", "shared_expert_gate")}
    del places["model.layers.1.mlp"]
    model = from_pretrained(qwen, device_map=places, offload_folder=tmp_path)
    assert model.model.layers[1].mlp.shared_expert.up_proj.weight.is_meta and backends(model) == ["cpu", "cpu"]
    assert_close(logits(model), logits(theirs(qwen)))


REFUSED = {
    "quantization_config": transformers.FineGrainedFP8Config(),
    "state_dict": {},
    "gguf_file": "model.gguf",
    "tp_plan": "auto",
    "tp_size": 2,
    "device_mesh": object(),
    "distributed_config": object(),
    "use_safetensors": False,
    "experts_implementation": "eager",
    "mutable": True,
}


@pytest.mark.parametrize("key", REFUSED)
def test_a_keyword_that_cannot_be_honoured_is_refused(qwen, key):
    with pytest.raises(moe.Error, match=key):
        from_pretrained(qwen, **{key: REFUSED[key]})


def test_other_things_that_cannot_be_honoured_are_refused(qwen, tmp_path):
    with pytest.raises(moe.UnsupportedError, match="float64"):
        from_pretrained(qwen, dtype=torch.float64)
    with pytest.raises(moe.Error, match=r"shape|holds"):
        from_pretrained(qwen, moe_intermediate_size=64, ignore_mismatched_sizes=True)
    with pytest.raises(moe.FileError, match=r"config.json"):
        from_pretrained(tmp_path)
    copy = tiny.edit(shutil.copytree(qwen, tmp_path / "copy"), auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(moe.UnsupportedError, match="trust_remote_code"):
        from_pretrained(copy, trust_remote_code=True)
    with pytest.raises(moe.UnsupportedError, match="model_type is 'unheard_of'"):
        from_pretrained(tiny.edit(copy, model_type="unheard_of"))


def test_every_keyword_of_transformers_has_been_decided():
    """A new one needs a place in one of the lists, since it might bear on the experts."""
    from moe_runtime.transformers import _load

    method = transformers.PreTrainedModel.from_pretrained
    found = {
        *inspect.signature(method).parameters,
        *re.findall(r'kwargs\.pop\("([a-z]\w+)"', inspect.getsource(method)),
    }
    found -= {"pretrained_model_name_or_path", "model_args", "kwargs"}
    by_hand = {"config", "trust_remote_code", "experts_implementation", "attn_implementation"}
    found.add("kernels_mode")  # of later releases
    assert found == {*_load._HUB_KEYWORDS, *_load._LOADING_KEYWORDS, *_load._REFUSED, *by_hand}
