"""The plugin in vLLM's own MoE blocks, on checkpoints that each format's producer wrote."""

import importlib.metadata
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import moe_runtime
import moe_runtime.vllm
import pytest
import torch
import vllm
from blocks import DEVICE, TOLERANCE, Fixture, error
from engine_environment import HERE, ON_GPU
from moe_runtime._engines.policy import Declined, check_gain
from moe_runtime._engines.schemes import fp8_scheme, read_stack
from vllm import envs
from vllm.config import LoadConfig, LoRAConfig
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

VERSION = vllm.__version__[:4]
EXPERTS, ROUTER, WHOLE = "(experts;", "(router and experts;", "(router, experts and shared expert;"
# vLLM 0.36 runs these families with transformers' blocks, which route.
ROUTER_IN_0_26, WHOLE_IN_0_26 = (ROUTER, WHOLE) if VERSION == "0.26" else (EXPERTS, EXPERTS)

TAKEN = {
    **dict.fromkeys(("qwen3-moe", "qwen3-moe-stacked", "mixtral", "granitemoe", "minimax-m2"), ROUTER),
    **dict.fromkeys(("deepseek-v2", "deepseek-v2-greedy", "deepseek-v3"), WHOLE),
    **dict.fromkeys(("qwen3-next", "qwen3.5-moe", "fp8-block", "modelopt-nvfp4"), WHOLE),
    **dict.fromkeys(("gpt-oss", "gpt-oss-mxfp4", "fp8-block-ue8m0", "awq", "gptq-v1", "gptq-int8-channel"), ROUTER),
    **dict.fromkeys(("ct-fp8-block", "ct-fp8-channel", "ct-fp8-tensor", "ct-mxfp4", "ct-mxfp8", "ct-nvfp4"), ROUTER),
    **dict.fromkeys(("ct-int4-group", "ct-int4-channel", "ct-int8-group-asymmetric"), ROUTER),
    **dict.fromkeys(("modelopt-fp8", "modelopt-mxfp8", "quark-fp8-channel", "quark-fp8-tensor"), ROUTER),
    **dict.fromkeys(("ct-int8-channel", "olmoe-f16"), ROUTER_IN_0_26),
    **dict.fromkeys(("qwen2-moe", "ct-int4-asymmetric"), WHOLE_IN_0_26),
    "quark-mxfp4-bf16-shared": ROUTER,
    "llama4-text": EXPERTS,
    # What only one of the releases reads, or builds in the way that we know.
    **{
        "0.26": {"gptq-desc-act": ROUTER, "glm4-moe": EXPERTS},
        "0.36": {"quark-int4-group": ROUTER, "glm4-moe": WHOLE, "nemotron-h": EXPERTS, "nemotron-h-latent": EXPERTS},
    }[VERSION],
}
RELOADED = ["qwen3-moe", "deepseek-v3", "qwen3-next", "fp8-block", "modelopt-nvfp4", "modelopt-fp8", "ct-int4-group"]
RELOADED += ["gptq-v1", "awq", "gpt-oss-mxfp4"]


def assert_right(fixture):
    runs = fixture.block.runs
    assert error(fixture.run(), fixture.expected) <= fixture.tolerance()
    assert fixture.block.runs == runs + 1


def rolled(weights, pattern):
    """Other valid weights: the rows of each matching tensor, moved along by one."""
    matches = {name: tensor for name, tensor in weights.items() if pattern in name and tensor.numel() > 2}
    assert matches
    return {name: torch.cat([tensor[1:], tensor[:1]]) for name, tensor in matches.items()}


@pytest.mark.parametrize("name", TAKEN)
def test_fixture(name):
    fixture = Fixture(name)
    assert len(fixture.log) == 1 and f"runs 1 MoE layers {TAKEN[name]}" in fixture.log[0]
    assert_right(fixture)
    kept = fixture.runner.routed_experts.named_parameters()
    assert not [name for name, parameter in kept if name.startswith("w") and parameter.numel()]


