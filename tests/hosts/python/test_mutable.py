"""Layers that change."""

import contextlib
import copy
import functools
import gc
import itertools
import os
import signal
import threading
import time
import weakref

import moe_runtime as moe
import numpy as np
import pytest
import torch
from layouts import LAYOUTS, block_tensors, experts, run_every_expert
from support import assert_close, example, folder


def build(matrices, **options):
    return moe.Layer.from_weights(*matrices, **{"top_k": 2, "dtype": "f32", "mutable": True} | options)


def plain(count=4, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(count, *shape, generator=random) for shape in [(64, 96), (64, 96), (96, 64)]]


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_expert_is_replaced_by_a_matrix_of_each_layout(name):
    stacks = experts(name)
    layer = build(stacks, keep_inputs=True)
    assert layer.backend == "cpu"
    before = run_every_expert(layer)
    layer.set_expert(1, *(stack[0] for stack in stacks))
    expected = build(
        [[stack[0 if e == 1 else e] for e in range(layer.num_experts)] for stack in stacks], keep_inputs=True
    )
    assert torch.equal(run_every_expert(layer), run_every_expert(expected))
    assert not torch.equal(run_every_expert(layer), before)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("quantize", [None, "int4-g32", "nvfp4"])
def test_plain_tensors_are_rounded_as_at_load(backend, quantize):
    weights, new = plain(), plain(seed=1)
    layer = build(weights, quantize=quantize, backend=backend)
    layer.set_expert(np.int64(3), *(each[0].numpy() for each in new))
    for old, each in zip(weights, new, strict=True):
        old[3] = each[0]
    assert torch.equal(run_every_expert(layer), run_every_expert(build(weights, quantize=quantize, backend=backend)))


@pytest.mark.parametrize("name", ["ct-int4-group", "awq", "gptq-desc-act", "fp8-block"])
def test_a_checkpoints_layer_takes_plain_tensors(name):
    stacks = experts(name)
    new = [torch.randn(stack.shape[1:]) for stack in stacks]
    layer = moe.Checkpoint(folder(name)).load(moe.Checkpoint(folder(name)).moe_layers[0], dtype="f32", mutable=True)
    layer.set_expert(0, *new)
    input = torch.randn(8, layer.hidden_size)
    routing = {"expert_ids": torch.zeros(8, 2, dtype=torch.int32), "expert_weights": torch.full((8, 2), 0.5)}
    expected = (torch.nn.functional.silu(input @ new[0].T) * (input @ new[1].T)) @ new[2].T
    # Three matrices in 4 bits, each about a tenth off.
    assert_close(layer.run(input, torch.empty_like(input), **routing), expected, 0.25)


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor, lambda map: torch.tensor(map, dtype=torch.int8)])
def test_a_map_may_permute_repeat_and_skip(wrap):
    weights, map = plain(), [2, 2, -1, 0]
    layer = build(weights)
    assert layer.num_ids == 4
    layer.set_expert_map(wrap(map))
    expected = [each[map] * torch.tensor([1, 1, 0, 1])[:, None, None] for each in weights]
    assert_close(run_every_expert(layer), run_every_expert(build(expected, num_ids=0)))


