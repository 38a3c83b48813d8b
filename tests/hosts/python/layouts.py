"""The fixtures' experts as a host holds them: stacked tensors, in each layout that we read."""

import re
from functools import partial

import moe_runtime as moe
import torch
from moe_runtime import Matrix
from moe_runtime._checkpoint import Half
from safetensors.torch import load_file
from support import folder


def compressed(parts, **settings):
    tensors = {name.removesuffix("_packed"): part for name, part in parts.items() if name != "weight_shape"}
    shape = parts.get("weight_shape")
    if shape is not None:
        settings["cols"] = int(shape[0, 1])
    return Matrix.compressed_tensors(**tensors, **settings)


def gptq(parts, keep=(), **settings):
    return Matrix.gptq(parts["qweight"], parts["scales"], **{name: parts[name] for name in keep}, **settings)


def fp8(parts, **settings):
    return Matrix.fp8(parts["weight"], parts["weight_scale_inv"], **settings)


def by_name(constructor, **settings):
    return lambda parts: constructor(**parts, **settings)


def symmetric_quark(parts, **settings):
    assert not parts["weight_zero_point"].any()
    return Matrix.quark(parts["weight"], parts["weight_scale"], dtype="int4", **settings)


LAYOUTS = {
    "awq": by_name(Matrix.awq),
    "ct-fp8-block": partial(compressed, block=(128, 128), inputs="fp8-g128"),
    "ct-fp8-channel": partial(compressed, inputs="fp8-token"),
    "ct-fp8-tensor": compressed,
    "ct-int3-asymmetric": partial(compressed, bits=3),
    "ct-int4-actorder": compressed,
    "ct-int4-asymmetric": compressed,
    "ct-int4-channel-asymmetric": compressed,
    "ct-int4-group": compressed,
    "ct-int5-actorder": partial(compressed, bits=5),
    "ct-int8-group-asymmetric": partial(compressed, bits=8),
    "ct-int8-w8a8": partial(compressed, inputs="int8-token"),
    "ct-mxfp4": partial(compressed, inputs="mxfp4"),
    "ct-mxfp8": partial(compressed, inputs="mxfp8"),
    "ct-nvfp4": compressed,
    "fp8-block": partial(fp8, block=(128, 128), inputs="fp8-g128"),
    "fp8-block-ue8m0": partial(fp8, block=(128, 128), inputs="fp8-g128-e8m0"),
    "fp8-tensor": partial(fp8, inputs="fp8-token"),
    "gptq-desc-act": partial(gptq, keep=["g_idx"]),
    "gptq-int2-asymmetric": partial(gptq, keep=["qzeros"], bits=2),
    "gptq-int3-desc-act": partial(gptq, keep=["g_idx"], bits=3),
    "gptq-int8-channel": partial(gptq, bits=8),
    "gptq-v1": gptq,
    "gptq-v1-asymmetric": partial(gptq, keep=["qzeros"]),
    "gptq-v2-asymmetric": partial(gptq, keep=["qzeros"], v1=False),
    "modelopt-fp8": by_name(Matrix.modelopt),
    "modelopt-mxfp8": by_name(Matrix.modelopt, inputs="mxfp8"),
    "modelopt-nvfp4": by_name(Matrix.modelopt),
    "quark-fp8-channel": by_name(Matrix.quark, dtype="fp8_e4m3", inputs="fp8-token"),
    "quark-fp8-tensor": by_name(Matrix.quark, dtype="fp8_e4m3"),
    "quark-int4-channel": symmetric_quark,
    "quark-int4-group": partial(symmetric_quark, group_size=32),
    "quark-mxfp4-bf16-shared": by_name(Matrix.quark, dtype="fp4", inputs="mxfp4"),
    "qwen3-moe": by_name(Matrix.plain),
}
ROLES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2}


def block_tensors(name):
    """The tensors of a fixture's first MoE block, by their names inside it."""
    layer = moe.Checkpoint(folder(name)).moe_layers[0]
    pattern = re.compile(rf"layers\.{layer}\.(?:mlp|block_sparse_moe|mixer|feed_forward)\.(.*)")
    stored = load_file(folder(name) / "model.safetensors")
    return {found[1]: tensor for key, tensor in stored.items() if (found := pattern.search(key))}


def stack(tensors):
    as_bytes = torch.stack([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
    return as_bytes.view(tensors[0].dtype).reshape(-1, *tensors[0].shape)


def stacked_parts(name, device="cpu"):
    """For the gate, the up and the down: the stack of each part, such as "weight_scale"."""
    roles = [{}, {}, {}]
    for key, tensor in block_tensors(name).items():
        if found := re.fullmatch(r"experts\.(\d+)\.(\w+)\.(\w+)", key):
            roles[ROLES[found[2]]].setdefault(found[3], {})[int(found[1])] = tensor
    return [
        {part: stack([each[e] for e in range(len(each))]).to(device) for part, each in role.items()} for role in roles
    ]


def experts(name, device="cpu"):
    return [LAYOUTS[name](parts) for parts in stacked_parts(name, device)]


def gpt_oss(device="cpu"):
    """The arguments of Layer.from_weights for the whole block."""
    tensors = {key: tensor.to(device) for key, tensor in block_tensors("gpt-oss-mxfp4").items()}
    fused, down = (
        Matrix.mxfp4(tensors[f"{name}_blocks"], tensors[f"{name}_scales"], bias=tensors[f"{name}_bias"])
        for name in ("experts.gate_up_proj", "experts.down_proj")
    )
    gate, up = fused.split(interleaved=True)
    return {
        "gate": gate,
        "up": up,
        "down": down,
        "top_k": 2,
        "activation": moe.Activation("silu", 1.702, 7, 1),
        "router": moe.Router(tensors["router.weight"], tensors["router.bias"]),
        "routing": moe.Routing(normalize=True),
    }


def routed_half(name, **options):
    """The same experts as the checkpoint reader sees them, with no router or shared expert."""
    checkpoint = moe.Checkpoint(folder(name))
    return checkpoint._load(checkpoint.moe_layers[0], Half.ROUTED, (0, 1), (0, 1), options)


def run_every_expert(layer, tokens=8):
    """The output for fixed tokens and a routing that reaches every id."""
    device, dtype = layer.device, {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[layer.dtype]
    random = torch.Generator().manual_seed(0)
    input = torch.randn(tokens, layer.hidden_size, generator=random).to(device, dtype)
    ids = torch.arange(tokens * layer.top_k, dtype=torch.int32).view(tokens, -1) % (layer.num_ids or layer.num_experts)
    weights = torch.rand(tokens, layer.top_k, generator=random)
    output = torch.full_like(input, torch.nan)
    return layer.run(input, output, expert_ids=ids.to(device), expert_weights=weights.to(device))