@pytest.mark.skipif(VERSION != "0.26", reason="later releases refuse activation order")
def test_orders_that_vllm_would_mix_up_are_refused():
    with pytest.raises(moe_runtime.UnsupportedError, match="gate and up differ in order"):
        Fixture("ct-int4-actorder")


@pytest.mark.skipif(VERSION == "0.26", reason="that release does not load them")
def test_biases_that_only_the_checkpoint_has():
    fixture = Fixture("gptq-v1", load=False)
    downs = [name for name in fixture.weights if name.endswith("down_proj.scales")]
    fixture.weights |= {name.replace("scales", "bias"): torch.full(fixture.input.shape[1:], 8.0) for name in downs}
    fixture.load()
    added = fixture.run().float().cpu() - fixture.expected
    assert added.min() > 2 and added.std(1).max() < 0.1


def test_every_expert_gets_the_largest_input_scale():
    tensors = {"weight": torch.zeros(2, 4, 4, dtype=torch.float8_e4m3fn), "weight_scale": torch.ones(2)}
    with mock.patch.object(moe_runtime.Matrix, "fp8") as made:
        read_stack(fp8_scheme(None, static=True), tensors | {"input_scale": torch.tensor([0.0, 0.5])})
    assert made.call_args.kwargs["input_scale"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", ["ct-int4-group", "awq", "fp8-block"])
def test_dense_projection(name, monkeypatch):
    fixture = Fixture(name, load=False)
    assert f"{1 if 'fp8' in name else 2} dense projections" in fixture.log[0]
    layer = fixture.model.model.layers[0].self_attn.o_proj
    for parameter in layer.parameters():
        if parameter.dtype is torch.int32:
            parameter.data.random_(0, 2**31)
        else:
            parameter.data.copy_(torch.rand(parameter.shape) / 16)
    if name == "fp8-block":
        scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
        dense = layer.weight.float() * scales[: len(layer.weight), : layer.weight.shape[1]]
    linear = moe_runtime.Linear.from_weights(layer.quant_method.matrix(layer), dtype=fixture.input.dtype, device=DEVICE)
    layer.quant_method.process_weights_after_loading(layer)
    x = torch.randn(3, linear.input_size, dtype=fixture.input.dtype, device=DEVICE)
    expected = linear.run(x, x.new_empty(3, linear.output_size))
    assert name != "fp8-block" or error(expected, x.float() @ dense.T) <= TOLERANCE
    assert expected.any() and torch.equal(layer(x)[0], expected) and layer.quant_method.dense.runs == 1
    assert not any(parameter.numel() for parameter in layer.parameters())
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x)[0], expected)


@pytest.mark.parametrize("name", RELOADED)
def test_reload(name):
    fixture = Fixture(name)
    layer, before = fixture.block.layer, fixture.run()
    other = fixture.weights | {k: v for k, v in rolled(fixture.weights, "").items() if "router.weight" not in k}
    started = Fixture(name, load=False)
    started.weights = other
    started.load()

    fixture.reload(other)
    assert torch.equal(fixture.run(), started.run()) and error(fixture.run(), before) > 0.5
    # Sleep at level 2 leaves nothing of the weights.
    for memory in [*layer.memory, *fixture.block.slots()]:
        memory.fill_(0xFF)
    fixture.reload(dict(reversed(fixture.weights.items())))
    assert torch.equal(fixture.run(), before) and fixture.block.layer is layer


@pytest.mark.parametrize("pattern", ["mlp.gate.", ".experts.", "e_score_correction_bias"])
def test_partial_reload(pattern):
    fixture, started = Fixture("deepseek-v3"), Fixture("deepseek-v3", load=False)
    changes = rolled(fixture.weights, pattern)
    started.weights |= changes
    started.load()
    fixture.reload(changes)
    assert torch.equal(fixture.run(), started.run()) and error(fixture.run(), fixture.expected) > 5 * TOLERANCE


