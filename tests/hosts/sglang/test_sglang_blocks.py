"""The plugin in SGLang's own MoE blocks, on checkpoints that each format's producer wrote."""

import importlib.metadata
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import moe_runtime
import moe_runtime.sglang
import pytest
import sglang_ranks
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang_blocks import TOLERANCE, Fixture, error

EXPERTS, ROUTER = "(experts;", "(router and experts;"
TAKEN = {
    **dict.fromkeys(("qwen2-moe", "qwen3-moe", "qwen3-next", "qwen3.5-moe", "qwen3.5-moe-stacked"), ROUTER),
    **dict.fromkeys(("qwen3-vl-moe-transposed", "mixtral", "granitemoe", "olmoe-f16", "gpt-oss"), ROUTER),
    **dict.fromkeys(("deepseek-v2", "deepseek-v3", "glm4-moe", "glm4-moe-lite", "minimax-m2"), EXPERTS),
    **dict.fromkeys(("hunyuan-moe", "ernie4.5-moe", "fp8-block", "fp8-block-ue8m0", "modelopt-nvfp4"), EXPERTS),
    **dict.fromkeys(("ct-fp8-block", "ct-fp8-channel", "ct-fp8-tensor", "ct-mxfp4", "ct-nvfp4"), ROUTER),
    **dict.fromkeys(("ct-int4-group", "ct-int4-channel", "ct-int8-channel", "gpt-oss-mxfp4"), ROUTER),
    **dict.fromkeys(("awq", "gptq-v1", "gptq-desc-act", "gptq-int8-channel"), ROUTER),
    **dict.fromkeys(("modelopt-fp8", "modelopt-mxfp8", "quark-fp8-channel", "quark-fp8-tensor"), ROUTER),
}
UPDATED = ["qwen3-moe", "deepseek-v3", "gpt-oss", "gpt-oss-mxfp4", "fp8-block", "ct-fp8-tensor", "modelopt-fp8"]
UPDATED += ["modelopt-nvfp4", "ct-int4-group", "gptq-v1", "awq"]


def assert_right(fixture):
    runs = fixture.block.runs
    assert error(fixture.run(), fixture.expected) <= TOLERANCE
    assert fixture.block.runs == runs + 1


def assert_left(reason, name="granitemoe", **arguments):
    fixture = Fixture(name, load=False, **arguments)
    assert fixture.block is None and len(fixture.log) == 1
    assert "MoE layers to SGLang" in fixture.log[0] and reason in fixture.log[0]
    return fixture


def rolled(weights, pattern):
    """Other valid weights: the rows of each matching tensor, moved along by one."""
    matches = {name: tensor for name, tensor in weights.items() if pattern in name and tensor.numel() > 2}
    assert matches
    return {name: torch.cat([tensor[1:], tensor[:1]]) for name, tensor in matches.items()}


def started_with(name, weights):
    fixture = Fixture(name, load=False)
    fixture.weights |= weights
    fixture.load()
    return fixture


def test_two_ranks(tmp_path):
    """It comes first, because it forks."""
    assert sglang_ranks.exit_codes(tmp_path) == [0, 0]


@pytest.mark.parametrize("name", TAKEN)
def test_fixture(name):
    fixture = Fixture(name)
    assert len(fixture.log) == 1 and f"MoE layers {TAKEN[name]}" in fixture.log[0]
    assert_right(fixture)
    assert not [name for name, weight in fixture.layer.named_parameters() if name.startswith("w") and weight.numel()]


def test_fp8_by_tensor():
    """SGLang reads these under the names that ModelOpt gives them, and not under those of transformers."""
    quantization = {"quant_method": "fp8", "activation_scheme": "static"}
    fixture = Fixture("modelopt-fp8", config={"quantization_config": quantization})
    assert type(fixture.layer.weight_load_method).__name__ == "Fp8MoEMethod"
    assert_right(fixture)


def test_no_tokens():
    fixture = Fixture("qwen3-moe")
    assert fixture.run(fixture.input[:0]).shape == (0, fixture.input.shape[1]) and fixture.block.runs == 1


@pytest.mark.parametrize(("name", "module"), [("deepseek-v3", "deepseek_v2"), ("glm4-moe", "glm4_moe")])
def test_on_a_gpu_the_experts_apply_the_routers_scaling(name, module):
    with mock.patch("moe_runtime.sglang._experts.is_cuda", lambda: True):
        fixture = Fixture(name)
    assert fixture.layer.quant_method.scaling != 1
    block = type(fixture.module)
    # Only the block's own code is told that it is on a GPU.
    as_on_a_gpu = vars(sys.modules[f"sglang.srt.models.{module}"]) | {"_is_cuda": True}
    forward = type(block.forward_normal)(
        block.forward_normal.__code__, as_on_a_gpu, None, block.forward_normal.__defaults__
    )
    with mock.patch.object(block, "forward_normal", forward):
        assert_right(fixture)


def test_a_shared_expert_that_sglang_has_made_a_routed_one():
    fixture = Fixture("deepseek-v3", enforce_shared_experts_fusion=True)
    assert fixture.layer.num_fused_shared_experts == 1
    assert_right(fixture)


@pytest.mark.parametrize("name", UPDATED)
def test_update(name):
    fixture = Fixture(name)
    # gpt-oss stacks its experts, so moving its router's rows too would change nothing.
    other = {name: tensor for name, tensor in rolled(fixture.weights, "").items() if ".router." not in name}
    layer, before = fixture.block.layer, fixture.run()
    fixture.update(fixture.weights | other)
    after = fixture.run()
    fixture.update(dict(reversed(fixture.weights.items())))
    assert torch.equal(fixture.run(), before) and fixture.block.layer is layer
    assert torch.equal(after, started_with(name, other).run()) and error(after, before) > 0.5


