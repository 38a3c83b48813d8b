"""Layers and linear ops from a host's own tensors."""

import gc
import logging
import sys
import weakref

import moe_runtime as moe
import numpy as np
import pytest
import torch
from layouts import LAYOUTS, block_tensors, experts, gpt_oss, routed_half, run_every_expert, stacked_parts
from moe_runtime import Matrix
from support import assert_close, example, folder

FP8 = torch.float8_e4m3fn


def build(matrices, **options):
    return moe.Layer.from_weights(*matrices, **{"top_k": 2, "dtype": "f32"} | options)


def dequantize(matrix):
    """By a linear op, whose result for the identity is the transposed matrix."""
    linear = moe.Linear.from_weights(matrix, dtype="f32", backend="reference", keep_inputs=True)
    return linear.run(torch.eye(linear.input_size), torch.empty(linear.input_size, linear.output_size)).T


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_bits_of_its_checkpoint(name):
    matrices = experts(name)
    # The reference follows every declared quantization of inputs, so a wrong input scale shows.
    for options in {"backend": "cpu", "keep_inputs": True}, {"backend": "reference"}:
        theirs = routed_half(name, dtype="f32", **options)
        ours = build(matrices, top_k=theirs.top_k, **options)
        assert (ours.backend, ours.plan.stored_bytes) == (options["backend"], theirs.plan.stored_bytes)
        assert torch.equal(run_every_expert(ours), run_every_expert(theirs))


@pytest.mark.parametrize("name", ["ct-fp8-tensor", "modelopt-fp8", "quark-fp8-tensor", "ct-nvfp4", "modelopt-nvfp4"])
def test_stored_input_scales_are_used(name):
    theirs = run_every_expert(routed_half(name, dtype="f32", quantize_inputs=True, backend="reference"))
    ours = build(experts(name), quantize_inputs=True, backend="reference")
    assert ours.plan.parts[0].backend == "reference"
    assert torch.equal(run_every_expert(ours), theirs)
    assert not torch.equal(run_every_expert(build(experts(name), keep_inputs=True, backend="reference")), theirs)


def test_an_expert_that_was_never_calibrated_takes_the_largest_input_scale():
    def run(scales):
        parts = stacked_parts("modelopt-fp8")
        matrices = [Matrix.modelopt(each["weight"], each["weight_scale"], input_scale=scales) for each in parts]
        return run_every_expert(build(matrices, quantize_inputs=True))

    assert torch.equal(run([0.01, float("nan"), 0.03]), run([0.01, 0.03, 0.03]))
    with pytest.raises(moe.FormatError, match="input_scale has no positive"):
        run(0.0)


@pytest.mark.parametrize("name", ["ct-int4-asymmetric", "modelopt-fp8", "modelopt-nvfp4", "awq", "ct-fp8-channel"])
def test_gate_and_up_may_be_fused_with_a_scalar_for_each(name):
    gate, up, down = stacked_parts(name)
    axis = -1 if name == "awq" else 1
    fused = {
        key: torch.stack([gate[key], up[key]], 1) if gate[key].dim() == 1 else torch.cat([gate[key], up[key]], axis)
        for key in gate
    }
    ours = build([*LAYOUTS[name](fused).split(), LAYOUTS[name](down)], backend="reference")
    assert torch.equal(run_every_expert(ours), run_every_expert(build(experts(name), backend="reference")))


def test_tensors_may_be_transposed_parameters_or_numpys_and_experts_a_list():
    def transposed(tensor):
        return torch.nn.Parameter(tensor.mT.contiguous(), requires_grad=tensor.is_floating_point()).mT

    name = "gptq-v1-asymmetric"
    expected = run_every_expert(build(experts(name)))
    for change in transposed, torch.Tensor.numpy:
        changed = [LAYOUTS[name]({key: change(part) for key, part in parts.items()}) for parts in stacked_parts(name)]
        assert torch.equal(run_every_expert(build(changed)), expected)
    assert torch.equal(run_every_expert(build([list(stack) for stack in experts(name)])), expected)


def test_experts_in_a_list_may_differ_in_format():
    stacks = experts("ct-int4-asymmetric")
    mixed = build([[dequantize(stack[0]), *list(stack)[1:]] for stack in stacks])
    assert [part.num_experts for part in mixed.plan.parts] == [1, 3]
    assert_close(run_every_expert(mixed), run_every_expert(build(stacks)))