def test_what_cannot_reach_the_packed_weights_is_refused(tmp_path):
    fixture = Fixture("qwen3-next")
    for pattern in ".experts.", "mlp.gate.", "shared_expert.", "shared_expert_gate":
        with pytest.raises(moe_runtime.UnsupportedError, match="use vLLM's reload_weights"):
            fixture.model.load_weights(rolled(fixture.weights, pattern).items())
    with pytest.raises(moe_runtime.UnsupportedError, match="sharded state"):
        ShardedStateLoader.save_model(fixture.model, str(tmp_path))
    with pytest.raises(moe_runtime.UnsupportedError, match="must bring all of them"):
        fixture.reload(rolled(fixture.weights, "shared_expert."))
    assert_right(fixture)


@pytest.mark.parametrize("name", ["ct-int4-group", "modelopt-fp8", "ct-nvfp4"])
def test_load_balancing_moves_experts(name):
    fixture = Fixture(name, config_changes={"parallel_config": {"enable_eplb": True}})
    assert EXPERTS in fixture.log[0] and fixture.runner.eplb_state is not None
    router, count = fixture.runner.router, fixture.runner.moe_config.num_experts
    physical = torch.arange(count, device=DEVICE)
    # vLLM maps ids only on a GPU, with a state that needs several ranks.
    router._validate_eplb_state, router._apply_eplb_mapping = lambda: None, lambda ids: physical[ids]
    assert_right(fixture)
    before = fixture.run()

    for weights in fixture.runner.get_expert_weights():
        assert weights.ndim == 2 and len(weights) == count and weights.is_contiguous()
        weights.copy_(weights.roll(1, 0))
    assert error(fixture.run(), before) > 0.5
    physical = physical.roll(-1)
    assert error(fixture.run(), before) <= TOLERANCE / 10


@pytest.mark.parametrize("name", ["qwen3-next", "fp8-block", "modelopt-nvfp4", "ct-nvfp4", "ct-mxfp4", "gptq-v1"])
def test_dummy_weights(name):
    fixture = Fixture(name, load_format="dummy", load=False)
    for parameter in fixture.module.parameters():  # the worst that uninitialized memory can hold
        parameter.data.view(-1).view(torch.uint8).fill_(0xFE)
    fixture.load()
    assert fixture.run().isfinite().all() and fixture.block.runs == 1


def test_batch_invariance():
    with (
        mock.patch.object(moe_runtime.Layer, "from_weights", wraps=moe_runtime.Layer.from_weights) as made,
        mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"),
    ):
        fixture = Fixture("ct-int4-group")
    assert made.call_args.kwargs["batch_invariant"]
    assert torch.equal(fixture.run(fixture.input[:1]), fixture.run(fixture.input.repeat(40, 1))[:1])