def test_ranks_with_fewer_experts_than_top_k_add_up_under_one_router():
    weights, router, input = plain(8), moe.Router(torch.randn(8, 96)), torch.randn(16, 96)
    total = torch.zeros_like(input)
    for rank in range(4):
        layer = build([each[rank::4] for each in weights], top_k=3, num_ids=8, router=router)
        layer.set_expert_map([id // 4 if id % 4 == rank else -1 for id in range(8)])
        total += layer.run(input, torch.empty_like(input), logits=input @ router.weight.T if rank else None)
    assert_close(total, build(weights, top_k=3, router=router, mutable=False).run(input, torch.empty_like(input)))


def test_new_weights_keep_the_map():
    layer = build(plain(seed=1))
    layer.set_expert_map([3, 2, 1, 0])
    layer.set_weights(*plain())
    assert_close(run_every_expert(layer), run_every_expert(build([each.flip(0) for each in plain()])))


def test_the_router_is_replaced():
    tensors, (input, expected) = block_tensors("qwen2-moe"), example("qwen2-moe")
    router, shared_weight = tensors["gate.weight"], tensors["shared_expert_gate.weight"]
    layer = moe.Checkpoint(folder("qwen2-moe")).load(1, dtype="f32", mutable=True)
    layer.set_router(-router, shared_weight=shared_weight[0])
    ids, weights = torch.empty(8, 2, dtype=torch.int32), torch.empty(8, 2)
    layer.route(input, ids, weights)
    assert torch.equal(ids.long(), (-input @ router.float().T).topk(2).indices)
    with pytest.raises(moe.ArgumentError, match="shared_weight is missing"):
        layer.set_router(router)
    with pytest.raises(moe.ArgumentError, match="choice_bias is given, but the layer has none"):
        layer.set_router(router, choice_bias=torch.zeros(5), shared_weight=shared_weight)
    layer.set_router(router, shared_weight=shared_weight)
    assert_close(layer.run(input, torch.empty_like(input)), expected)


@pytest.mark.parametrize(
    "take", [torch.from_dlpack, np.from_dlpack, lambda array: torch.from_dlpack(array.__dlpack__())]
)
def test_a_slot_is_copied_to_another_rank(take):
    stacks = experts("ct-int4-group")
    first, second = (build(stacks, ep=(rank, 2)) for rank in range(2))
    arrays = list(zip(first.slot_arrays(), second.slot_arrays(), strict=True))
    assert arrays and all(tuple(take(ours).shape) == ours.shape and ours.shape[0] == 2 for ours, _ in arrays)
    for ours, theirs in arrays:
        take(ours)[0] = take(theirs)[1]
    expected = build([[stack[e] for e in (3, 1, 2, 3)] for stack in stacks], ep=(0, 2))
    assert torch.equal(run_every_expert(first), run_every_expert(expected))


def test_a_slot_tensor_keeps_the_memory_and_then_lets_it_go():
    layer = build(plain(), allocator=lambda size: torch.empty(size, dtype=torch.uint8))
    blocks, array = [weakref.ref(block) for block in layer.memory], layer.slot_arrays()[0]
    tensor = torch.from_dlpack(array)
    array.__dlpack__(max_version=(1, 0))  # one that nobody takes
    del layer, array
    gc.collect()
    assert blocks and all(block() is not None for block in blocks) and tensor.any()
    del tensor
    assert all(block() is None for block in blocks)


def test_a_run_on_another_thread_sees_a_change_whole():
    versions = plain(), plain(seed=1)
    outputs = [run_every_expert(build(weights)) for weights in versions]
    layer, done, seen = build(versions[0]), threading.Event(), []

    def run():
        while not done.is_set():
            seen.append(run_every_expert(layer))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        for turn in range(200):
            layer.set_weights(*versions[turn % 2])
    finally:
        done.set()
        thread.join()
    assert seen and all(any(torch.equal(each, output) for output in outputs) for each in seen)


GATE, UP, DOWN = (each[0] for each in plain(seed=1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda layer: layer.set_expert(4, GATE, UP, DOWN), "index is 4"),
        (lambda layer: layer.set_expert(-1, GATE, UP, DOWN), "index is -1"),
        (lambda layer: layer.set_expert(3, GATE, UP, DOWN), "rank"),
        (lambda layer: layer.set_expert(0, GATE, UP, DOWN.T), "down projection.*64 rows"),
        (lambda layer: layer.set_expert(0, GATE, UP, DOWN.double()), "down is f64"),
        (lambda layer: layer.set_expert(0, GATE, UP, DOWN[None]), "down must be one matrix"),
        (lambda layer: layer.set_expert(0, GATE, UP, experts("awq")[2][0]), "is int4-g32 asymmetric"),
        (lambda layer: layer.set_expert(0, None, UP, DOWN), "gate is missing"),
        (lambda layer: layer.set_expert(0, GATE, UP, moe.Matrix.plain(DOWN, bias=DOWN[:, 0])), "has biases"),
        (lambda layer: layer.set_expert(0, GATE, UP, DOWN * torch.nan), "finite"),
        (lambda layer: layer.set_expert_map([1, 0, 3]), "map has 3 ids"),
        (lambda layer: layer.set_expert_map([1, 0, 3, 4]), r"map\[3\] is 4"),
        (lambda layer: layer.set_expert_map(torch.tensor([1, 0, 3, 2**32])), r"map\[3\] is 4294967296"),
        (lambda layer: layer.set_expert_map([1, 0, 3, -2]), r"map\[3\] is -2"),
        (lambda layer: layer.set_expert_map(torch.zeros(4)), r"map\[0\] is 0.0"),
        (lambda layer: layer.set_router(torch.zeros(4, 96)), "router is given, but the layer has none"),
        (lambda layer: layer.set_weights(*plain(3)), "up has 3 experts"),
        (lambda layer: layer.set_weights(*plain(seed=1), stream=0), "the layer is on the CPU"),
        (lambda layer: layer.slot_arrays(1), "part is 1"),
    ],
)
def test_a_bad_change_is_named_and_changes_nothing(change, words):
    layer = build(plain(), quantize="int4-g32", ep=(0, 2))
    before = run_every_expert(layer)
    with pytest.raises(moe.Error, match=words):
        change(layer)
    assert torch.equal(run_every_expert(layer), before)


def test_only_a_mutable_layer_changes_and_only_an_immutable_one_is_copied():
    fixed = build(plain(), mutable=False)
    for change in lambda: fixed.set_expert(0, GATE, UP, DOWN), lambda: fixed.set_expert_map([0] * 4), fixed.slot_arrays:
        with pytest.raises(moe.ArgumentError, match="mutable=True"):
            change()
    with pytest.raises(moe.ArgumentError, match="has no map"):
        build(plain(), num_ids=0).set_expert_map([0] * 4)
    with pytest.raises(TypeError, match="mutable layer cannot be copied"):
        copy.deepcopy(build(plain()))


def test_a_map_may_be_a_dict_but_not_a_set():
    by_dict, by_list = build(plain()), build(plain())
    by_dict.set_expert_map({3: 0, 2: 1, 0: 1, 1: -1})
    by_list.set_expert_map([1, -1, 1, 0])
    assert torch.equal(run_every_expert(by_dict), run_every_expert(by_list))
    with pytest.raises(moe.ArgumentError, match="keys must be the ids 0 to 3"):
        by_dict.set_expert_map({1: 0, 2: 0, 3: 0, 4: 0})
    with pytest.raises(TypeError, match="no order"):
        by_dict.set_expert_map({0, 1, 2, 3})


def test_a_shared_gate_is_replaced_in_a_layer_without_a_router():
    matrices, weight = [stack[0] for stack in plain(seed=1)], torch.linspace(-1, 1, 96)
    layer, wanted = (build(plain(), shared=moe.SharedExpert(*matrices, x)) for x in (-weight, weight))
    layer.set_router(None, shared_weight=weight)
    assert torch.equal(run_every_expert(layer), run_every_expert(wanted))
    with pytest.raises(TypeError, match="shared must be a SharedExpert, not tuple"):
        build(plain(), shared=tuple(matrices))


def test_an_allocator_must_give_writable_memory():
    with pytest.raises(moe.ArgumentError, match="read-only"):
        build(plain(), allocator=lambda size: np.frombuffer(bytes(size), np.uint8))


def fork_beside(work, in_child):
    """The statuses of children that are forked while another thread keeps at `work`."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        for _ in range(200):
            time.sleep(0.001)
            if not (child := os.fork()):
                status = 1
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(30)
                    status = in_child()
                finally:
                    os._exit(status)
            yield os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        done.set()
        thread.join()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_changes_a_layer_that_another_thread_was_running():
    layer, expert = build(plain(), threads=1), [each.numpy() for each in (GATE, UP, DOWN)]
    input, ids = np.ones((4096, 96), np.float32), np.zeros((4096, 2), np.int32)
    run = functools.partial(layer.run, input, input.copy(), expert_ids=ids, expert_weights=ids.astype(np.float32))
    with contextlib.closing(fork_beside(run, lambda: layer.set_expert(0, *expert) or 0)) as statuses:
        assert all(status == 0 for status in itertools.islice(statuses, 5))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_refuses_a_layer_that_another_thread_was_changing():
    weights, refused = [each.numpy() for each in plain(count=256)], 42
    layer = build(weights, threads=1)
    input, ids = np.ones((1, 96), np.float32), np.zeros((1, 2), np.int32)

    def run():
        try:
            layer.run(input, input.copy(), expert_ids=ids, expert_weights=ids.astype(np.float32))
        except moe.Error as error:
            return refused if "forked while another thread was changing" in str(error) else 1
        return 0

    with contextlib.closing(fork_beside(lambda: layer.set_weights(*weights), run)) as statuses:
        assert next(status for status in statuses if status) == refused
    assert run() == 0
