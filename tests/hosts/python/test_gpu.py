"""Streams, graphs, compilation and device memory, which only a GPU can show."""

import gc

import moe_runtime as moe
import pytest
import torch
from layouts import LAYOUTS, block_tensors, experts, gpt_oss, run_every_expert, stacked_parts
from moe_runtime.torch import Linear, MoE
from support import assert_close, example, folder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
NAME = "ct-int4-group"
MIB = 2**20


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
    compiled = torch.compile(lambda x: module(x), mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for shift in range(4):
            assert_close(compiled(input.roll(shift, 0)), expected.roll(shift, 0))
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


def test_a_run_in_place(module, case):
    input, expected = case
    for tokens in input[:1].clone(), input.clone(), input.repeat(64, 1):
        separate = module(tokens)
        assert torch.equal(module.layer.run(tokens, tokens), separate)
    assert_close(tokens[-8:], expected)


def test_a_module_moves_between_the_cpu_and_the_gpu(case):
    input, expected = case
    module = MoE(moe.Checkpoint(folder(NAME)).load(0)).cuda()
    assert module.layer.backend == "cuda_marlin"
    assert_close(module(input), expected)
    assert_close(module.cpu()(input.cpu()), expected.cpu())


# ---- Weights that are on the GPU already ----


def build(matrices, **options):
    layer = moe.Layer.from_weights(*matrices, **{"top_k": 2, "device": "cuda", "dtype": "bf16"} | options)
    assert layer.backend.startswith(("cuda_", "cutlass_"))
    return layer


@pytest.mark.parametrize("name", LAYOUTS)
def test_weights_on_the_device_give_the_bits_of_weights_on_the_host(name):
    on_host, on_device = experts(name), experts(name, "cuda")
    expected = run_every_expert(build(on_host, mutable=True))
    layer = build(on_device, mutable=True)
    assert torch.equal(run_every_expert(layer), expected)
    # An immutable layer may choose its layout by the values, and so round in another way.
    assert_close(run_every_expert(build(on_device)), expected)

    layer.set_expert(0, *(stack[1] for stack in on_device))
    assert not torch.equal(run_every_expert(layer), expected)
    layer.set_expert(0, *(stack[0] for stack in on_host))
    assert torch.equal(run_every_expert(layer), expected)


def test_a_whole_block_on_the_device():
    layer = moe.Layer.from_weights(**gpt_oss("cuda"), device="cuda")
    input, expected = example("gpt-oss-mxfp4", torch.bfloat16, "cuda")
    assert layer.backend == "cuda_marlin"
    assert_close(MoE(layer)(input), expected)


def test_weights_are_read_after_the_work_that_writes_them():
    expected = run_every_expert(build(experts(NAME, "cuda"), mutable=True))
    parts = stacked_parts(NAME, "cuda")
    late = [each | {"weight_packed": torch.zeros_like(each["weight_packed"])} for each in parts]
    matrices, stream = [LAYOUTS[NAME](each) for each in late], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        for to, each in zip(late, parts, strict=True):
            to["weight_packed"].copy_(each["weight_packed"])
        assert not stream.query()
        layer = build(matrices, mutable=True, allocator=None)
    assert torch.equal(run_every_expert(layer), expected)


def test_a_matrix_on_two_devices_is_refused():
    parts = stacked_parts("awq", "cuda")[0]
    with pytest.raises(moe.ArgumentError, match="scales is on cpu, but qweight is on cuda:0"):
        moe.Linear.from_weights(LAYOUTS["awq"](parts | {"scales": parts["scales"].cpu()})[0], device="cuda")
    with pytest.raises(moe.ArgumentError, match="qweight is on cuda:0; it must be on cpu"):
        moe.Linear.from_weights(LAYOUTS["awq"](parts)[0])


def test_a_linear_op_on_the_device():
    stack, input = experts(NAME, "cuda")[1], example(NAME, torch.bfloat16)[0]
    module = Linear(moe.Linear.from_weights(stack[0], device="cuda", mutable=True))
    assert module.linear.backend == "cuda_marlin"
    for index in 0, 1:
        on_cpu = Linear(moe.Linear.from_weights(experts(NAME)[1][index]))
        assert_close(module(input.cuda()).cpu(), on_cpu(input))
        module.linear.set_weights(stack[1])


def test_an_input_that_is_fp8_already():
    layer = build(experts("fp8-block", "cuda"), input_codes=True)
    judge = moe.Layer.from_weights(*experts("fp8-block"), top_k=2, input_codes=True, quantize_inputs=True)
    random = torch.Generator().manual_seed(0)
    given = {
        "input_codes": torch.randn(5, 256, generator=random).to(torch.float8_e4m3fn),
        "input_scales": (0.5 + torch.rand(2, 5, generator=random)).T,
        "expert_ids": torch.arange(10, dtype=torch.int32).view(5, 2) % layer.num_experts,
        "expert_weights": torch.rand(5, 2, generator=random),
    }
    expected = judge.run(None, torch.empty(5, 256, dtype=torch.bfloat16), **given)
    output = layer.run(None, expected.cuda().zero_(), **{name: each.cuda() for name, each in given.items()})
    # The activation is rounded to FP8 between the two products, and a code may fall either way.
    assert_close(output.cpu(), expected, 5e-2)


# ---- Changes under a graph ----


@pytest.mark.parametrize("tokens", [1, 8, 512])
@pytest.mark.parametrize(("name", "backend"), [(NAME, "cuda_marlin"), ("ct-fp8-block", "cuda_fp8")])
def test_each_change_reaches_the_next_replay_of_a_graph(name, backend, tokens):
    if backend == "cuda_fp8" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("cuda_fp8 needs sm_90")
    stacks, router = experts(name, "cuda"), block_tensors(name)["gate.weight"].cuda()
    count = stacks[0].shape[0]
    # Every token picks every id, so that each change shows even in one token.
    options = {"top_k": count, "mutable": True, "backend": backend}
    layer = build(stacks, router=moe.Router(router), **options)
    input = example(name, torch.bfloat16, "cuda")[0].repeat(64, 1)[:tokens].clone()
    module, graph = MoE(layer), torch.cuda.CUDAGraph()
    seen = [module(input)]
    with torch.cuda.graph(graph):
        output = module(input)

    def check(order, weight):
        fresh = build([[stack[e] for e in order] for stack in stacks], router=moe.Router(weight), **options)
        graph.replay()
        assert_close(output, MoE(fresh)(input))
        assert not torch.equal(output, seen[-1])
        seen.append(output.clone())

    same = list(range(count))
    torch.cuda._sleep(20_000_000)
    graph.replay()
    queued = output.clone()
    layer.set_expert(0, *(stack[1] for stack in stacks))
    assert torch.equal(queued, seen[0])
    check([1, *same[1:]], router)
    layer.set_weights(*stacks, router=moe.Router(router))
    check(same, router)
    layer.set_router(-router)
    check(same, -router)
    layer.set_expert_map(torch.tensor(same[::-1], device="cuda"))
    check(same[::-1], -router)
    for array in map(torch.from_dlpack, layer.slot_arrays()):
        array[0] = array[1]
    check([*same[:0:-1], 1], -router)


# ---- Memory ----


def int4_experts(count, hidden, width):
    def stack(rows, cols):
        words = torch.randint(-(2**31), 2**31 - 1, (count, rows, cols // 8), dtype=torch.int32, device="cuda")
        scales = torch.full((count, rows, cols // 128), 2**-8, dtype=torch.bfloat16, device="cuda")
        return moe.Matrix.compressed_tensors(words, scales)

    return *stack(2 * width, hidden).split(), stack(hidden, width)


def outside_pytorch():
    free, total = torch.cuda.mem_get_info(0)
    return total - free - torch.cuda.memory_reserved(0)


def test_pytorch_counts_the_layer_and_packing_takes_little_beside_it():
    """The layer is larger than the allowance, so a second copy of it would show."""
    allowance, matrices = 256 * MIB, int4_experts(256, 2048, 768)
    build(int4_experts(8, 2048, 768), top_k=8)  # loads the kernels, which takes memory of its own
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, outside = torch.cuda.memory_allocated(), [outside_pytorch()]

    layer = build(matrices, top_k=8, progress=lambda done, total: outside.append(outside_pytorch()))
    assert layer.resident_bytes > 2 * allowance and len(outside) > 1
    counted = torch.cuda.memory_allocated() - before
    # PyTorch does not split off the last MiB or less of a large block.
    assert 0.99 * layer.resident_bytes <= counted <= layer.resident_bytes + len(layer.memory) * MIB
    beside = torch.cuda.max_memory_allocated() - before - counted + max(outside) - outside[0]
    print(f"packing took {beside / MIB:.0f} MiB beside the source and the result")
    assert beside <= allowance
    assert outside_pytorch() - outside[0] < 32 * MIB
    assert run_every_expert(layer).isfinite().all()
    del layer
    assert torch.cuda.memory_allocated() == before

    uncounted = build(matrices, top_k=8, allocator=None)
    assert (uncounted.memory, torch.cuda.memory_allocated()) == ((), before)


def test_a_freed_layers_memory_waits_for_runs_on_other_streams(case):
    input, expected = case
    module, stream = MoE(moe.Checkpoint(folder(NAME)).load(0, device="cuda")), torch.cuda.Stream()
    assert module.layer.memory
    with torch.cuda.stream(stream):
        module(input)
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        output = module(input)
    assert not stream.query()
    del module
    assert stream.query()
    assert_close(output, expected)


def test_a_layer_may_be_freed_during_a_capture(module, case):
    input, expected = case
    other, graph = moe.Checkpoint(folder(NAME)).load(0, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del other
        output = module(input)
    graph.replay()
    assert_close(output, expected)