def test_a_compiled_graph_names_no_layer_of_ours(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    fixture, graphs = Fixture("qwen3-next"), []
    expected = fixture.run()
    fixture.module = torch.compile(
        fixture.module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert torch.equal(fixture.run(), expected) and fixture.block.runs == 2
    assert "vllm.moe_forward(" in graphs[0].code and "moe_runtime" not in graphs[0].code


def test_the_compile_cache_tells_models_apart():
    def key():
        return envs.compile_factors()["MOE_RUNTIME_LAYERS"]

    keys = []
    for name in "qwen3-moe", "qwen3-moe", "ct-int4-group":
        envs.environment_variables.pop("MOE_RUNTIME_LAYERS", None)
        Fixture(name, load=False)
        keys.append(key())
    assert keys[0] == keys[1] != keys[2]


# ---- What is left to vLLM ----


def assert_left(reason, **arguments):
    # vLLM may have no kernel for so small a layer.
    chooser = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend"
    with mock.patch(chooser, return_value=(None, None)) as chosen:
        fixture = Fixture("mixtral", load=False, **arguments)
    assert fixture.block is None and chosen.called
    assert len(fixture.log) == 1 and "leaves 1 MoE layers to vLLM" in fixture.log[0] and reason in fixture.log[0]


@pytest.mark.skipif(ON_GPU, reason="it is about a machine with no measured gain")
def test_unmeasured_hardware_needs_asking(monkeypatch):
    monkeypatch.delenv("MOE_BACKEND")
    assert_left("set MOE_BACKEND=cpu")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"config_changes": {"": {"lora_config": LoRAConfig()}}}, "--enable-lora"),
        ({"config_changes": {"load_config": {"load_format": "sharded_state"}}}, "--load-format sharded_state"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
    ],
)
def test_settings_that_need_vllms_kernels(arguments, reason):
    assert_left(reason, **arguments)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"": {"lora_config": LoRAConfig()}}, "--enable-lora"),
        ({"parallel_config": {"enable_eplb": True}}, "--enable-eplb"),
        ({"model_config": {"enable_sleep_mode": True}}, "--enable-sleep-mode"),
    ],
)
def test_an_expert_cache_that_cannot_be_had_is_an_error(monkeypatch, changes, reason):
    monkeypatch.setenv("MOE_EXPERT_CACHE", "25%")
    with pytest.raises(moe_runtime.UnsupportedError, match=f"MOE_EXPERT_CACHE=25%: {reason}"):
        Fixture("mixtral", load=False, config_changes=changes)


def test_a_senseless_cache_size_is_an_error_before_loading(monkeypatch):
    monkeypatch.setenv("MOE_EXPERT_CACHE", "lots")
    with pytest.raises(
        moe_runtime.Error, match=r"MOE_EXPERT_CACHE=lots: .*8GiB" if ON_GPU else "MOE_EXPERT_CACHE=lots: "
    ):
        Fixture("mixtral", load=False)


def test_an_automatic_cache_leaves_room_for_vllm(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=16 << 30))
    fixture, cache = Fixture("mixtral", load=False), sys.modules["moe_runtime.vllm._cache"]
    model, config = fixture.model, fixture.config
    config.cache_config.kv_cache_memory_bytes = None

    def kv_bytes(length, sequences):
        config.model_config.max_model_len, config.scheduler_config.max_num_seqs = length, sequences
        return cache._kv_cache_bytes(model, config)

    text, head = config.model_config.hf_text_config, config.model_config.get_head_size()
    layers = text.num_hidden_layers
    assert kv_bytes(2000, 1) - kv_bytes(1000, 1) == 1000 * layers * 2 * text.num_key_value_heads * head * 2
    recurrent = mock.Mock(cache.MambaBase, get_state_shape=lambda: [(64, 64)], get_state_dtype=lambda: [torch.float32])
    monkeypatch.setattr(model, "modules", lambda: [recurrent])
    assert kv_bytes(1, 256) == 256 * layers * 64 * 64 * 4
    assert cache._kv_cache_bytes(model, config) + 2**30 < cache._reserve_bytes(model, config, DEVICE) < 4 << 30


def test_a_draft_model_gets_no_cache(monkeypatch):
    monkeypatch.setenv("MOE_EXPERT_CACHE", "8GiB")
    target, draft = object(), object()
    config = SimpleNamespace(speculative_config=SimpleNamespace(draft_model_config=draft, target_model_config=target))
    size_for = importlib.import_module("moe_runtime.vllm._cache").size_for
    assert (size_for(target, config), size_for(draft, config)) == ("8GiB", "")


