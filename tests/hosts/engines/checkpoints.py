"""Small whole models with random weights, one in each format, in sizes that stock vLLM's kernels take."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN, WIDTH, EXPERTS, HEAD, VOCABULARY, LAYERS = 512, 256, 8, 128, 256, 2
FP8 = torch.float8_e4m3fn


def _deviation(cols):
    return cols**-0.5


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int64).int()


def _bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def _scales(size, *shape):
    return size * (0.5 + torch.rand(shape))


def _fp8_codes(rows, cols):
    return (torch.randn(rows, cols) * 64).to(FP8)


def _plain(rows, cols):
    return {"weight": (torch.randn(rows, cols) * _deviation(cols)).bfloat16()}


def _packed(rows, cols):
    scales = _scales(_deviation(cols) / 4.6, rows, cols // 128).bfloat16()
    return {
        "weight_packed": _words(rows, cols // 8),
        "weight_scale": scales,
        "weight_shape": torch.tensor([rows, cols]),
    }


def _gptq(rows, cols):
    return {
        "qweight": _words(cols // 8, rows),
        "scales": _scales(_deviation(cols) / 4.6, cols // 128, rows).half(),
        "qzeros": torch.full((cols // 128, rows // 8), 0x77777777, dtype=torch.int32),
        "g_idx": torch.arange(cols, dtype=torch.int32) // 128,
    }


def _awq(rows, cols):
    scales = _scales(_deviation(cols) / 6.5, cols // 128, rows).half()
    return {"qweight": _words(cols, rows // 8), "scales": scales, "qzeros": _words(cols // 128, rows // 8)}


def _fp8_block(rows, cols):
    scales = _scales(_deviation(cols) / 64, rows // 128, cols // 128)
    return {"weight": _fp8_codes(rows, cols), "weight_scale_inv": scales}


def _fp8_channel(*last):
    return lambda rows, cols: {
        "weight": _fp8_codes(rows, cols),
        "weight_scale": _scales(_deviation(cols) / 64, rows, *last),
    }


def _fp8_tensor(rows, cols):
    """Stock vLLM requantizes gate and up to one scale, which is exact only if they have the same."""
    scales = {"weight_scale": torch.tensor(_deviation(cols) / 64), "input_scale": torch.tensor(0.05)}
    return {"weight": _fp8_codes(rows, cols), **scales}


def _modelopt_nvfp4(rows, cols):
    scales = {"weight_scale": _scales(128, rows, cols // 16).to(FP8), "input_scale": torch.tensor(0.01)}
    return {"weight": _bytes(rows, cols // 2), "weight_scale_2": torch.tensor(_deviation(cols) / 2.9 / 128), **scales}


def _compressed_nvfp4(rows, cols):
    tensors = _modelopt_nvfp4(rows, cols)
    scale = 1 / tensors["weight_scale_2"].reshape(1)
    return {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"], "weight_global_scale": scale}


_GATES = [f"model.layers.{layer}.mlp.{name}" for layer in range(LAYERS) for name in ("gate", "shared_expert_gate")]
_ATTENTION = [f"model.layers.{layer}.self_attn.{name}_proj" for layer in range(LAYERS) for name in "qkvo"]
_PLAIN = ["lm_head", *_GATES, *_ATTENTION]


def _compressed(format, weights, inputs=None, ignore=_PLAIN):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group}, "ignore": ignore}


def _quark_fp8():
    scheme = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "symmetric": True}
    schemes = {"weight": scheme | {"is_dynamic": False}, "input_tensors": scheme | {"is_dynamic": True}}
    empty = {"layer_quant_config": {}, "layer_type_quant_config": {}}
    export = {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"}
    return {"quant_method": "quark", "global_quant_config": schemes, "exclude": _PLAIN, "export": export, **empty}


_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

# For each: the family, the tensors of a matrix, and the quantization_config. Integer formats quantize attention too.
FORMATS = {
    "bf16": ("qwen2_moe", _plain, None),
    "fp8-block": ("qwen3_moe", _fp8_block, _FP8_BLOCK | {"ignored_layers": _PLAIN}),
    "ct-int4": ("qwen2_moe", _packed, _compressed("pack-quantized", _INT4, ignore=["lm_head", *_GATES])),
    "ct-fp8-channel": (
        "qwen3_moe",
        _fp8_channel(1),
        _compressed(
            "float-quantized", _FLOAT8 | {"strategy": "channel"}, _FLOAT8 | {"strategy": "token", "dynamic": True}
        ),
    ),
    "ct-nvfp4": ("qwen3_moe", _compressed_nvfp4, _compressed("nvfp4-pack-quantized", _NVFP4)),
    "gptq": (
        "qwen3_moe",
        _gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    ),
    "awq": (
        "qwen3_moe",
        _awq,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    ),
    "modelopt-fp8": ("qwen3_moe", _fp8_tensor, {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": _PLAIN}),
    "modelopt-nvfp4": (
        "qwen2_moe",
        _modelopt_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _PLAIN},
    ),
    "quark-fp8": ("qwen3_moe", _fp8_channel(), _quark_fp8()),
    "gpt-oss-mxfp4": ("gpt_oss", None, {"quant_method": "mxfp4"}),
}
INTEGER_FORMATS = ("ct-int4", "gptq", "awq")


def _gpt_oss_block(width):
    tensors = {
        "router.weight": _plain(EXPERTS, HIDDEN)["weight"] * 2,
        "router.bias": torch.randn(EXPERTS).bfloat16() / 4,
    }
    for name, rows, cols in ("gate_up_proj", 2 * width, HIDDEN), ("down_proj", HIDDEN, width):
        tensors[f"experts.{name}_blocks"] = _bytes(EXPERTS, rows, cols // 32, 16)
        tensors[f"experts.{name}_scales"] = torch.randint(120, 122, (EXPERTS, rows, cols // 32), dtype=torch.uint8)
        tensors[f"experts.{name}_bias"] = torch.randn(EXPERTS, rows).bfloat16() / 4
    return tensors


def write(name, folder: Path, seed=0, width=WIDTH, shared_width=WIDTH):
    family, quantized, quantization = FORMATS[name]
    torch.manual_seed(seed)
    ones = torch.ones(HIDDEN).bfloat16()
    # The embedding is no larger than what a block adds to it, so the logits depend on the experts.
    tensors = {"model.embed_tokens.weight": torch.randn(VOCABULARY, HIDDEN).bfloat16() / 2, "model.norm.weight": ones}

    def add(path, values):
        tensors.update({f"{path}.{key}": value for key, value in values.items()})

    def add_mlp(path, width):
        for projection, shape in ("gate", (width, HIDDEN)), ("up", (width, HIDDEN)), ("down", (HIDDEN, width)):
            add(f"{path}.{projection}_proj", quantized(*shape))

    add("lm_head", _plain(VOCABULARY, HIDDEN))
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        add(layer, {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones})
        for letter in "qkvo":
            add(f"{layer}.self_attn.{letter}_proj", (quantized if name in INTEGER_FORMATS else _plain)(HIDDEN, HIDDEN))
            if family == "gpt_oss" or (family == "qwen2_moe" and letter != "o"):
                add(f"{layer}.self_attn.{letter}_proj", {"bias": torch.randn(HIDDEN).bfloat16() / 4})
        if family == "gpt_oss":
            add(f"{layer}.self_attn", {"sinks": torch.randn(HIDDEN // HEAD).bfloat16()})
            add(f"{layer}.mlp", _gpt_oss_block(width))
            continue
        add(f"{layer}.mlp.gate", {"weight": _plain(EXPERTS, HIDDEN)["weight"] * 2})
        for expert in range(EXPERTS):
            add_mlp(f"{layer}.mlp.experts.{expert}", width)
        if family == "qwen2_moe":
            add_mlp(f"{layer}.mlp.shared_expert", shared_width)
            add(f"{layer}.mlp.shared_expert_gate", _plain(1, HIDDEN))
        else:
            add(f"{layer}.self_attn", {"q_norm.weight": ones[:HEAD], "k_norm.weight": ones[:HEAD]})

    config = {
        "architectures": [family.title().replace("_", "") + "ForCausalLM"],
        "model_type": family,
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "head_dim": HEAD,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "num_local_experts" if family == "gpt_oss" else "num_experts": EXPERTS,
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), HIDDEN // HEAD),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), width),
        "shared_expert_intermediate_size": shared_width if family == "qwen2_moe" else 0,
        **({"quantization_config": quantization} if quantization else {}),
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: value.clone() for key, value in tensors.items()}, folder / "model.safetensors")
