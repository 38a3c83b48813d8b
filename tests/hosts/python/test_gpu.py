"""Streams, graphs and compilation, which only a GPU can show."""

import moe_runtime as moe
import pytest
import torch
from moe_runtime.torch import MoE
from support import assert_close, example, folder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
NAME = "ct-int4-group"


@pytest.fixture(scope="module")
def module():
    layer = moe.Checkpoint(folder(NAME)).load(0, device="cuda")
    assert (layer.backend, layer.device) == ("cuda_marlin", "cuda:0")
    return MoE(layer)


@pytest.fixture
def case():
    return example(NAME, torch.bfloat16, "cuda")


def test_work_is_queued_on_the_current_stream(module, case):
    input, expected = case
    late, stream = torch.zeros_like(input), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        module(late)
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        late.copy_(input)
        output = module(late)
    assert not stream.query()
    stream.synchronize()
    assert_close(output, expected)


def test_a_graph_replays_with_new_tokens_after_a_larger_batch(module, case):
    input, expected = case
    static, graph = torch.zeros_like(input), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(static)
    assert_close(module(input.repeat(512, 1))[-8:], expected)
    torch.cuda.empty_cache()
    static.copy_(input)
    graph.replay()
    assert_close(output, expected)


def test_the_workspace_is_pytorchs_memory_and_goes_back(module, case):
    input = case[0].repeat(64, 1)
    output = torch.empty_like(input)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    module.layer.run(input, output)
    assert torch.cuda.max_memory_allocated() - before >= module.layer.workspace_bytes(len(input)) > 0
    assert torch.cuda.memory_allocated() == before


def test_compiled_with_the_compilers_own_graphs(module, case):
    input, expected = case
    compiled = torch.compile(lambda x: module(-x), mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for shift in range(4):
            assert_close(compiled(-input.roll(shift, 0)), expected.roll(shift, 0))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_another_librarys_tensors_bring_their_stream_and_workspace(module, case):
    cupy = pytest.importorskip("cupy")
    layer = moe.Checkpoint(folder(NAME)).load(0, device="cuda", dtype="f16")
    input = cupy.asarray(case[0].half().cpu().numpy())
    output, workspace = cupy.empty_like(input), cupy.empty(layer.workspace_bytes(8), cupy.uint8)
    with pytest.raises(moe.ArgumentError, match="workspace must be given"):
        layer.run(input, output, stream=0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        layer.run(input, output, stream=stream.ptr, workspace=workspace)
        assert_close(output.get(), case[1].cpu())
    assert_close(layer.run(input, cupy.empty_like(input), workspace=workspace).get(), case[1].cpu())


def test_a_tensor_on_the_cpu_is_refused(module, case):
    for input in case[0].cpu(), case[0].half().cpu().numpy():
        with pytest.raises(moe.ArgumentError, match="input is on cpu; it must be on cuda:0"):
            module.layer.run(input, case[0])


def test_a_transformers_model_puts_its_blocks_on_the_gpu(case):
    from moe_runtime.transformers import from_pretrained

    model = from_pretrained(folder(NAME), device_map="cuda")
    assert model.model.layers[0].mlp.layer.backend == "cuda_marlin"
    assert_close(model.model.layers[0].mlp(case[0]), case[1])
    assert model.generate(torch.tensor([[3, 4]], device="cuda"), min_new_tokens=4, max_new_tokens=4).shape == (1, 6)


def test_experts_interface_runs_on_the_gpu():
    import moe_runtime.transformers  # noqa: F401
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder("mixtral"), device_map="cuda")
    block, input = model.model.layers[0].mlp, example("mixtral", torch.bfloat16, "cuda")[0][None]
    model.set_experts_implementation("moe_runtime")
    with torch.no_grad():
        assert_close(block(input)[0], example("mixtral", device="cuda")[1])
    assert block.experts._moe_runtime[1].layer.backend == "cuda_marlin"