def test_a_cache_reaches_rays_workers_and_refuses_other_loaders(monkeypatch):
    monkeypatch.setenv("MOE_EXPERT_CACHE", "8GiB")
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "MINE_")
    watched = {}
    monkeypatch.setattr(moe_runtime.vllm, "after_import", watched.__setitem__)
    moe_runtime.vllm.register.__wrapped__()
    assert os.environ["VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"] == "MINE_,MOE_"

    loaders = sys.modules["vllm.model_executor.model_loader"]
    with mock.patch.object(moe_runtime.vllm, "rebind") as rebind:
        watched[loaders.__name__](loaders)
    stock, ours = rebind.call_args.args[1]["get_model_loader"]
    assert type(ours(LoadConfig())) is type(stock(LoadConfig()))
    with (
        mock.patch.object(loaders.DefaultModelLoader, "load_model", create=True),
        pytest.raises(moe_runtime.UnsupportedError, match="MOE_EXPERT_CACHE=8GiB: --load-format auto"),
    ):
        ours(LoadConfig())


def test_what_would_fail_later_is_left(monkeypatch):
    monkeypatch.setattr("moe_runtime.vllm._model.check_device", lambda device: None)
    monkeypatch.delenv("MOE_BACKEND", raising=False)
    assert_left("may update these weights in place", worker_extension_cls="worker.Extension")
    monkeypatch.setattr("moe_runtime.vllm._model._room_for_a_layer", lambda *_: 1000)
    assert_left("room for the experts twice")
    monkeypatch.setattr("moe_runtime.vllm._experts._sketch", mock.Mock(side_effect=ValueError("an odd shape")))
    assert_left("an odd shape")


def test_a_refusing_probe(monkeypatch):
    monkeypatch.setattr(moe_runtime.Layer, "probe", lambda **_: SimpleNamespace(refusal="no plugin\nis installed"))
    monkeypatch.setattr("moe_runtime.vllm._model.check_device", lambda device: None)
    monkeypatch.delenv("MOE_BACKEND", raising=False)
    assert_left("no plugin is installed")


def test_fp8_is_not_taken_to_run_in_16_bits(monkeypatch):
    plan = SimpleNamespace(backend="cuda_marlin", parts=[SimpleNamespace(quantizes_inputs=False, verdicts={})])
    check_gain(plan, None)
    monkeypatch.delenv("MOE_BACKEND", raising=False)
    with pytest.raises(Declined, match="cuda_fp8 does not take them"):
        check_gain(plan, "fp8-g128")


def test_a_forced_backend_that_refuses_is_an_error(monkeypatch):
    monkeypatch.setattr(moe_runtime.Layer, "probe", lambda **_: SimpleNamespace(refusal="not this format"))
    monkeypatch.setenv("MOE_BACKEND", "cpu")
    with pytest.raises(moe_runtime.UnsupportedError, match=r"MOE_BACKEND=cpu cannot run .*: not this format"):
        Fixture("mixtral", load=False)


def test_an_unknown_version(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.99.1")
    loader = SimpleNamespace(initialize_model=print)
    with mock.patch.object(moe_runtime.vllm.logger, "warning") as warning:
        moe_runtime.vllm._watch_loader(loader)
    assert loader.initialize_model is print and warning.call_count == 1 and "0.99.1" in str(warning.call_args)
    monkeypatch.setenv("MOE_EXPERT_CACHE", "8GiB")
    with pytest.raises(moe_runtime.UnsupportedError, match="cannot follow MOE_EXPERT_CACHE"):
        moe_runtime.vllm._watch_loader(loader)


def test_a_dense_model_is_not_looked_at():
    loader = SimpleNamespace(initialize_model=lambda config, **_: "model")
    moe_runtime.vllm._watch_loader(loader)
    assert loader.initialize_model(SimpleNamespace(model_config=SimpleNamespace(is_moe=False))) == "model"


def test_registering_imports_nothing_that_is_slow():
    code = "import sys, moe_runtime.vllm as plugin; plugin.register(); assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(ON_GPU, reason="it would need four GPUs")
def test_four_ranks():
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, HERE / "four_ranks.py"], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0 and result.stdout.count("passed: ") == 20, (
        result.stdout[-2000:] + result.stderr[-4000:]
    )
