"""The fixtures of tests/fixtures/checkpoints, converted by llama.cpp's converter, compute what transformers did."""

import json
import logging
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import gguf
import pytest
import torch
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[2] / "fixtures/checkpoints"
SIGMOID = {"scoring_func": "sigmoid"}
LINEAR_ATTENTION = {
    "linear_attn_config": {"full_attn_layers": [], "num_heads": 2, "short_conv_kernel_size": 4, "head_dim": 8},
    "first_k_dense_replace": 1,
}
MIMO = {
    "swa_head_dim": 192,
    "swa_num_attention_heads": 2,
    "swa_v_head_dim": 128,
    "swa_num_key_value_heads": 2,
    "hybrid_layer_pattern": [0, 1],
    "topk_method": "noaux_tc",
    "rope_parameters": {"partial_rotary_factor": 0.5},
}
STEP = {
    "num_attention_groups": 2,
    "rope_theta": [1.0] * 2,
    "sliding_window": 8,
    "moe_num_experts": 5,
    "moe_top_k": 2,
    "norm_expert_weight": True,
    "partial_rotary_factors": [0.5] * 2,
}
NORMS = {
    f"layernorm_{part}_{key}": 1.0
    for part in ("full_attention", "linear_attention", "mlp")
    for key in ("alpha", "beta")
}
INDEXER = ("indexer_budget", "indexer_compress_ratio", "indexer_head_dim", "indexer_n_heads")
SPARSE: dict[str, Any] = {
    f"sparse_{key}": 1 for key in ("num_index_heads", "index_dim", "topk_blocks", "block_size", "local_block")
}
SPARSE["sparse_attention_freq"] = [0, 0]
BAILING = {
    "architectures": ["BailingMoeV3ForCausalLM"],
    "no_kda_lora": True,
    "gated_attention_proj_granularity_type": "head_wise",
}
BAILING |= {"first_k_dense_replace": 1, "norm_topk_prob": True, "moe_shared_expert_intermediate_size": 16, "n_group": 3}
DOTS: dict[str, Any] = {
    f"swa_{key}": 8 for key in ("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim")
}
DOTS |= {
    "swa_head_dim": 16,
    "swa_q_lora_rank": 32,
    "swa_num_attention_heads": 2,
    "swa_rope_theta": 1.0,
    "sliding_window_size": 8,
}
KIMI: dict[str, Any] = dict.fromkeys(
    (
        "vocab_size",
        "kv_lora_rank",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "v_head_dim",
        "attn_res_block_size",
        "num_attention_heads",
    ),
    8,
)
KIMI |= {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "moe_router_activation_func": "sigmoid",
    "mla_use_nope": True,
}

# For each architecture, its fixtures, with the keys that published configs have and transformers does not save.
CASES = [
    ("afmoe", "afmoe", {"route_norm": True}),
    ("bailingmoe2", "ling", {"architectures": ["BailingMoeV2ForCausalLM"], "num_attention_heads": 2, "vocab_size": 64}),
    ("bailingmoe3", "bailing-hybrid", BAILING | SIGMOID),
    ("beam", "beam", {}),
    ("cohere2moe", "cohere2-moe", {}),
    ("cohere2moe", "cohere2-moe-average", {}),
    ("dbrx", "dbrx", {"attn_config": {"kv_n_heads": 1, "rope_theta": 1.0, "clip_qkv": 8.0}}),
    ("deepseek2", "deepseek-v2-greedy", {}),
    ("deepseek2", "deepseek-v3", {}),
    ("deepseek2", "glm4-moe-lite", {}),
    ("deepseek2-ocr", "unlimited-ocr", {"architectures": ["DeepseekOCRForCausalLM"]}),
    ("deepseek32", "deepseek-v3.2", SIGMOID),
    ("deepseek4", "deepseek-v4-fp4", {"num_hash_layers": 0, "compress_ratios": [0]}),
    ("dots1", "dots1", SIGMOID),
    ("dots3note", "dots3-note", DOTS | SIGMOID),
    ("ernie4_5-moe", "ernie4.5-moe", {}),
    ("exaone-moe", "exaone-moe", SIGMOID),
    ("flint", "flint", {"no_rope_layer_indices": []}),
    ("gemma4", "gemma4", {"global_head_dim": 8}),
    ("glm-dsa", "glm5", {}),
    ("glm4moe", "glm4-moe", {}),
    ("glm4moe", "solar-open", {}),
    ("glm5-next", "glm5-next", LINEAR_ATTENTION | {"mla_use_nope": True, "qk_rope_head_dim": 0}),
    ("gpt-oss", "gpt-oss", {}),
    ("gpt-oss", "gpt-oss-mxfp4", {}),
    ("granite_swa", "granitemoe-swa", {}),
    ("granitehybrid", "granitemoehybrid", {}),
    ("granitemoe", "granitemoeshared", {}),
    ("hunyuan-moe", "hunyuan-moe", {"moe_intermediate_size": [16], "moe_topk": [2], "num_shared_expert": [1]}),
    ("hy_v3", "hy-v3", {}),
    ("hy_v4", "hy-v4", {}),
    ("inkling2", "inkling2", {}),
    ("jamba", "jamba", {}),
    ("kimi-k3", "kimi-k3", KIMI | LINEAR_ATTENTION),
    ("kimi-linear", "kimi-linear", LINEAR_ATTENTION),
    ("kolibri1", "kolibri1", {}),
    ("laguna", "laguna", {}),
    ("lfm2moe", "lfm2-moe", {}),
    ("llama", "mixtral", {}),
    ("llama4", "llama4", {}),
    ("mellum", "mellum", {}),
    ("minimax-01", "minimax-text", {"architectures": ["MiniMaxText01ForCausalLM"], "rotary_dim": 8} | NORMS),
    ("minimax-m2", "minimax-m2", {"rotary_dim": 8}),
    ("mistral4", "mistral4", {}),
    ("nemotron_h_moe", "nemotron-h", {}),
    ("nemotron_h_moe", "nemotron-h-latent", {}),
    ("olmoe", "olmoe-f16", {}),
    ("qwen2moe", "qwen2-moe", {}),
    ("qwen35moe", "qwen3.5-moe", {}),
    ("qwen3moe", "qwen3-moe", {}),
    ("qwen3next", "qwen3-next", {}),
    ("qwen3vlmoe", "qwen3-vl-moe-transposed", {}),
    ("qwen4exp", "qwen3.8", dict.fromkeys(INDEXER, 1)),
    ("step35", "step3.7-clamped", STEP),
]
PUBLISHED_NAMES = {"deepseek_v4": ("model.", ""), "hy_v4": ("linear_gate", "gate_proj")}


