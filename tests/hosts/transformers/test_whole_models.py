"""Tiny whole models give transformers' logits: by family, by format, and where the library knows neither."""

# mypy: allow-untyped-defs

import copy
import json
import re
import shutil
from unittest import mock

import moe_runtime as moe
import pytest
import tiny
import torch
import transformers
from moe_runtime.torch import MoE
from moe_runtime.transformers import from_pretrained
from safetensors.torch import save_file
from support import MANIFEST, assert_close, example, folder, token_ids
from tiny import QUANTIZED, QUANTIZED_TOLERANCE, backends, logits, packed_linears, theirs

WHOLE_BLOCKS = ["deepseek_v2", "ernie4_5_moe", "glm4_moe", "glm4_moe_lite", "granitemoe", "granitemoehybrid"]
WHOLE_BLOCKS += ["granitemoeshared", "hunyuan_v1_moe", "llama4_text", "minimax_m2", "mixtral", "olmoe", "phimoe"]
WHOLE_BLOCKS += ["qwen2_moe", "qwen3_vl_moe", "qwen3_5_moe", "gpt_oss", "qwen3_moe", "nemotron_h", "deepseek_v3"]
WHOLE_BLOCKS += ["glm_moe_dsa", "deepseek_v32", "qwen3_next"]
WHOLE_BLOCKS += ["glm5_next", "qwen4_exp", "lfm2_moe", "hy_v3", "minimax_m3_vl_text", "deepseek_v4"]
WHOLE_BLOCKS += ["gemma4", "inkling_text", "longcat_flash", "axk1", "jamba", "jetmoe", "aria_text", "step3p7"]
OTHERS = ["zaya", "ernie4_5_vl_moe"]


def has_routers(model):
    """Whether the packed layers do their own routing."""
    layers = [module.layer for module in model.modules() if isinstance(module, MoE)]
    (answer,) = {any(part.kind == "router" for part in layer.plan.parts) for layer in layers}
    return answer


@pytest.mark.parametrize("family", dict.fromkeys([*QUANTIZED, *WHOLE_BLOCKS, *OTHERS]))
def test_a_family_gives_transformers_logits_and_router_logits(family, tmp_path):
    original = theirs(tiny.save(family, tmp_path))
    model, report = from_pretrained(tmp_path, output_loading_info=True)
    assert type(model) is type(original) and set(backends(model)) == {"cpu"} and not any(report.values())
    assert has_routers(model) == (family in WHOLE_BLOCKS)
    assert model.state_dict().keys() == original.state_dict().keys()
    assert_close(logits(model), logits(original))
    actual, expected = (x.model(tiny.TOKENS, use_cache=False, output_router_logits=True) for x in (model, original))
    assert actual.keys() == expected.keys()
    for ours, wanted in zip(actual.get("router_logits", ()), expected.get("router_logits", ()), strict=True):
        assert_close(ours, wanted)
    assert_close(actual.last_hidden_state, expected.last_hidden_state)


@pytest.mark.parametrize("family", QUANTIZED)
def test_quantized_attention_runs_on_the_linear_op(family, tmp_path):
    plain = tiny.save(family, tmp_path / "plain")
    model, report = from_pretrained(tiny.quantize(plain, tmp_path / "q", QUANTIZED[family]), output_loading_info=True)
    linears = packed_linears(model)
    assert any(name.endswith(("o_proj", "o_b_proj", "out_proj")) for name in linears) and not any(report.values())
    assert {linear.backend for linear in linears.values()} == {"cpu"}
    assert_close(logits(model), logits(theirs(plain)), QUANTIZED_TOLERANCE)


QUANTIZED_FIXTURES = [name for name, entry in MANIFEST.items() if entry["weight_type"] not in ("bf16", "f16", "f32")]


