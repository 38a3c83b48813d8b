"""The package without PyTorch's help: checkpoints, DLPack tensors and errors."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import moe_runtime as moe
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import assert_close, example, folder

NAME = "ct-int4-group"


@pytest.fixture(scope="module")
def layer():
    return moe.Checkpoint(folder(NAME)).load(0, dtype=np.float32)


def run(layer, input, **routing):
    return layer.run(input, np.full(input.shape, np.nan, np.float32), **routing)


class OldProducer:
    """Speaks DLPack as it was before 1.0."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_a_checkpoint_and_its_layer_describe_themselves(layer):
    checkpoint = moe.Checkpoint(folder(NAME))
    assert (checkpoint.model_type, checkpoint.dtype) == ("qwen3_moe", "bf16")
    assert (checkpoint.quant_method, checkpoint.moe_layers) == ("compressed-tensors", (0,))
    assert repr(layer) == "Layer(hidden_size=256, num_experts=4, top_k=2, dtype='f32', device='cpu', backend='cpu')"
    assert 4 * 3 * 256 * 128 // 2 < layer.resident_bytes < 4 * 3 * 256 * 128
    assert [b.name for b in moe.backends() if b.platform == "cpu" and not b.refusal] == ["cpu", "reference"]


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray, OldProducer])
def test_any_tensor_is_used_in_place_and_then_let_go(layer, wrap):
    input, expected = example(NAME)
    input, output = input.numpy().reshape(2, 4, -1), np.zeros((2, 4, 256), np.float32)
    references = sys.getrefcount(input), sys.getrefcount(output)
    layer.run(wrap(input), wrap(output))
    assert (sys.getrefcount(input), sys.getrefcount(output)) == references
    assert_close(output.reshape(8, -1), expected)


def test_routing_comes_from_the_router_from_logits_or_from_ids(layer):
    input, expected = example(NAME)
    logits = input @ load_file(folder(NAME) / "model.safetensors")["model.layers.0.mlp.gate.weight"].float().T
    ids, weights = torch.empty(8, 2, dtype=torch.int32), torch.empty(8, 2)
    layer.route(input, ids, weights)
    assert torch.equal(ids.long(), logits.topk(2).indices)
    assert_close(run(layer, input, expert_ids=ids, expert_weights=2 * weights), 2 * expected)

    layer.route(input, ids, weights, logits=-logits)
    assert torch.equal(ids.long(), (-logits).topk(2).indices)
    assert (run(layer, input, logits=-logits) == run(layer, input, expert_ids=ids, expert_weights=weights)).all()


def test_no_tokens_and_a_workspace_of_the_callers(layer):
    assert run(layer, np.empty((0, 256), np.float32)).shape == (0, 256)
    input, expected = example(NAME)
    workspace = torch.zeros(layer.workspace_bytes(8), dtype=torch.uint8)
    assert_close(run(layer, input, workspace=workspace), expected)
    assert workspace.any()


def test_threads_share_a_layer(layer):
    inputs = [example(NAME)[0] * scale for scale in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda input: run(layer, input), inputs))
    assert all((output == run(layer, input)).all() for input, output in zip(inputs, outputs, strict=True))


@pytest.mark.parametrize("gated", [True, False])
def test_weights_from_memory_may_have_any_strides(gated):
    torch.manual_seed(0)
    gate, up = torch.randn(3, 32, 2 * 48).mT.chunk(2, 1)
    down, input = torch.randn(3, 32, 48), torch.randn(5, 32)
    ids, weights = torch.randint(3, (5, 1), dtype=torch.int32), torch.rand(5, 1)
    layer = moe.Layer.from_weights(gate.numpy() if gated else None, up, down, top_k=1, activation="gelu")
    chosen, column, gelu = ids[:, 0], input[..., None], torch.nn.functional.gelu
    inner = gelu(gate[chosen] @ column) * (up[chosen] @ column) if gated else gelu(up[chosen] @ column)
    assert_close(run(layer, input, expert_ids=ids, expert_weights=weights), weights * (down[chosen] @ inner)[..., 0])


def test_quantizing_at_load_gives_the_commands_bits(tmp_path):
    model, result = folder("qwen2-moe"), tmp_path / "out.safetensors"
    options = ["--layer=1", "--platform=cpu", "--quantize=int4-g32", f"--input={model}/io.safetensors"]
    subprocess.run([sys.executable, "-m", "moe_runtime", "run", model, *options, f"--output={result}"], check=True)
    (expected,) = load_file(result).values()
    input, checkpoint = example("qwen2-moe")[0], moe.Checkpoint(model)
    output = checkpoint.load(1, dtype="f32", quantize="int4-g32").run(input, torch.empty_like(input))
    assert torch.equal(output, expected)
    assert not torch.equal(output, checkpoint.load(1, dtype="f32").run(input, torch.empty_like(input)))


def test_a_layer_is_shared_by_copies_and_is_not_pickled(layer):
    assert copy.deepcopy(layer) is layer
    with pytest.raises(TypeError, match="load it from its checkpoint"):
        pickle.dumps(layer)


