"""The fixtures of families that transformers lacks, held to vLLM's own code for each family. The plugin takes no part.

vLLM reads the config, builds the text model, loads the tensors by their names and runs the block in f32. Attention and
the vision towers are left out. Two of its native kernels have no form in PyTorch, so stand-ins are here: the experts'
products, and sqrt-softplus scores.
"""

# mypy: allow-untyped-defs

import contextlib
import functools
import importlib
import json
import os
from types import SimpleNamespace
from unittest import mock

import moe_runtime
import pytest
import torch
import transformers
import vllm
from blocks import FIXTURES, MANIFEST, error
from engine_environment import ON_GPU
from safetensors.torch import load_file, save_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation, linear
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router, router_factory
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.utils import default_unquantized_gemm
from vllm.model_executor.model_loader.utils import get_model_cls

if ON_GPU or vllm.__version__.startswith("0.26"):
    pytest.skip("it needs vLLM 0.36 on a CPU, where a block runs in f32", allow_module_level=True)

# Both sides compute in f32, in different orders.
TOLERANCE = 1e-5

# Fields that published configs have and the fixtures lack. The library assumes the few that bear on a block.
V3_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
HEADS: dict[str, object] = {"vocab_size": 64, "hidden_act": "silu", "rms_norm_eps": 1e-6}
HEADS |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
LING = HEADS | {"use_bias": False, "embedding_dropout": 0.0}
MIMO = HEADS | {"hybrid_layer_pattern": [0] * 3, "head_dim": 8, "attention_bias": False, "layernorm_epsilon": 1e-6}
LATENT_ATTENTION = dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), 8)
LATENT_ATTENTION |= {"mla_use_nope": True, "vocab_size": 64}
V41 = HEADS | {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "index_topk": 4, "kv_source_layer_ids": [0]}

# A text model's module and class, and the class of its attention.
DEEPSEEK = ("model_executor.models.deepseek_v2", "DeepseekV2ForCausalLM", "DeepseekV2Attention")
BAILING = ("model_executor.models.bailing_moe", "BailingMoeV2ForCausalLM", "BailingAttention")
XIAOMI = ("model_executor.models.mimo_v2", "MiMoV2ForCausalLM", "MiMoV2Attention")
DEEPSEEK_V4 = ("models.deepseek_v4.nvidia.model", "DeepseekV4ForCausalLM", "_select_dsv4_attn_cls")
DEEPSEEK_V41 = ("models.deepseek_v41.nvidia.model", "DeepseekV41LLMForCausalLM", "_select_dsv4_attn_cls")
KIMI = ("models.kimi_k3.xpu.linear", "KimiLinearForCausalLM", "KimiMLAAttention")

# The published architecture, its text model, and those fields.
FAMILIES = {
    "kimi-k2": ("DeepseekV3ForCausalLM", DEEPSEEK, V3_ROUTER),
    "kimi-k3": ("KimiK3ForConditionalGeneration", KIMI, LATENT_ATTENTION),
    "ling": ("BailingMoeV2ForCausalLM", BAILING, LING),
    "mimo-v2": ("MiMoV2ForCausalLM", XIAOMI, MIMO),
    "deepseek-vl2": ("DeepseekVLV2ForCausalLM", DEEPSEEK, {}),
    "unlimited-ocr": ("UnlimitedOCRForCausalLM", DEEPSEEK, {}),
    "deepseek-v4-vision": ("DeepseekV4ForCausalLM", DEEPSEEK_V4, {}),
    "deepseek-v4.1": ("DeepseekV41ForCausalLM", DEEPSEEK_V41, V41),
}


def experts(method, layer, x, topk_weights, topk_ids, **_):
    config = method.moe
    if config.activation.value == "situ":
        function = activation.SituAndMul(config.activation_situ_beta, config.activation_situ_linear_beta)
    elif config.swiglu_limit is not None:
        function = activation.SiluAndMulWithClamp(config.swiglu_limit)
    else:
        function = activation.get_act_and_mul_fn(config.activation.value)
    inner = function.forward_native(torch.einsum("th,tkih->tki", x, layer.w13_weight[topk_ids]))
    return torch.einsum("tk,tki,tkhi->th", topk_weights, inner, layer.w2_weight[topk_ids])