@pytest.mark.parametrize(("dtype", "reorder"), [("uint4", True), ("int4", False), ("uint8", True)])
def test_quarks_integers_with_zero_points(dtype, reorder):
    def pack(values):
        if dtype == "uint8":
            return values.to(torch.uint8)
        fields = (values & 15).unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7] if reorder else range(8)]
        return (fields << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)

    low = -8 if dtype == "int4" else 0
    codes, zeros, scales = (
        torch.randint(low, low + 16, (64, 16)),
        torch.randint(low, low + 16, (2, 16)),
        torch.rand(2, 16),
    )
    matrix = Matrix.quark(pack(codes), scales, pack(zeros), dtype=dtype, group_size=32, reorder=reorder)
    assert_close(dequantize(matrix), ((codes - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)).T)


# ---- Whole blocks, against what transformers gave ----


def plain_block(name, shared):
    tensors = block_tensors(name)
    matrices = [parts.get("weight") for parts in stacked_parts(name)]
    names = [f"{shared}.{role}_proj.weight" for role in ("gate", "up", "down")]
    return {
        **dict(zip(("gate", "up", "down"), matrices, strict=True)),
        "shared": moe.SharedExpert(*map(tensors.get, names), tensors.get("shared_expert_gate.weight")),
        "router": moe.Router(
            tensors.get("gate.weight", tensors.get("router.weight")),
            choice_bias=tensors.get("gate.e_score_correction_bias"),
        ),
    }


def deepseek():
    routing = moe.Routing(scoring="sigmoid", normalize=True, scaling=2.5, num_groups=3, top_groups=2, group_top=2)
    return plain_block("deepseek-v3", "shared_experts") | {"top_k": 3, "routing": routing}


def qwen():
    return plain_block("qwen2-moe", "shared_expert") | {"top_k": 2}


def nemotron():
    tensors = block_tensors("nemotron-h-latent")
    return plain_block("nemotron-h-latent", "shared_experts") | {
        "top_k": 22,
        "activation": "relu2",
        "routing": moe.Routing(scoring="sigmoid", normalize=True, scaling=5),
        "latent": (tensors["fc1_latent_proj.weight"], tensors["fc2_latent_proj.weight"]),
    }


def llama():
    tensors = block_tensors("llama4-text")
    gate, up = Matrix.plain(tensors["experts.gate_up_proj"].mT).split()
    return plain_block("llama4-text", "shared_expert") | {
        "gate": gate,
        "up": up,
        "down": tensors["experts.down_proj"].mT,
        "top_k": 2,
        "routing": moe.Routing(scoring="sigmoid"),
        "weight_on_input": True,
    }


BLOCKS = {
    "gpt-oss-mxfp4": gpt_oss,
    "deepseek-v3": deepseek,
    "qwen2-moe": qwen,
    "nemotron-h-latent": nemotron,
    "llama4-text": llama,
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_whole_block_also_in_place_and_after_all_its_weights_are_set(name):
    arguments, (input, expected) = BLOCKS[name](), example(name)
    layer = moe.Layer.from_weights(**arguments, dtype="f32", mutable=True)
    assert layer.backend == "cpu"
    assert_close(layer.run(input, torch.empty_like(input)), expected)
    for array in layer.slot_arrays():
        torch.from_dlpack(array).zero_()
    assert not torch.allclose(layer.run(input, torch.empty_like(input)), expected, atol=1e-3)
    names = "gate", "up", "down", "router", "shared", "latent"
    layer.set_weights(**{key: arguments.get(key) for key in names})
    assert layer.run(input, input) is input
    assert_close(input, expected)


def test_a_shared_expert_may_have_its_own_activation():
    arguments, input = deepseek(), example("deepseek-v3")[0]
    layer = moe.Layer.from_weights(**arguments, shared_activation="gelu", dtype="f32")
    nobody = {"expert_ids": torch.full((8, 3), -1, dtype=torch.int32), "expert_weights": torch.ones(8, 3)}
    gate, up, down = (getattr(arguments["shared"], role).float() for role in ("gate", "up", "down"))
    expected = (torch.nn.functional.gelu(input @ gate.T) * (input @ up.T)) @ down.T
    assert_close(layer.run(input, torch.empty_like(input), **nobody), expected)


def test_the_python_work_does_not_grow_with_the_experts():
    def calls(count):
        codes, scales = torch.zeros(count, 32, 16, dtype=torch.uint8), torch.ones(count, 32, 2).to(FP8)
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event == "call"))
        try:
            matrix = Matrix.modelopt(codes, scales, torch.ones(count), torch.ones(count))
            build([matrix] * 3)
        finally:
            sys.setprofile(None)
        return sum(events)

    calls(4)
    assert calls(256) == calls(4) > 0


