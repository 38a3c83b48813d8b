"""Tiny whole models of any family, plain and quantized. It needs no quantizer's package."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from moe_runtime.torch import MoE
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]

TOKENS = torch.arange(3, 15)[None]
GROUP = 32
# One quantized layer may be 1e-4 off in f32, and a model has about ten of them in a row.
QUANTIZED_TOLERANCE = 1e-3
# Each config takes those of these that it has.
SIZES: dict[str, Any] = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0, "eos_token_id": 2}
SIZES |= {"bos_token_id": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4)
SIZES |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32)
SIZES |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank", "v_head_dim", "index_head_dim"), 32)
SIZES |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim", "hc_lowrank"), 32)
SIZES |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "index_n_heads"), 2)
SIZES |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "moe_k": 2, "moe_topk": 2, "mlp_layer_types": ["sparse"] * 2}
VISION = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
VISION |= {"num_attention_heads": 1, "out_hidden_size": 64, "projection_intermediate_size": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
LATENT = {"head_dim": None}
# Beyond SIZES. None leaves a field to its default.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID,
    "gemma4": {"enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 32}
    | {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32},
    "deepseek_v4": {
        "mlp_layer_types": ["hash_moe", "moe"],
        "o_groups": 2,
        "num_key_value_heads": 1,
        "swiglu_limit": 1.0,
    }
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"], "qk_rope_head_dim": None}
    | {"intermediate_size": None},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"], "num_hidden_layers": None}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 32},
    "glm5_next": LATENT
    | {"layer_types": ["linear_attention", "deepseek_sparse_attention"], "qk_rope_head_dim": 0, "swiglu_limit": 1.0},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT,
    "glm4_moe_lite": LATENT,
    "qwen4_exp": HYBRID
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    # transformers ignores this key and the library refuses it, so Laguna stands for those that keep their router.
    "laguna": {"scoring_func": "softmax"},
    "diffusion_gemma": {"top_k_experts": 2, "global_head_dim": 32},
    "longcat_flash": {
        "num_layers": 2,
        "expert_ffn_hidden_size": 32,
        "ffn_hidden_size": 32,
        "zero_expert_num": 2,
        "head_dim": 16,
    },
    "axk1": LATENT,
    "jamba": {"expert_layer_period": 1, "expert_layer_offset": 0, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "step3p7": {
        "swiglu_limits": [0, 0.5],
        "swiglu_limits_shared": [0.5, 0],
        "share_expert_dim": 32,
        "sliding_window": 8,
    },
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 64], "hidden_size": 256, "head_dim": None},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"intermediate_size_mlp": 32},
    "granitemoehybrid": {"layer_types": ["full_attention"] * 2},
    "inkling_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 32},
}
# The most downloaded families first. Every method has a turn.
QUANTIZED = {
    "qwen3_5_moe": "modelopt",
    "gemma4": "awq",
    "gpt_oss": "compressed-tensors",
    "qwen3_moe": "gptq",
    "deepseek_v4": "fp8",
    "nemotron_h": "modelopt",
    "glm5_next": "fp8",
    "deepseek_v3": "awq",
    "glm_moe_dsa": "fp8",
    "deepseek_v32": "compressed-tensors",
    "qwen3_next": "fp8",
    "qwen4_exp": "gptq",
    "laguna": "modelopt",
    "lfm2_moe": "compressed-tensors",
}


def _sizes_for(default: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in sizes.items() if key in default.to_dict()}


def make_config(family: str, **fields: Any) -> Any:
    default = transformers.AutoConfig.for_model(family)
    text = _sizes_for(default.get_text_config(), SIZES) | FAMILIES.get(family, {}) | fields
    text = {key: value for key, value in text.items() if value is not None}
    if default.get_text_config() is not default:
        vision = default.vision_config and _sizes_for(default.vision_config, VISION)
        if family == "diffusion_gemma":  # it has no default, and cannot do without
            vision = _sizes_for(transformers.Gemma4VisionConfig(), VISION | {"num_key_value_heads": 1, "head_dim": 16})
        text = {"text_config": text, "vision_config": vision}
    return transformers.AutoConfig.for_model(family, **text)


def auto_class(config: Any) -> Any:
    is_wrapped = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def build(family: str, **fields: Any) -> Any:
    """In f32, with weights large enough for every matrix to show in the logits."""
    config = make_config(family, **fields)
    model = auto_class(config).from_config(config, dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and (tensor.ndim > 1 or name.endswith("bias")):
            tensor.normal_(std=0.15)
    return model


def save(family: str, folder: Path, **fields: Any) -> Path:
    build(family, **fields).save_pretrained(folder)
    return folder


def theirs(folder: Path, **keywords: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, experts_implementation="eager", **keywords)


def logits(model: Any) -> Any:
    return model(TOKENS.to(model.device), use_cache=False).logits.cpu()


def backends(model: Any) -> list[str]:
    return [module.layer.backend for module in model.modules() if isinstance(module, MoE)]


def packed_linears(model: Any) -> dict[str, Any]:
    linears = ((name, m) for name, m in model.named_modules() if isinstance(m, torch.nn.Linear))
    return {name: module.layer for name, module in linears if hasattr(module, "layer")}


def edit(folder: Path, change: Callable[[Tensors], Tensors] | None = None, **fields: Any) -> Path:
    """Rewrites a checkpoint's tensors, and fields of its config."""
    if change:
        file = folder / "model.safetensors"
        tensors = change({name: tensor.clone() for name, tensor in load_file(file).items()})
        file.unlink()
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def _nibbles(codes: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Eight to an int32, along the last axis."""
    fields = codes.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (fields << torch.arange(0, 32, 4)).sum(-1).int()


def _int4(weight: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unsigned codes, scales, and the values that they stand for."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2) / 7).half()
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    return codes.flatten(1), scales, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def _zeros(weight: Tensor, low: int, high: int) -> Tensor:
    return torch.randint(low, high + 1, (len(weight), weight.shape[1] // GROUP))


def _awq(weight: Tensor) -> tuple[Tensors, Tensor]:
    zeros, order = _zeros(weight, 6, 9), (0, 2, 4, 6, 1, 3, 5, 7)
    codes, scales, values = _int4(weight, zeros)
    return {"qweight": _nibbles(codes.T, order), "qzeros": _nibbles(zeros.T, order), "scales": scales.T}, values


def _gptq(weight: Tensor) -> tuple[Tensors, Tensor]:
    zeros = _zeros(weight, 8, 8)
    codes, scales, values = _int4(weight, zeros)
    order = (torch.arange(weight.shape[1]) // GROUP).int()
    return {"qweight": _nibbles(codes).T, "qzeros": _nibbles(zeros.T - 1), "scales": scales.T, "g_idx": order}, values


def _compressed(weight: Tensor) -> tuple[Tensors, Tensor]:
    codes, scales, values = _int4(weight, _zeros(weight, 8, 8))
    return {
        "weight_packed": _nibbles(codes),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }, values


def _fp8(weight: Tensor) -> tuple[Tensors, Tensor]:
    scales = weight.abs().max() / 448 * (1 + torch.rand([-(-size // 128) for size in weight.shape]))
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def _nvfp4(weight: Tensor) -> tuple[Tensors, Tensor]:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    blocks, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / (6 * whole)).to(torch.float8_e4m3fn)
    spread = scales.float()[..., None] * whole
    nearest = ((blocks / spread).abs()[..., None] - magnitudes).abs().argmin(-1)
    codes = (nearest + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
    stored = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": whole}
    return stored | {"input_scale": torch.tensor(0.01)}, (magnitudes[nearest] * blocks.sign() * spread).flatten(1)


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": True}
METHODS: dict[str, tuple[Callable[[Tensor], tuple[Tensors, Tensor]], dict[str, Any]]] = {
    "awq": (_awq, {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}),
    "gptq": (_gptq, {"bits": 4, "group_size": GROUP, "sym": True}),
    "fp8": (_fp8, {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    "modelopt": (_nvfp4, {"quant_algo": "NVFP4"}),
    "compressed-tensors": (
        _compressed,
        {"format": "pack-quantized", "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}}},
    ),
}


def quantize(plain: Path, target: Path, method: str, kept: str = r"embed|head|vis|router|gate\.") -> Path:
    """Quantizes each matrix whose name `kept` does not match. `plain` is left with the values that those stand for."""
    pack, settings = METHODS[method]
    stored: Tensors = {}

    def round_all(tensors: Tensors) -> Tensors:
        for name, tensor in tensors.items():
            is_matrix = name.endswith(".weight") and tensor.ndim == 2 and not re.search(kept, name)
            if is_matrix and len(tensor) % 8 == 0 and tensor.shape[1] % GROUP == 0:
                parts, tensors[name] = pack(tensor.float())
                stored.update({name.removesuffix("weight") + leaf: part for leaf, part in parts.items()})
            else:
                stored[name] = tensor
        return tensors

    shutil.copytree(edit(plain, round_all), target)
    return edit(target, lambda _: stored, quantization_config={"quant_method": method} | settings)
