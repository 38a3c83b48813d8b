"""Expert caches: on a GPU if PyTorch finds one, and otherwise on the emulated one, whose memory is the host's."""

# mypy: allow-untyped-defs

import ctypes
import pickle
from pathlib import Path

import moe_runtime as moe
import numpy as np
import pytest
import torch
from support import assert_close, example, folder

ON_GPU = torch.cuda.is_available()
NAME = "ct-int4-group"
OPTIONS = {"device": "cuda", "dtype": "bf16"}
DEVICE_TYPE_OFFSET, CUDA = 8, 2  # in a DLTensor


class Emulated:
    """A host tensor that says it is on the GPU."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, **_):
        capsule = self.tensor.__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(address + DEVICE_TYPE_OFFSET).value = CUDA
        return capsule


@pytest.fixture(autouse=True)
def run(monkeypatch):
    def on_gpu(layer, input, **routing):
        routing = {name: tensor.cuda() for name, tensor in routing.items()}
        return layer.run(input.cuda(), torch.empty_like(input).cuda(), **routing).cpu()

    def emulated(layer, input, **routing):
        output, workspace = torch.empty_like(input), torch.empty(layer.workspace_bytes(len(input)), dtype=torch.uint8)
        routing = {name: Emulated(tensor) for name, tensor in routing.items()}
        layer.run(Emulated(input), Emulated(output), workspace=Emulated(workspace), **routing)
        ctypes.CDLL(str(plugin)).emulated_synchronize()
        return output

    if ON_GPU:
        return on_gpu
    cpu = next(backend.path for backend in moe.backends() if backend.name == "cpu")
    plugin = Path(cpu).parents[2] / "tests/backends/emulators/cache/plugins/emulated.so"
    if not plugin.exists():
        pytest.skip("there is no GPU, and the emulated one is not built")
    monkeypatch.setenv("MOE_PLUGIN_PATH", str(plugin.parent))
    return emulated


def experts(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(32, 128, 128, generator=generator).bfloat16() / 11 for _ in range(3)]


def tokens(count):
    ids = torch.rand(count, 32).topk(4).indices.int()
    return torch.randn(count, 128).bfloat16(), {"expert_ids": ids, "expert_weights": torch.rand(count, 4)}


@pytest.mark.parametrize("by_plans", [False, True])
def test_layers_share_a_cache(run, by_plans):
    options = OPTIONS | {"top_k": 4, "quantize": "int4-g32"}
    cache = moe.ExpertCache("50%", [moe.Layer.probe(*experts(0), **options)] * 2 if by_plans else 2)
    estimate = cache.info() if by_plans else None
    cached = [moe.Layer.from_weights(*experts(seed), expert_cache=cache, **options) for seed in range(2)]
    resident = [moe.Layer.from_weights(*experts(seed), **options) for seed in range(2)]
    assert estimate in (None, cache.info())
    for count in 300, 1, 1, 5, 1, 1:
        for ours, theirs in zip(cached, resident, strict=True):
            input, routing = tokens(count)
            assert_close(run(ours, input, **routing), run(theirs, input, **routing))
    info = cache.info()
    assert cached[0].expert_cache is cache and resident[0].expert_cache is None
    assert info.experts == 64 and 0 < info.resident_experts <= 32 and info.device_bytes <= info.expert_bytes / 2
    assert 0 < info.hit_rate < 1 and info.fetched_bytes > 0
    with pytest.raises(moe.ArgumentError, match="fewer layers"):
        moe.Layer.from_weights(*experts(2), expert_cache=cache, **options)


@pytest.mark.parametrize("size", [0, "0", np.int64(1000), "10%"])
def test_a_size_is_for_a_whole_checkpoint(run, size):
    checkpoint = moe.Checkpoint(folder(NAME))
    layer = checkpoint.load(0, expert_cache=size, **OPTIONS)
    input, expected = example(NAME, torch.bfloat16)
    assert_close(run(layer, input), expected)
    info = layer.expert_cache.info()
    assert info.experts == layer.num_experts * len(checkpoint.moe_layers)
    assert info.host_bytes > 0 and info.hit_rate == 0
    cache = layer.expert_cache
    del layer
    assert checkpoint.load(checkpoint.moe_layers[-1], expert_cache=size, **OPTIONS).expert_cache is cache


def test_a_cached_layer_can_change(run):
    ours = moe.Layer.from_weights(*experts(0), top_k=4, mutable=True, expert_cache="70%", **OPTIONS)
    input, routing = tokens(300)
    run(ours, input, **routing)
    ours.set_weights(*experts(1))
    theirs = moe.Layer.from_weights(*experts(1), top_k=4, **OPTIONS)
    assert_close(run(ours, input, **routing), run(theirs, input, **routing))
    with pytest.raises(moe.ArgumentError, match="no slots of its own"):
        ours.slot_arrays()


def test_what_makes_no_sense_is_refused():
    weights = experts(0)
    for size in "lots", "8", -1, 0.25, True:
        with pytest.raises(moe.ArgumentError, match=r"8GiB.*25%.*auto"):
            moe.Layer.from_weights(*weights, top_k=4, expert_cache=size, **OPTIONS)
    with pytest.raises(moe.UnsupportedError, match="is for a GPU"):
        moe.Layer.from_weights(*weights, top_k=4, expert_cache="25%")
    with pytest.raises(moe.ArgumentError, match="no experts"):
        moe.Linear.from_weights(weights[0][0], expert_cache="25%", **OPTIONS)
    with pytest.raises(moe.OutOfMemoryError, match=r"rest of the model 1 TiB, but only .* is free"):
        moe.Layer.from_weights(*weights, top_k=4, expert_cache=moe.ExpertCache("25%", reserve_bytes=2**40), **OPTIONS)
    plan = moe.Layer.probe(*weights, top_k=4, **OPTIONS)
    assert pickle.loads(pickle.dumps(plan)) == plan
    with pytest.raises(moe.ArgumentError, match=r"results of Layer\.probe"):
        moe.ExpertCache("25%", [pickle.loads(pickle.dumps(plan))])


@pytest.mark.skipif(not ON_GPU, reason="PyTorch finds no GPU")
def test_pytorch_captures_decode_and_prefill(run):
    ours = moe.Layer.from_weights(*experts(0), top_k=4, expert_cache="60%", **OPTIONS)
    theirs = moe.Layer.from_weights(*experts(0), top_k=4, **OPTIONS)
    for count in 400, 1, 8:
        input, routing = tokens(count)
        static, static_routing = input.cuda(), {name: tensor.cuda() for name, tensor in routing.items()}
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ours.run(static, static, **static_routing)
        for _ in range(5):
            input, routing = tokens(count)
            static.copy_(input)
            for name, tensor in routing.items():
                static_routing[name].copy_(tensor)
            graph.replay()
            assert_close(static.cpu(), run(theirs, input, **routing))
    assert ours.expert_cache.info().computed_misses > 0