@pytest.mark.parametrize(("name", "whole"), [*((x, True) for x in MANIFEST), *((x, False) for x in QUANTIZED_FIXTURES)])
def test_every_fixture_becomes_a_block_of_its_model(name, whole):
    """The producers' own files, read by the library and by the host. transformers fills the rest at random."""
    entry = MANIFEST[name]
    keywords = {"dtype": torch.float32, "disable_mmap": not whole}
    if entry["model_type"] not in transformers.CONFIG_MAPPING:
        with pytest.raises(moe.UnsupportedError, match="does not have"):
            from_pretrained(folder(name), **keywords)
        return
    if not whole and ("llama4" in entry["model_type"] or name.startswith(("quark-int4", "quark-uint4"))):
        with pytest.raises(moe.UnsupportedError, match=r"moe-runtime does not know|packed integers of quark"):
            from_pretrained(folder(name), **keywords)
        return
    model = from_pretrained(folder(name), **keywords)
    assert backends(model) == ["cpu"] and has_routers(model) == whole
    if "gemma" in entry["model_type"]:  # its block is no module
        input, expected = example(name)
        assert_close(next(module for module in model.modules() if isinstance(module, MoE))(input), expected)
        return
    path = next(path for path, module in model.named_modules() if isinstance(module, MoE))
    path = path.removesuffix(".packed").removesuffix(".experts")
    input, expected = example(name)
    block, routed = model.get_submodule(path), []
    ids = token_ids(name)
    if name == "deepseek-v4-vision":  # transformers' router knows no image tokens
        is_text = ids < model.config.vocab_size
        input, expected, ids = input[is_text], expected[is_text], ids[is_text]
    if beside := getattr(model.get_submodule(path.rpartition(".")[0]), "shared_mlp", None):
        expected = expected - beside(input)
    for _ in "by our router", "by transformers' router":
        output = block(input[None], *([] if ids is None else [ids[None]]))
        assert_close((output[0] if isinstance(output, tuple) else output).view(expected.shape), expected)
        (block.gate if hasattr(block, "gate") else block.router).register_forward_hook(lambda *_: routed.append(True))
    assert routed


@pytest.mark.parametrize("is_whole", [True, False])
def test_diffusion_gemma_packs_the_experts_that_its_halves_share_once(is_whole, tmp_path):
    original = theirs(tiny.save("diffusion_gemma", tmp_path))
    model, report = from_pretrained(tmp_path, output_loading_info=True, disable_mmap=not is_whole)
    assert backends(model) == ["cpu", "cpu"] and has_routers(model) == is_whole and not any(report.values())
    assert model.num_parameters() == original.num_parameters()
    actual, expected = (x(tiny.TOKENS, decoder_input_ids=tiny.TOKENS + 7) for x in (model, original))
    assert_close(actual.logits, expected.logits)


def test_gemma_4_runs_its_own_router_only_if_that_is_watched(tmp_path):
    original = theirs(tiny.save("gemma4", tmp_path))
    model = from_pretrained(tmp_path)
    layer, their_layer = (x.model.language_model.layers[0] for x in (model, original))
    with mock.patch.object(type(their_layer.router), "forward", side_effect=AssertionError):
        actual = logits(model)
    assert_close(actual, logits(original))
    assert_close(logits(torch.compile(model, backend="eager", fullgraph=True)), actual)
    for x in layer, their_layer:
        x.router.register_forward_hook(lambda _, __, output: (output[0], -output[1], output[2]))
    assert not torch.allclose(logits(model), actual, atol=0.01)
    assert_close(logits(copy.deepcopy(model)), logits(original))

    norm = layer.pre_feedforward_layernorm_2
    changes = (
        lambda: norm.weight.mul_(2),
        lambda: layer.router.per_expert_scale.zero_(),
        lambda: setattr(layer, "router", their_layer.router),
        lambda: norm.register_forward_hook(print),
        lambda: norm.half(),
        lambda: layer.experts(torch.ones(1, 64), torch.ones(1, 2, dtype=torch.long), torch.ones(1, 2)),
    )
    for change in changes:
        with pytest.raises(moe.UnsupportedError, match="is packed by moe-runtime"):
            change()
    assert model.half().dtype == norm.weight.dtype == torch.float16 and layer.experts.layer.dtype == "f16"


def test_ernie_vl_has_experts_of_its_own_for_images(tmp_path):
    models = from_pretrained(tiny.save("ernie4_5_vl_moe", tmp_path)), theirs(tmp_path)
    input, is_image = torch.randn(1, 8, 256), torch.arange(8)[None] % 2
    assert len(backends(models[0])) == 4
    assert_close(*(model.model.language_model.layers[0].mlp(input, is_image)[0] for model in models))


def test_a_block_that_cannot_be_packed_whole_or_in_part_is_refused(tmp_path):
    with pytest.raises(moe.UnsupportedError, match="mlp can be packed only whole"):
        from_pretrained(tiny.save("jetmoe", tmp_path), disable_mmap=True)


def test_experts_with_a_limit_after_silu_run_apart_from_their_block(tmp_path):
    model = from_pretrained(tiny.save("step3p7", tmp_path), disable_mmap=True)
    assert not has_routers(model)
    assert_close(logits(model), logits(theirs(tmp_path)))


def test_matrices_that_the_model_reads_itself_are_dequantized(tmp_path):
    plain = tiny.save("mixtral", tmp_path / "plain", num_local_experts=8)
    model = from_pretrained(tiny.quantize(plain, tmp_path / "q", "gptq", kept="^$"))
    original = theirs(plain)
    assert "lm_head" in packed_linears(model)
    for name in "model.embed_tokens.weight", "model.layers.0.mlp.gate.weight":
        assert_close(model.get_parameter(name).clone(), original.get_parameter(name))
    assert_close(logits(model), logits(original), QUANTIZED_TOLERANCE)