# ---- FP8 input ----


@pytest.mark.parametrize("layout", ["rows", "columns", "padded", "packed", "named"])
def test_an_input_that_is_fp8_already(layout):
    layer = build(experts("fp8-block"), input_codes=True, keep_inputs=True)
    tokens, random = 5, torch.Generator().manual_seed(0)
    codes, exponents = torch.randn(tokens, 256, generator=random).to(FP8), torch.randint(-2, 3, (tokens, 2))
    scales, named = 2.0**exponents, None
    routing = {"expert_ids": torch.randint(4, (tokens, 2), dtype=torch.int32), "expert_weights": torch.rand(tokens, 2)}
    expected = layer.run(codes.float() * scales.repeat_interleave(128, 1), torch.empty(tokens, 256), **routing)
    if layout == "named":
        scales, named = scales.T.contiguous(), "transposed"
    elif layout == "packed":
        words = (exponents[:, :1] + 127) + (exponents[:, 1:] + 127 << 8)
        scales = torch.zeros(1, 8, dtype=torch.int32).T[:tokens].copy_(words)
    elif layout != "rows":
        scales = torch.zeros(2, tokens if layout == "columns" else 8).T[:tokens].copy_(scales)
    quantized = {"input_codes": codes, "input_scales": scales, "input_scale_layout": named}
    assert_close(layer.run(None, torch.empty(tokens, 256), **quantized, **routing), expected)


@pytest.mark.parametrize("name", ["ct-nvfp4", "ct-mxfp4", "ct-mxfp8"])
def test_an_input_in_small_blocks_with_plain_or_swizzled_scales(name):
    layer = build(experts(name), input_codes=True, keep_inputs=True, backend="reference")
    size, signs = 16 if name == "ct-nvfp4" else 32, torch.randint(2, (8, 96))
    exponents = torch.randint(-2, 3, (8, 96 // size))
    values = (1 - 2.0 * signs) * (2.0**exponents).repeat_interleave(size, 1)
    nibbles = 2 + 8 * signs  # 1 and -1 in E2M1
    codes = (1 - 2.0 * signs).to(FP8) if name == "ct-mxfp8" else (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte()
    scales = (2.0**exponents).to(FP8).view(torch.uint8) if size == 16 else (exponents + 127).byte()
    tiles = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4)).view(8, -1, 4).transpose(0, 1).flatten()
    routing = {"expert_ids": torch.randint(2, (8, 2), dtype=torch.int32), "expert_weights": torch.rand(8, 2)}
    expected = layer.run(2 * values, torch.empty(8, 96), **routing)
    for given, layout in (scales, None), (tiles, "8x4"):
        quantized = {"input_codes": codes, "input_scales": given, "input_scale_layout": layout}
        assert_close(layer.run(None, torch.empty(8, 96), **quantized, input_global_scale=2, **routing), expected)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"input_scales": None}, "needs both"),
        ({"input_scales": torch.ones(4, 3)}, "4 rows of 2"),
        ({"input_scales": torch.ones(4, 4)[:, ::2]}, "not contiguous"),
        ({"input_scales": torch.ones(4, 2).half()}, "input_scales is f16"),
        ({"input_scales": torch.ones(4), "input_scale_layout": "transposed"}, "has 16 bytes"),
        ({"input_codes": torch.zeros(4, 256, dtype=torch.float8_e5m2)}, "must be fp8_e4m3"),
        ({"input_codes": torch.zeros(4, 128, dtype=FP8)}, "4 rows of 256"),
    ],
)
def test_wrong_input_codes_are_named(changed, words):
    layer = build(experts("fp8-block"), input_codes=True)
    good = {"input_codes": torch.zeros(4, 256, dtype=FP8), "input_scales": torch.ones(4, 2)}
    routing = {"expert_ids": torch.zeros(4, 2, dtype=torch.int32), "expert_weights": torch.ones(4, 2)}
    with pytest.raises(moe.ArgumentError, match=words):
        layer.run(None, torch.empty(4, 256), **good | changed, **routing)


