"""The module and the custom op, on the CPU."""

import gc

import moe_runtime as moe
import pytest
import torch
from moe_runtime.torch import MoE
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
