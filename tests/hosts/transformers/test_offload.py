"""Models whose experts go to an expert cache."""

# mypy: allow-untyped-defs

import gc
from types import SimpleNamespace

import moe_runtime as moe
import pytest
import tiny
import torch
from moe_runtime.transformers import _offload, from_pretrained
from support import assert_close
from tiny import logits, theirs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
# A whole model in f16, whose every step rounds. With all the experts picked, no rounding can change a token's choice.
TOLERANCE = 2e-2
SIZES = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 2048, "num_experts_per_tok": 4}
GIB = 2**30


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    return tiny.save("qwen3_moe", tmp_path_factory.mktemp("offload"), **SIZES)


def caches(model):
    return [layer.mlp.layer.expert_cache for layer in model.model.layers]


@pytest.mark.parametrize(
    ("keywords", "experts", "rest", "expected"),
    [
        ({"device_map": "auto"}, 30, 2, "auto"),
        ({"device_map": "auto"}, 10, 2, None),
        ({"device_map": "auto"}, 30, 20, None),
        ({"device_map": "auto", "expert_cache": None}, 30, 2, None),
        ({"device_map": {"": 0}}, 30, 2, None),
        ({"device_map": "auto", "max_memory": {0: "8GiB", "cpu": "64GiB"}}, 10, 2, 6 * GIB),
        ({"device_map": "auto", "max_memory": {0: "8GiB", "cpu": "8GiB"}}, 10, 2, None),
        ({"device_map": "auto"}, 100, 2, None),
        ({"device_map": "cuda", "expert_cache": "25%"}, 1, 1, "25%"),
    ],
)
def test_only_a_model_that_would_not_fit_gets_a_cache_unasked(monkeypatch, keywords, experts, rest, expected):
    answers = {"is_available": True, "device_count": 1, "mem_get_info": (16 * GIB, 16 * GIB)}
    for name, answer in (answers | {"memory_reserved": 0, "memory_allocated": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    def info_on_a_host_of_64_gib():
        if experts > 64:
            raise moe.OutOfMemoryError
        return SimpleNamespace(host_bytes=experts * GIB)

    monkeypatch.setattr(
        _offload,
        "ExpertCache",
        type("Cache", (), {"__init__": lambda *_: None, "info": staticmethod(info_on_a_host_of_64_gib)}),
    )
    offload = _offload.Offload(dict(keywords))
    offload.decide(experts * GIB, rest * GIB, lambda _: [])
    assert (offload._size_on(torch.device("cuda", 0), 1) if offload.is_on else None) == expected


def test_a_cache_needs_a_gpu(source):
    with pytest.raises(moe.ArgumentError, match="device_map puts none there"):
        from_pretrained(source, expert_cache="25%")


@needs_gpu
@pytest.mark.parametrize("keywords", [{}, {"disable_mmap": True}], ids=["blocks", "experts"])
def test_a_size_gives_all_layers_one_cache(source, keywords):
    model = from_pretrained(source, device_map="cuda", dtype=torch.float16, expert_cache="0", **keywords)
    assert_close(logits(model), logits(theirs(source)), TOLERANCE)
    assert model.generate(tiny.TOKENS.cuda(), min_new_tokens=4, max_new_tokens=4).shape == (1, 16)
    (cache,) = {module.layer.expert_cache for module in model.modules() if isinstance(module, moe.torch.MoE)}
    assert cache.info().experts == 8 and cache.info().computed_misses > 0
    with pytest.raises(moe.UnsupportedError, match="cannot"):
        model.bfloat16()


@needs_gpu
def test_a_model_with_a_cache_can_go_to_the_cpu_but_not_return(source):
    model = from_pretrained(source, device_map="cuda", dtype=torch.float16, expert_cache="0").cpu()
    assert_close(logits(model), logits(theirs(source)), TOLERANCE)
    gc.collect()
    with pytest.raises(moe.UnsupportedError, match="nor return from the CPU"):
        model.cuda()


@needs_gpu
def test_a_cache_keeps_to_the_limit_on_host_memory(source):
    with pytest.raises(moe.OutOfMemoryError, match="max_memory allows"):
        from_pretrained(
            source, device_map="cuda", dtype=torch.float16, expert_cache=0, max_memory={0: "8GiB", "cpu": "1MiB"}
        )


@needs_gpu
def test_an_automatic_device_map_takes_a_cache_only_if_it_must(source):
    assert caches(from_pretrained(source, device_map="auto", dtype=torch.float16)) == [None, None]
    model = from_pretrained(source, device_map="auto", dtype=torch.float16, max_memory={0: "8MiB", "cpu": "8GiB"})
    first, second = caches(model)
    assert first is second and first.info().resident_experts < first.info().experts
    assert {parameter.device.type for parameter in model.parameters()} == {"cuda"}
    assert_close(logits(model), logits(theirs(source)), TOLERANCE)