def convert(source: Path, keys: dict[str, Any], folder: Path, **options: int) -> Path:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("io.*"))
    config = json.loads((source / "config.json").read_text())
    config |= keys
    config.get("text_config", {}).update({key: value for key, value in keys.items() if key != "architectures"})
    (folder / "config.json").write_text(json.dumps(config))
    if published := PUBLISHED_NAMES.get(config["model_type"]):
        weights = folder / "model.safetensors"
        save_file({name.replace(*published): value for name, value in load_file(weights).items()}, weights)
    logging.disable(logging.CRITICAL)
    converter = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    # The fixtures have no tokenizer, attention or draft layer.
    converter.set_vocab = converter._get_suppress_tokens = converter.indexer_is_full = lambda self: None
    converter.no_mtp = True
    converter.tensor_force_quant = lambda *_: False  # or DeepSeek V4's FP8 would be rounded to Q8_0
    converter(folder, gguf.LlamaFileType.ALL_F32, folder / "m.gguf", eager=True, **options).write()
    return min(folder.glob("m*.gguf"))


def output_of(model: Path, source: Path) -> torch.Tensor:
    example = load_file(source / "io.safetensors")
    save_file({name: value.float() for name, value in example.items()}, model.with_name("in"))
    command = [os.environ["MOE_COMMAND"], "run", str(model), "--backend", "reference"]
    done = subprocess.run(
        [*command, "--input", "in", "--output", "out"], cwd=model.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return load_file(model.with_name("out"))["hidden_states"]


def error_of(model: Path, source: Path, expected: torch.Tensor | None = None) -> float:
    expected = load_file(source / "io.safetensors")["expected"] if expected is None else expected
    return float(torch.dist(output_of(model, source), expected) / expected.norm())


@pytest.mark.parametrize(("architecture", "name", "keys"), CASES, ids=[name for _, name, _ in CASES])
def test_a_converted_model_computes_the_same(architecture, name, keys, tmp_path):
    model = convert(FIXTURES / name, keys, tmp_path / "model")
    assert gguf.GGUFReader(model).fields["general.architecture"].contents() == architecture
    assert error_of(model, FIXTURES / name) < 2e-6


def test_minimax_m3_clamps_at_7(tmp_path):
    """GGUF has no key for the limit, and the fixture's is another."""
    source = FIXTURES / "minimax-m3"
    keys = {"swiglu_limit": 7.0, "n_shared_experts": 1, "moe_layer_freq": [0, 1], "sparse_attention_config": SPARSE}
    model = convert(source, keys, tmp_path / "model")
    assert error_of(model, source, output_of(model.with_name("config.json"), source)) < 2e-6


def test_mimo_is_not_scaled(tmp_path):
    """The converter leaves the factor out, and the fixture's is not 1."""
    source = FIXTURES / "mimo-v2-flash"
    model = convert(source, MIMO | {"routed_scaling_factor": 1.0}, tmp_path / "model")
    assert error_of(model, source, output_of(model.with_name("config.json"), source)) < 2e-6


def test_fused_and_split(tmp_path):
    source = FIXTURES / "qwen3.5-moe"
    model = convert(source, {}, tmp_path / "model", fuse_gate_up_exps=True, split_max_tensors=3)
    parts = sorted(model.parent.glob("m-*.gguf"))
    assert len(parts) == 3
    assert any("gate_up_exps" in tensor.name for part in parts for tensor in gguf.GGUFReader(part).tensors)
    assert error_of(model, source) < 2e-6
