"""The module and the custom op, on the CPU."""

import gc
import os
import shutil

import moe_runtime as moe
import pytest
import torch
from moe_runtime.torch import Linear, MoE
from support import assert_close, example, folder
from torch._dynamo.testing import CompileCounterWithBackend

NAME = "deepseek-v3"


def load(**options):
    return MoE(moe.Checkpoint(folder(NAME)).load(1, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_module_takes_any_shape_and_strides(dtype):
    input, expected = example(NAME, dtype)
    module = load(dtype=dtype)
    assert module.layer.backend == "cpu"
    assert_close(module(input.view(2, 4, -1).transpose(0, 1)), expected.view(2, 4, -1).transpose(0, 1))
    assert_close(module(input[3]), expected[3])


def test_routing_may_be_in_pytorchs_usual_types():
    module, input = load(), example(NAME, torch.bfloat16)[0]
    ids, weights = torch.randint(4, (8, module.layer.top_k)), torch.rand(8, module.layer.top_k).bfloat16()
    expected = module.layer.run(input, torch.empty_like(input), expert_ids=ids.int(), expert_weights=weights.float())
    assert torch.equal(module(input, ids, weights), expected)
    assert not torch.equal(module(input), expected)


def test_the_op_keeps_pytorchs_rules_and_misses_a_freed_layer():
    module, input = load(), example(NAME, torch.bfloat16)[0]
    handle = module.layer.handle
    torch.library.opcheck(torch.ops.moe_runtime.run.default, (input.T.contiguous().T, handle))
    del module
    gc.collect()
    with pytest.raises(moe.ArgumentError, match="no layer has the handle"):
        torch.ops.moe_runtime.run(input, handle)


def test_one_compiled_graph_serves_every_token_count():
    module, input = load(), example(NAME, torch.bfloat16)[0]
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
    for tokens in 8, 3, 5:
        assert torch.equal(compiled(input[:tokens].clone()), module(input[:tokens]))
    assert counter.frame_count == 1
    assert "moe_runtime.run" in counter.graphs[0].code


def test_modules_that_are_compiled_one_by_one_each_run_their_own_layer():
    torch._dynamo.reset()
    input, counter = example(NAME, torch.bfloat16)[0], CompileCounterWithBackend("aot_eager")
    for module in [load(ep=(rank % 2, 2)) for rank in range(12)]:
        assert torch.equal(torch.compile(module, backend=counter, fullgraph=True)(input), module(input))
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_refused_only_when_it_is_asked_for(compiled):
    input, expected = example(NAME)
    module = load(dtype="f32")
    output = (torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module)(
        input.requires_grad_()
    )
    assert_close(output, expected)
    with pytest.raises(moe.UnsupportedError, match="no backward pass"):
        output.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_of_the_routing_is_refused_too(compiled):
    module, input = load(dtype="f32"), example(NAME)[0]
    function = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    weights, logits = torch.rand(8, 3, requires_grad=True), torch.rand(8, 9, requires_grad=True)
    for output in function(input, torch.randint(9, (8, 3)), weights), function(input, logits=logits):
        with pytest.raises(moe.UnsupportedError, match="no backward pass"):
            output.sum().backward()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_linear_module_and_its_op(backend):
    weight, bias, input = torch.randn(24, 40), torch.randn(24), torch.randn(40, 2, 3).permute(1, 2, 0)
    module = Linear(moe.Linear.from_weights(moe.Matrix.plain(weight, bias=bias)))
    assert module.linear.backend == "cpu"
    function = torch.compile(module, backend=backend, fullgraph=True) if backend else module
    assert_close(function(input), input @ weight.T + bias)
    with pytest.raises(moe.UnsupportedError, match="no backward pass"):
        function(input.clone().requires_grad_()).sum().backward()
    torch.library.opcheck(torch.ops.moe_runtime.linear.default, (input, module.linear.handle, 24))
    with pytest.raises(moe.ArgumentError, match="that of a Linear, and not of a Layer"):
        torch.ops.moe_runtime.run(input, module.linear.handle)


def test_converting_a_module_loads_its_layer_again(tmp_path):
    copy = shutil.copytree(folder(NAME), tmp_path / "model")
    model = torch.nn.Sequential(MoE(moe.Checkpoint(copy).load(1, backend="reference", ep=(1, 2))))
    layer, input = model[0].layer, example(NAME)[0]
    assert model.to("cpu", torch.bfloat16).share_memory()[0].layer is layer
    expected = load(dtype="f32", backend="reference", ep=(1, 2))(input)
    assert torch.equal(model.float()(input), expected)
    assert torch.equal(model(input.clone().requires_grad_()), expected)  # through the op, by the new handle

    os.utime(copy / "model.safetensors", (0, 0))
    with pytest.raises(moe.FileError, match=r"model\.safetensors has changed"):
        model.half()
    assert torch.equal(model(input), expected)


def test_a_module_that_cannot_be_loaded_again_refuses_to_move():
    stack = torch.zeros(2, 8, 8, dtype=torch.bfloat16)
    own, linear = MoE(moe.Layer.from_weights(None, stack, stack, top_k=1)), Linear(moe.Linear.from_weights(stack[0]))
    for module in own, linear, load(mutable=True):
        assert module.cpu().bfloat16() is module
        with pytest.raises(moe.UnsupportedError, match=r"cannot become torch\.float32 on cpu"):
            module.float()
    with pytest.raises(moe.ArgumentError, match="device is 'meta'"):
        load().to("meta")