def choose_in_pytorch(stock, gating_output, scoring_func, **others):
    """vLLM has the token table and the image tokens in PyTorch only for softmax scores, and only on ROCm."""
    assert scoring_func == "sqrtsoftplus"
    scores = torch.nn.functional.softplus(gating_output).sqrt()
    logits = SimpleNamespace(shape=scores.shape, softmax=lambda dim: scores)
    with mock.patch.object(fused_topk_bias_router.rocm_aiter_ops, "is_fused_moe_enabled", lambda: True):
        return stock(gating_output=logits, scoring_func="softmax", **others)


@contextlib.contextmanager
def without_kernels(module, attention):
    choose = functools.partial(choose_in_pytorch, fused_topk_bias_router.fused_topk_bias)
    with (
        mock.patch.object(module, attention),
        mock.patch.object(linear, "dispatch_unquantized_gemm", lambda *_, **__: default_unquantized_gemm),
        mock.patch.object(torch.cuda, "Stream"),
        mock.patch.object(unquantized, "select_unquantized_moe_backend", lambda **_: (None, None)),
        mock.patch.multiple(unquantized.UnquantizedFusedMoEMethod, apply=experts, is_monolithic=False),
        mock.patch.object(fused_topk_bias_router, "fused_topk_bias", choose),
        # V4 takes the router that a GPU gets, since that of a CPU has no image tokens.
        mock.patch.object(
            router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: "v4" not in module.__name__)
        ),
    ):
        yield


def read_config(stored, architecture, fields, folder):
    text_part(stored).update(fields | text_part(stored))
    # vLLM refuses V4 with a tower on a CPU, so it learns of the tower once it has accepted the model.
    later = {key: stored.pop(key) for key in ["vision_n_layers"] if key in stored}
    (folder / "config.json").write_text(json.dumps(stored | {"architectures": [architecture]}))
    # These config classes come with the weights, so one without any defaults stands in.
    if stored["model_type"] in ("bailing_moe", "mimo_v2"):
        plain = type("Config", (transformers.PreTrainedConfig,), {"model_type": stored["model_type"]})
        transformers.AutoConfig.register(plain.model_type, plain, exist_ok=True)
    arguments = {"enforce_eager": True, "max_model_len": 64, "skip_tokenizer_init": True, "dtype": "float32"}
    arguments["compilation_config"] = {"custom_ops": ["none"]}
    with mock.patch.dict(os.environ):  # it sets variables for some families
        config = EngineArgs(model=str(folder), **arguments).create_engine_config()
    config.model_config.hf_config.update(later)
    return config


def build(text_class, config):
    text = getattr(config.model_config.hf_config, "text_config", None)
    if text is None:
        return text_class(vllm_config=config)
    # A wrapper maps the tensors' names. Its own constructor would need a tokenizer, and the libraries of its towers.
    model = object.__new__(get_model_cls(config.model_config))
    torch.nn.Module.__init__(model)
    model.text_config = text
    model.language_model = text_class(vllm_config=config.with_hf_config(text), prefix="language_model")
    return model