IDS, WEIGHTS = torch.zeros(8, 2, dtype=torch.int32), torch.zeros(8, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"input": np.zeros((8, 256))}, "input is f64; it must be f32"),
        ({"input": torch.zeros(8, 255)}, r"input has shape \[8, 255\]; it must hold 8 rows of 256"),
        ({"input": torch.zeros(())}, r"input has shape \[\]"),
        ({"input": torch.zeros(256, 8).T}, "input is not contiguous"),
        ({"input": torch.zeros(1, 256).expand(2**33, 256)}, "8589934592 tokens; the most is"),
        ({"input": torch.zeros(8 * 256 + 1)[1:].view(8, 256)}, "aligned to 16 bytes"),
        ({"output": torch.zeros(7, 256)}, "output has shape"),
        ({"output": np.frombuffer(bytes(8 * 256 * 4), np.float32).reshape(8, 256)}, "output is read-only"),
        ({"expert_ids": IDS}, "given together"),
        ({"expert_ids": IDS.long(), "expert_weights": WEIGHTS}, "expert_ids is int64; it must be int32"),
        ({"expert_ids": IDS, "expert_weights": WEIGHTS[:4]}, "expert_weights has shape"),
        ({"expert_ids": IDS, "expert_weights": WEIGHTS, "logits": torch.zeros(8, 4)}, "exclude each other"),
        ({"logits": torch.zeros(8, 5)}, "8 rows of 4"),
        ({"workspace": torch.zeros(4)}, "workspace_bytes is 16"),
        ({"stream": 0}, "the layer is on the CPU"),
    ],
)
def test_a_wrong_tensor_is_named(layer, arguments, words):
    with pytest.raises(moe.ArgumentError, match=words):
        layer.run(**{"input": torch.zeros(8, 256), "output": torch.zeros(8, 256)} | arguments)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"layer": 1}, moe.ArgumentError, "layer 1"),
        ({"layer": 2**32}, moe.ArgumentError, "one of moe_layers"),
        ({"backend": "nonesuch"}, moe.ArgumentError, "nonesuch.*reference"),
        ({"backend": "marlin"}, moe.UnsupportedError, "cuda_marlin"),
        ({"quantize": "int3"}, moe.ArgumentError, "int4-g128"),
        ({"quantize": "mxfp4"}, moe.ArgumentError, "already quantized, as int4-g128"),
        ({"dtype": torch.float64}, moe.ArgumentError, "bf16, f16 or f32"),
        ({"device": "mps"}, moe.ArgumentError, "device is 'mps'"),
        ({"device": "cuda:99"}, moe.DeviceError, "(?i)cuda|NVIDIA"),
        ({"tp": (0, 0)}, moe.ArgumentError, "rank < size"),
        ({"threads": 0}, moe.ArgumentError, "at least 1"),
        ({"keep_inputs": True, "int8_inputs": True}, moe.ArgumentError, "contradicts"),
        ({"quantise": "mxfp4"}, TypeError, "quantise"),
    ],
)
def test_a_wrong_option_carries_its_reason(options, kind, words):
    with pytest.raises(kind, match=words):
        moe.Checkpoint(folder(NAME)).load(**{"layer": 0} | options)


def test_what_is_no_tensor_or_no_stack_is_refused(layer):
    with pytest.raises(TypeError, match=r"input must be a DLPack tensor, not .*list"):
        layer.run([0.0] * 256, torch.zeros(256))
    up = torch.zeros(3, 16, 32)
    for down, words in (up[0], "down must be"), (up.mT[:2], "down has 2 experts"), (up, "down"):
        with pytest.raises(moe.Error, match=words):
            moe.Layer.from_weights(None, up, down, top_k=1)


def test_a_bad_file_is_named_whatever_its_bytes(tmp_path):
    model = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(moe.FileError, match="caf"):
        moe.Checkpoint(model)
    shutil.copytree(folder(NAME), model)
    os.truncate(model / "model.safetensors", 5000)
    assert moe.Checkpoint(model).folder == model
    with pytest.raises(moe.FormatError, match=r"model\.safetensors"):
        moe.Checkpoint(model).load(0)


def test_falling_back_on_the_reference_is_told(tmp_path):
    """A copy of the library finds only the plugins beside it."""
    reference = next(Path(backend.path) for backend in moe.backends() if backend.name == "reference" and backend.path)
    shutil.copy(reference.parents[1] / "libmoe.so.1", tmp_path)
    (tmp_path / "moe").mkdir()
    shutil.copy(reference, tmp_path / "moe")
    code = f"import moe_runtime; print(moe_runtime.Checkpoint({str(folder(NAME))!r}).load(0).backend)"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "reference\n"
    assert "slow reference backend" in done.stderr and "there is no cpu.so" in done.stderr


def test_a_variant_and_a_config_of_the_callers(tmp_path):
    config, (input, expected) = json.loads((folder(NAME) / "config.json").read_text()), example(NAME)
    shutil.copy(folder(NAME) / "model.safetensors", tmp_path / "model.v2.safetensors")
    for given in config, json.dumps(config):
        assert_close(run(moe.Checkpoint(tmp_path, "v2", given).load(0, dtype="f32"), input), expected)
    assert moe.Checkpoint(folder(NAME), config=config | {"num_experts_per_tok": 3}).load(0).top_k == 3
    with pytest.raises(moe.FileError, match="v3"):
        moe.Checkpoint(folder(NAME), variant="v3").load(0)


def test_a_checkpoint_is_probed_with_or_without_its_weights(layer, tmp_path):
    shutil.copy(folder(NAME) / "config.json", tmp_path)
    for path in folder(NAME), tmp_path:
        assert moe.Checkpoint(path).probe(0, dtype="f32") == layer.plan
    assert [part.kind for part in layer.plan.parts] == ["experts", "router"]
    assert moe.Checkpoint(tmp_path).probe(0, ep=(0, 2)).parts[0].num_experts == 2


def test_the_environment_is_read_for_each_layer(layer, monkeypatch):
    monkeypatch.setenv("MOE_BACKEND", "reference")
    assert (layer.backend, moe.Checkpoint(folder(NAME)).load(0).backend) == ("cpu", "reference")


def test_another_process_has_other_handles():
    code = f"import moe_runtime; print(moe_runtime.Checkpoint({str(folder(NAME))!r}).load(0).handle)"
    assert len({subprocess.check_output([sys.executable, "-c", code]) for _ in range(2)}) == 2