# ---- The linear op ----


def test_a_linear_op_with_a_bias_and_new_weights():
    parts = stacked_parts("ct-fp8-channel")[2]
    weight, scale, bias, input = parts["weight"], parts["weight_scale"], torch.randn(3, 64), torch.randn(2, 3, 48)
    stack = Matrix.fp8(weight, scale, bias=bias)
    linear = moe.Linear.from_weights(stack[0], dtype="f32", mutable=True)
    assert (linear.backend, linear.input_size, linear.output_size) == ("cpu", 48, 64)
    for index in 0, 2:
        expected = input @ (weight[index].float() * scale[index].float()).T + bias[index]
        assert_close(linear.run(input, torch.empty(2, 3, 64)), expected)
        linear.set_weights(stack[2])
    with pytest.raises(moe.ArgumentError, match="6 rows of 64"):
        linear.run(input, torch.empty_like(input))
    with pytest.raises(moe.ArgumentError, match="num_ids is an option of MoE layers"):
        moe.Linear.from_weights(stack[0], mutable=True, num_ids=2)


def test_a_linear_op_quantizes_as_it_loads():
    weight = torch.randn(64, 128)
    linear = moe.Linear.from_weights(weight, quantize="int8-channel")
    assert linear.plan.stored_bytes == 64 * 128 + 64 * 2
    assert_close(linear.run(torch.eye(128), torch.empty(128, 64)), weight.T, 1e-2)


# ---- Probing ----


def test_a_probe_needs_no_weights_and_tells_what_loading_does():
    name = "gptq-v1-asymmetric"
    meta, layer = experts(name, "meta"), build(experts(name))
    empty = [Matrix.empty(matrix.shape, matrix.format) for matrix in meta]
    for matrices in meta, empty:
        assert moe.Layer.probe(*matrices, top_k=2, dtype="f32") == layer.plan
        with pytest.raises(moe.ArgumentError, match="can be probed, but not loaded"):
            build(matrices)
    assert (layer.plan.backend, layer.plan.refusal, layer.plan.parts[0].kind) == ("cpu", None, "experts")
    assert layer.plan.peak_bytes >= layer.plan.resident_bytes == layer.resident_bytes > 0
    assert moe.Linear.probe(Matrix.empty((64, 256), "int4-g128")).stored_bytes == 64 * (128 + 2 * 2)


def test_a_probe_gives_a_refusal_instead_of_raising_it():
    matrices = [Matrix.empty((8, 256, 256), "nvfp4")] * 3
    plan = moe.Layer.probe(*matrices, top_k=2, device="sm_90", dtype="f32")
    assert plan.backend is None and plan.refusal
    assert plan.parts[0].verdicts["cuda_marlin"]
    with pytest.raises(moe.ArgumentError, match="device is 'sm_90'"):
        moe.Layer.from_weights(*matrices, top_k=2, device="sm_90")


# ---- The allocator, progress and the log ----


def test_the_hosts_allocator_holds_the_layer_until_it_goes():
    class Host:
        def __init__(self):
            self.blocks = []
            self.layer = build(experts("awq"), allocator=self.allocate)

        def allocate(self, size):
            block = torch.empty(size + 1, dtype=torch.uint8)[1:]  # never aligned
            self.blocks.append(weakref.ref(block))
            return block

    host = Host()
    blocks, layer = host.blocks, host.layer
    assert 0 <= sum(map(len, layer.memory)) - layer.resident_bytes < 256 * len(layer.memory)
    assert torch.equal(run_every_expert(layer), run_every_expert(build(experts("awq"))))
    assert build(experts("awq")).memory == ()
    del host, layer
    gc.collect()
    assert blocks and not any(block() is not None for block in blocks)