@pytest.mark.parametrize("pattern", ["mlp.gate.", ".experts."])
def test_partial_update(pattern):
    fixture = Fixture("qwen3-moe")
    changes = rolled(fixture.weights, pattern)
    fixture.update(changes)
    after = fixture.run()
    assert torch.equal(after, started_with("qwen3-moe", changes).run()) and error(after, fixture.expected) > 0.5


def test_what_cannot_reach_the_packed_weights_is_refused():
    fixture = Fixture("qwen3-moe")
    for pattern in ".experts.", "mlp.gate.":
        with pytest.raises(moe_runtime.UnsupportedError, match="call begin_weight_update first"):
            fixture.deliver(rolled(fixture.weights, pattern))
    for pattern in ".experts.1.", "up_proj":
        with pytest.raises(moe_runtime.UnsupportedError, match="must bring all of them"):
            fixture.update(rolled(fixture.weights, pattern))
    assert "moe-runtime" in weight_updater._direct_weight_update_error(fixture.model)
    assert_right(fixture)


@pytest.mark.parametrize("name", ["ct-int4-group", "modelopt-fp8", "ct-nvfp4"])
def test_load_balancing_moves_experts(name):
    fixture = Fixture(name, settings={"enable_eplb": True})
    assert EXPERTS in fixture.log[0]
    before = fixture.run()
    assert error(before, fixture.expected) <= TOLERANCE
    for weights in fixture.module.get_moe_weights():
        weights.copy_(weights.roll(1, 0))
    assert error(fixture.run(), before) > 0.5
    # SGLang maps the ids with a state that only its engine has, so the router's rows move instead.
    fixture.module.gate.weight.copy_(fixture.module.gate.weight.roll(1, 0))
    assert error(fixture.run(), fixture.expected) <= TOLERANCE


@pytest.mark.parametrize("name", ["qwen3-moe", "gptq-desc-act", "modelopt-fp8", "ct-nvfp4", "gpt-oss-mxfp4"])
def test_dummy_weights(name):
    fixture = Fixture(name, load_format="dummy")
    assert fixture.run().isfinite().all() and fixture.block.runs == 1
    fixture.update(fixture.weights)
    assert_right(fixture)


def test_deterministic_inference_asks_for_batch_invariance():
    with mock.patch.object(moe_runtime.Layer, "from_weights", wraps=moe_runtime.Layer.from_weights) as made:
        assert_right(Fixture("granitemoe", settings={"enable_deterministic_inference": True}))
    assert made.call_args.kwargs["batch_invariant"] is True


def test_nothing_is_taken_unasked(monkeypatch):
    monkeypatch.delenv("MOE_BACKEND")
    fixture = assert_left("set MOE_BACKEND")
    fixture.load()
    assert error(fixture.run(), fixture.expected) <= TOLERANCE


@pytest.mark.parametrize(
    "settings",
    [
        {"enable_lora": True},
        {"enable_memory_saver": True},
        {"enable_torch_compile": True},
        {"cpu_offload_gb": 1},
        {"weight_cache_mode": "client"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_need_sglangs_kernels(settings):
    assert_left("--" + next(iter(settings)).replace("_", "-"), settings=settings)


def test_other_things_that_are_left():
    assert_left("--moe-runner-backend triton", moe_runner_backend="triton")
    assert_left("--load-format sharded_state", load_format="sharded_state")
    assert_left("has not been tested with SGLang's Llama4ForCausalLM", "llama4-text")
    assert_left("does not read these weights", "ct-int8-group-asymmetric")
    assert_left("form of the activation", "deepseek-v3", config={"swiglu_limit": 10})
    with mock.patch("moe_runtime.sglang._model.get_moe_runner_backend", lambda: MoeRunnerBackend.FLASHINFER_TRTLLM):
        assert_left("arranged this model for its flashinfer_trtllm kernels")


def test_a_runner_that_sglang_chose_itself_does_not_pad_the_experts():
    """It chooses Marlin for gpt-oss on Hopper."""
    with mock.patch("sglang.srt.layers.moe.utils.resolve_moe_runner_backend", lambda name: MoeRunnerBackend.MARLIN):
        fixture = Fixture("gpt-oss-mxfp4")
    assert runtime_context.get_flags().moe.runner_backend.is_marlin()
    assert_right(fixture)


def test_a_forced_backend_that_refuses_is_an_error(monkeypatch):
    monkeypatch.setattr(moe_runtime.Layer, "probe", lambda **_: SimpleNamespace(refusal="not this format"))
    with pytest.raises(moe_runtime.UnsupportedError, match=r"MOE_BACKEND=cpu cannot run .*: not this format"):
        Fixture("granitemoe")


def test_an_unknown_version(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.1.0")
    loader = SimpleNamespace(_initialize_model=print)
    with mock.patch.object(moe_runtime.sglang.logger, "warning") as warning:
        moe_runtime.sglang._watch_loader(loader)
    assert loader._initialize_model is print and "9.1.0" in str(warning.call_args)


def test_an_expert_cache_is_refused(monkeypatch):
    monkeypatch.setenv("MOE_EXPERT_CACHE", "8GiB")
    with pytest.raises(moe_runtime.UnsupportedError, match="no expert cache under SGLang"):
        Fixture("mixtral")


def test_registering_imports_neither_sglang_nor_torch():
    code = "import sys, moe_runtime.sglang as s; s.register(); assert not {'sglang', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