def compute(name, folder, stored, tensors, hidden_states, token_ids):
    architecture, (module, text_class, attention), fields = FAMILIES[name]
    module = importlib.import_module(f"vllm.{module}")
    config = read_config(stored, architecture, fields, folder)
    if "image_token_id" in stored:  # vLLM assumes the published one
        token_ids = token_ids + module.IMAGE_SENTINEL_BASE_ID - stored["image_token_id"]
    with set_current_vllm_config(config), without_kernels(module, attention), torch.no_grad():
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1, 1)
        model = build(getattr(module, text_class), config)
        modules = dict(model.named_modules())
        (path,) = (path for path, part in modules.items() if isinstance(part, MoERunner))
        assert f"layers.{MANIFEST[name]['layer']}." in path
        assert type(modules[path].routed_experts.quant_method) is unquantized.UnquantizedFusedMoEMethod
        block = modules[path.rpartition(".")[0]]
        for parameter in filter(torch.is_floating_point, block.parameters()):
            parameter.fill_(torch.nan)  # so that one which no tensor reaches spoils the result
        model.load_weights(tensors.items())
        with set_forward_context(None, config, num_tokens=len(hidden_states)):
            return block(hidden_states.clone(), *([] if token_ids is None else [token_ids]))


def text_part(stored):
    return stored.get("text_config", stored.get("language_config", stored))


def read_fixture(name):
    folder = FIXTURES / name
    example = load_file(folder / "io.safetensors")
    inputs = example["hidden_states"].clone(), example["token_ids"].flatten().long() if "token_ids" in example else None
    stored = json.loads((folder / "config.json").read_text())
    return stored, load_file(folder / "model.safetensors"), inputs, example["expected"]


@pytest.mark.parametrize("name", FAMILIES)
def test_vllm_computes_what_the_fixture_expects(name, tmp_path):
    stored, tensors, inputs, expected = read_fixture(name)
    assert error(compute(name, tmp_path, stored, tensors, *inputs), expected) <= TOLERANCE


def with_v3_router(text, tensors):
    """The full-size DeepSeek-VL2. Ling's fixture has such a block, with groups."""
    ling, theirs, _, _ = read_fixture("ling")
    text |= {key: ling[key] for key in ("n_group", "topk_group", "num_experts_per_tok", "routed_scaling_factor")}
    text |= V3_ROUTER | {"model_type": "deepseek_v2", "norm_topk_prob": True}
    text |= {"n_routed_experts": ling["num_experts"], "n_shared_experts": ling["num_shared_experts"]}
    tensors |= {f"language.{n}".replace("expert_bias", "e_score_correction_bias"): t for n, t in theirs.items()}


def with_softmax_router(text, tensors):
    """The first Ling."""
    for key in ("score_function", "moe_router_enable_expert_bias", "n_group", "topk_group", "routed_scaling_factor"):
        del text[key]
    del tensors["model.layers.1.mlp.gate.expert_bias"]


def with_text_bias(text, tensors):
    """V4 with a tower has this bias in every layer, and those with a token table do not use it."""
    text["topk_method"] = "noaux_tc"
    tensors["model.layers.0.ffn.gate.bias"] = tensors["model.layers.0.ffn.gate.bias_vl"].roll(1)


def without_token_table(text, tensors):
    with_text_bias(text, tensors)
    text["mlp_layer_types"] = ["moe"]
    del tensors["model.layers.0.ffn.gate.tid2eid"]


def with_tight_clamp(text, _):
    text["swiglu_limit"] = 0.5


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek-vl2", with_v3_router),
        ("ling", with_softmax_router),
        ("deepseek-v4-vision", with_text_bias),
        ("deepseek-v4-vision", without_token_table),
        ("deepseek-v4.1", with_tight_clamp),
    ],
)
def test_the_library_computes_what_vllm_does_in_other_settings(name, change, tmp_path):
    stored, tensors, (hidden_states, token_ids), before = read_fixture(name)
    change(text_part(stored), tensors)
    (tmp_path / "config.json").write_text(json.dumps(stored))
    save_file(tensors, tmp_path / "model.safetensors")
    layer = moe_runtime.Checkpoint(tmp_path).load(MANIFEST[name]["layer"], dtype="f32", backend="cpu")
    ids = None if token_ids is None else token_ids.int()
    actual = layer.run(hidden_states, torch.empty_like(hidden_states), token_ids=ids)
    assert error(actual, compute(name, tmp_path, stored, tensors, hidden_states, token_ids)) <= TOLERANCE
    assert (error(actual, before) > 0.1) == (change is not with_text_bias)