def test_single_quantized_experts_of_a_family_that_transformers_stacks(tmp_path):
    """As ModelOpt writes Gemma 4."""

    def unstack(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            prefix = name.removesuffix("gate_up_proj")
            stacks = *tensors.pop(name).chunk(2, 1), tensors.pop(prefix + "down_proj")
            for projection, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{prefix}{index}.{projection}_proj.weight": matrix for index, matrix in enumerate(stack)}
        return tensors

    def stack(tensors):
        for prefix in {name.split("experts.")[0] + "experts." for name in tensors if "experts." in name}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}{index}.{projection}_proj.weight") for index in range(4)])
                for projection in ("gate", "up", "down")
            )
            tensors |= {prefix + "gate_up_proj": torch.cat([gate, up], 1), prefix + "down_proj": down}
        return tensors

    plain = tiny.edit(tiny.save("gemma4", tmp_path / "plain"), unstack)
    model = from_pretrained(tiny.quantize(plain, tmp_path / "q", "modelopt"))
    assert model.model.language_model.layers[0].experts.layer.resident_bytes < 4 * 3 * 64 * 32
    assert_close(logits(model), logits(theirs(tiny.edit(plain, stack))), QUANTIZED_TOLERANCE)


def test_deepseek_v4_as_published_has_fp4_experts_under_fp8(tmp_path):
    magnitudes, stored = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}

    def randomize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            rows, cols = tensors[name].shape
            codes, exponents = torch.randint(16, (rows, cols)), torch.randint(-5, -3, (rows, cols // 32))
            values = magnitudes[codes % 8] * (1 - 2 * (codes // 8))
            tensors[name] = values * 2.0 ** exponents.repeat_interleave(32, 1)
            stored[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
            stored[name.replace(".weight", ".scale")] = (2.0**exponents).to(torch.float8_e8m0fnu)
        return tensors

    plain = tiny.edit(tiny.save("deepseek_v4", tmp_path / "plain"), randomize)
    quantized = tiny.quantize(plain, tmp_path / "q", "fp8", kept=r"embed|head|gate\.|\.experts\.")
    tiny.edit(quantized, lambda old: {x.replace("weight_scale_inv", "scale"): t for x, t in old.items()} | stored)
    model = from_pretrained(quantized)
    assert stored and packed_linears(model)
    assert_close(logits(model), logits(theirs(plain)), QUANTIZED_TOLERANCE)


def test_inkling_as_published_in_nvfp4(tmp_path):
    """Its gate and up rows are interleaved, its scales have names of their own, and its shared experts stay plain."""
    one_layer = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}
    block, prefix = tiny.build("inkling_text", **one_layer).model.layers[0].mlp, "model.llm.layers.0.mlp."
    gate, routed, shared = block.gate, block.experts, block.shared_experts
    stored = {
        "gate.weight": gate.weight,
        "gate.bias": gate.e_score_correction_bias,
        "gate.global_scale": gate.global_scale,
    }
    stored["shared_experts.shared_w13_weight"] = torch.stack([shared.gate_proj, shared.up_proj], 2).flatten(1, 2)
    stored["shared_experts.shared_w2_weight"] = shared.down_proj
    interleaved = torch.arange(64).view(2, 32).T.flatten()
    for name, stack, rows in ("w13", routed.gate_up_proj, interleaved), ("w2", routed.down_proj, slice(None)):
        parts, values = zip(*(tiny.METHODS["modelopt"][0](matrix[rows]) for matrix in stack), strict=True)
        stack[:, rows] = torch.stack(values)
        for ending, part in ("", "weight"), (".scale", "weight_scale"), (".scale2", "weight_scale_2"):
            stored[f"experts.{name}_weight{ending}"] = torch.stack([each[part] for each in parts])
        stored[f"experts.{name}_weight.input_amax"] = torch.tensor([6.0])
    save_file({prefix + name: tensor.contiguous() for name, tensor in stored.items()}, tmp_path / "model.safetensors")
    quantization = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    config = {
        "model_type": "inkling_mm_model",
        "text_config": block.config.to_dict(),
        "quantization_config": quantization,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

    input = torch.randn(8, 64)
    exact, rounded = (
        moe.Checkpoint(tmp_path).load(0, dtype="f32", backend="reference", quantize_inputs=x) for x in (False, True)
    )
    assert [(part.num_experts, part.quantizes_inputs) for part in rounded.plan.parts[:2]] == [(4, True), (2, False)]
    assert_close(MoE(exact)(input), block(input))
    assert_close(MoE(rounded)(input), block(input), 0.35)  # what FP4 inputs cost, if their scale is right
    tiny.edit(tmp_path, vision_config={"patch_size": 4, "n_layers": 6, "num_attention_heads": 1})
    model = from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(model.model.language_model.layers[0].mlp(input), block(input), QUANTIZED_TOLERANCE)


def test_a_setting_that_the_library_refuses_is_left_to_transformers_router(tmp_path):
    tiny.save("deepseek_v2", tmp_path, norm_topk_prob=True)
    assert_close(logits(from_pretrained(tmp_path)), logits(theirs(tmp_path)))


def test_experts_may_be_named_by_projection_first(laguna, tmp_path):
    def rename(tensors):
        return {re.sub(r"experts\.(\d+)\.(\w+)", r"experts.\2.\1", name): tensor for name, tensor in tensors.items()}

    model = from_pretrained(tiny.edit(shutil.copytree(laguna, tmp_path / "copy"), rename))
    assert_close(logits(model), logits(theirs(laguna)))


def test_interleaved_experts_that_were_stored_apart_are_refused(tmp_path):
    def split(tensors):
        names = [f"model.layers.0.mlp.experts.{i}.{x}_proj.weight" for i in range(4) for x in ("gate", "up", "down")]
        return {k: v for k, v in tensors.items() if "experts" not in k} | dict.fromkeys(names, torch.ones(64, 64))

    with pytest.raises(moe.UnsupportedError, match="interleaves gate and up"):
        from_pretrained(tiny.edit(tiny.save("gpt_oss", tmp_path), split), disable_mmap=True)


def test_experts_that_compute_something_else_fail_the_check(laguna, monkeypatch):
    experts = transformers.models.laguna.modeling_laguna.LagunaExperts
    forward = experts.forward.__wrapped__
    monkeypatch.setattr(experts, "forward", lambda self, x, ids, weights: 1.01 * forward(self, x, ids, weights))
    with pytest.raises(moe.UnsupportedError, match=r"LagunaExperts\) computes something that moe-runtime does not"):
        from_pretrained(laguna)


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("llama", {}, "llama: LlamaForCausalLM has no experts"),
        ("laguna", {"hidden_act": "tanh"}, r"LagunaExperts\) has an activation of its own"),
    ],
)
def test_what_cannot_run_is_refused_by_name(family, fields, words, tmp_path):
    with pytest.raises(moe.UnsupportedError, match=words):
        from_pretrained(tiny.save(family, tmp_path, **fields))


ATTENTION = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("tensors", "settings", "error", "words"),
    [
        ({f"{ATTENTION}.pre_quant_scale": torch.ones(64)}, {}, moe.UnsupportedError, "pre_quant_scale', which"),
        ({f"{ATTENTION}.weight_scale": None}, {}, moe.FormatError, "q_proj.weight' is quantized, but has no scales"),
        ({f"{ATTENTION}.bias": torch.ones(64)}, {}, moe.FormatError, "is not zero, but the config gives"),
        ({"model.layers.0.self_attn.scales": torch.ones(64)}, {}, moe.UnsupportedError, "scales activations"),
        ({"model.norm.weight": torch.ones(64).to(torch.int8)}, {}, moe.UnsupportedError, "quantized to I8"),
        ({"model.layers.0.mlp.experts.4.up_proj.weight": torch.ones(32, 64)}, {}, moe.FormatError, "has 4 experts"),
        ({}, {"transform_config": {"groups": 1}}, moe.UnsupportedError, "transform_config"),
        ({}, {"quant_method": "bitsandbytes"}, moe.UnsupportedError, "quant_method is 'bitsandbytes'"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(laguna, tmp_path, tensors, settings, error, words):
    path = tiny.quantize(shutil.copytree(laguna, tmp_path / "plain"), tmp_path / "q", "modelopt")
    settings = json.loads((path / "config.json").read_text())["quantization_config"] | settings
    tiny.edit(
        path, lambda old: {k: v for k, v in (old | tensors).items() if v is not None}, quantization_config=settings
    )
    with pytest.raises(error, match=words):
        from_pretrained(path)


@pytest.mark.parametrize("saved", ["qwen", "laguna"])
def test_a_quantized_model_generates_and_compiles_whole(saved, request, tmp_path):
    plain = shutil.copytree(request.getfixturevalue(saved), tmp_path / "plain")
    model = from_pretrained(tiny.quantize(plain, tmp_path / "q", "awq"), device_map="cpu", backend="reference")
    original = theirs(plain)
    assert backends(model) == ["reference", "reference"]
    assert torch.equal(model.generate(tiny.TOKENS, max_new_tokens=8), original.generate(tiny.TOKENS, max_new_tokens=8))
    assert_close(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(original))