def test_what_a_callback_raises_reaches_the_caller():
    def fail(*arguments):
        raise KeyError("mine")

    for option in "allocator", "progress":
        with pytest.raises(KeyError, match="mine"):
            build(experts("awq"), **{option: fail})
    with pytest.raises(moe.ArgumentError, match=r"the allocator gave uint8 \[1\]"):
        build(experts("awq"), allocator=lambda size: np.empty(1, np.uint8))


def test_progress_and_the_log(caplog):
    steps = []
    with caplog.at_level(logging.INFO, "moe_runtime"):
        layer = moe.Checkpoint(folder("awq")).load(0, threads=2, progress=lambda *step: steps.append(step))
    assert steps == sorted(steps) and steps[-1] == (layer.plan.stored_bytes,) * 2
    assert any("cpu" in record.message and record.name == "moe_runtime" for record in caplog.records)


# ---- Bad input ----

WORDS, SCALES = torch.zeros(4, 64, 24, dtype=torch.int32), torch.ones(4, 64, 6)
SQUARE = torch.zeros(4, 32, 32)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Matrix.compressed_tensors(WORDS, SCALES[:3], group_size=32), r"\[3, 64, 6\].*imply \[4, 64, 6\]"),
        (lambda: Matrix.compressed_tensors(WORDS, SCALES[..., :2]), "give group_size or block"),
        (lambda: Matrix.compressed_tensors(WORDS, SCALES.int()), "weight_scale is int32"),
        (lambda: Matrix.compressed_tensors(WORDS, SCALES, WORDS), "weight_zero_point has shape"),
        (lambda: Matrix.compressed_tensors(WORDS, SCALES, None, WORDS[:, 0]), "a group for 192 columns"),
        (lambda: Matrix.compressed_tensors(WORDS, SCALES, bits=7), "bits is 7"),
        (lambda: Matrix.compressed_tensors(WORDS, SCALES, bits=3), "bits is 3 and cols is None"),
        (lambda: Matrix.compressed_tensors(WORDS, SCALES, cols=200), "weight has shape"),
        (lambda: Matrix.gptq(WORDS.long(), SCALES), "qweight is int64"),
        (lambda: Matrix.fp8(SQUARE.to(torch.float8_e4m3fnuz), SCALES), "must be fp8_e4m3"),
        (lambda: Matrix.fp8(SQUARE.to(FP8), torch.ones(4), inputs="mxfp8", input_scale=1), "no stored scale"),
        (lambda: Matrix.plain(SQUARE, bias=torch.ones(4, 31)), "bias has shape"),
        (lambda: Matrix.plain(SQUARE[:0]), "no size may be 0"),
        (lambda: Matrix.plain(SQUARE[:, :31]).split(), "rows are odd"),
        (lambda: build([Matrix.fp8(SQUARE.to(FP8), torch.ones(4, 2))] * 3), "must be split"),
        (lambda: build([Matrix.modelopt(SQUARE.to(FP8), torch.ones(4), input_scale=[1, 2, 3])] * 3), "one for each"),
        (lambda: build([SQUARE, SQUARE, SQUARE[:, :16]]), "down projection.*has 16 rows"),
        (lambda: build([SQUARE] * 3, router=moe.Router(SQUARE[0])), "router.*has 32 rows"),
        (lambda: build([SQUARE] * 3, routing=moe.Routing()), "there is no router"),
        (lambda: build([SQUARE] * 3, activation=moe.Activation(limit=0)), "must be positive"),
        (lambda: build([SQUARE] * 3, top_k=2**32 + 1), "top_k is 4294967297"),
        (lambda: build([SQUARE] * 3, num_ids=8), "needs mutable=True"),
        (lambda: run_every_expert(build([SQUARE] * 3, max_tokens=4)), "max_tokens is 4"),
    ],
)
def test_bad_weights_are_named(make, words):
    with pytest.raises(moe.ArgumentError, match=words):
        make()


def test_a_matrix_follows_its_tensor_to_new_memory_but_not_to_a_new_shape():
    weight = torch.zeros(8, 8)
    matrix = Matrix.plain(weight)
    weight.data = torch.eye(8)
    assert torch.equal(dequantize(matrix), torch.eye(8))
    weight.data = torch.empty(0)
    with pytest.raises(moe.ArgumentError, match=r"has become f32 \[0\]"):
        dequantize(matrix)
