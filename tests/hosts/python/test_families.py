"""Blocks with arithmetic of their own, built from a host's own tensors, against transformers' outputs."""

# mypy: allow-untyped-defs

import dataclasses

import moe_runtime as moe
import pytest
import torch
from moe_runtime.torch import MoE
from safetensors.torch import load_file
from support import assert_close, example, folder, token_ids

V4 = moe.Routing(scoring="sqrt_softplus", normalize=True, scaling=1.5, norm_epsilon=1e-20)


def tensors_of(name, block):
    return {key.split(block)[1]: value for key, value in load_file(folder(name) / "model.safetensors").items()}


def gemma():
    stored = tensors_of("gemma4", "layers.0.")
    gate, up = stored["experts.gate_up_proj"].chunk(2, 1)
    scales = {"input_scales": stored["router.scale"], "expert_scales": stored["router.per_expert_scale"]}
    return {"gate": gate, "up": up, "down": stored["experts.down_proj"], "top_k": 2, "activation": "gelu_tanh"} | {
        "router": moe.Router(stored["router.proj.weight"], **scales),
        "routing": moe.Routing(normalize=True, logit_scaling=gate.shape[-1] ** -0.5),
        "input_norm": stored["pre_feedforward_layernorm_2.weight"],
        "input_norm_epsilon": 1e-6,
    }


def deepseek(name):
    stored = tensors_of(name, "ffn.")
    weight, names = stored["gate.weight"], {"gate": "w1", "up": "w3", "down": "w2"}
    matrices = {role: [stored[f"experts.{i}.{x}.weight"] for i in range(len(weight))] for role, x in names.items()}
    shared = moe.SharedExpert(*(stored[f"shared_experts.{x}.weight"] for x in names.values()))
    if name.endswith("by-token"):
        own = {"top_k": 2, "router": moe.Router(weight, token_table=stored["gate.tid2eid"]), "routing": V4}
    else:
        router = moe.Router(weight, choice_bias=stored["gate.bias"], image_bias=stored["gate.bias_vl"])
        own = {"top_k": 3, "router": router}
        own["routing"] = dataclasses.replace(V4, first_image_token=9, num_image_tokens=1)
    return matrices | own | {"shared": shared, "activation": moe.Activation(limit=10)}


def kimi():
    stored = {name.removesuffix(".weight"): tensor for name, tensor in tensors_of("kimi-k3", "moe.").items()}
    names = {"gate": "w1", "up": "w3", "down": "w2"}
    return {role: [stored[f"experts.{i}.{x}"] for i in range(5)] for role, x in names.items()} | {
        "top_k": 3,
        "activation": moe.Activation("situ", gate_cap=1.5, up_cap=2),
        "router": moe.Router(stored["gate"], choice_bias=stored["gate.e_score_correction_bias"]),
        "routing": moe.Routing(scoring="sigmoid", normalize=True, scaling=2.446),
        "shared": moe.SharedExpert(*(stored[f"shared_experts.{role}_proj"] for role in names)),
        "latent": (stored["routed_expert_down_proj"], stored["routed_expert_up_proj"]),
        "sum_norm": stored["routed_expert_norm"],
        "sum_norm_epsilon": 1e-5,
    }


def longcat():
    stored = tensors_of("longcat", "mlp.")
    return {role: [stored[f"experts.{i}.{role}_proj.weight"] for i in range(5)] for role in ("gate", "up", "down")} | {
        "top_k": 3,
        "router": moe.Router(stored["router.classifier.weight"], choice_bias=stored["router.e_score_correction_bias"]),
        "routing": moe.Routing(scaling=6),
        "num_identity_experts": 3,
    }


def arguments_of(name):
    return {"gemma4": gemma, "kimi-k3": kimi, "longcat": longcat}.get(name, lambda: deepseek(name))() | {"dtype": "f32"}


NAMES = ["gemma4", "deepseek-v4-by-token", "deepseek-v4.1", "kimi-k3", "longcat"]


@pytest.mark.parametrize("name", NAMES)
def test_a_block_from_tensors_gives_transformers_output(name):
    layer, (input, expected) = moe.Layer.from_weights(**arguments_of(name)), example(name)
    assert {part.backend for part in layer.plan.parts} == {"cpu"}
    ids = torch.empty(len(input), layer.top_k, dtype=torch.int32)
    weights = torch.empty(ids.shape)
    layer.route(input, ids, weights, token_ids=token_ids(name))
    assert_close(layer.run(input, torch.empty_like(input), expert_ids=ids, expert_weights=weights), expected)
    assert_close(layer.run(input, input, token_ids=token_ids(name)), expected)


@pytest.mark.parametrize("name", NAMES)
def test_set_router_replaces_every_vector(name):
    arguments, (input, expected) = arguments_of(name), example(name)
    router, norm = arguments["router"], arguments.get("input_norm")
    flipped = {key: value.flip(0) for key, value in vars(router).items() if value is not None}
    wrong = {"router": moe.Router(**flipped), "input_norm": None if norm is None else norm.flip(0)}
    layer = moe.Layer.from_weights(**arguments | wrong, mutable=True)
    assert not torch.allclose(MoE(layer)(input, token_ids=token_ids(name)), expected, atol=0.1)
    with pytest.raises(moe.ArgumentError, match="is missing, and the layer has one"):
        layer.set_router(router.weight)
    layer.set_router(router, input_norm=norm)
    assert_close(MoE(layer)(input, token_ids=token_ids(name)), expected)


def test_ranks_add_their_sums_before_a_norm():
    input, expected = example("kimi-k3")
    ranks = [moe.Layer.from_weights(**arguments_of("kimi-k3"), ep=(rank, 2)) for rank in range(2)]
    sums = sum(layer.sum(input, torch.empty(len(input), layer.sum_size)) for layer in ranks)
    assert_close(sum(layer.run(input, torch.empty_like(input), sums=sums) for layer in ranks), expected)
    with pytest.raises(moe.ArgumentError, match="split over ranks and normalizes their sum"):
        ranks[0].run(input, torch.empty_like(input))
    with pytest.raises(moe.ArgumentError, match="the sums overlap"):
        ranks[0].sum(input, input.view(-1)[: sums.numel()].view(sums.shape))
    with pytest.raises(moe.ArgumentError, match="the layer has no sum_norm"):
        moe.Layer.from_weights(**arguments_of("longcat")).sum(input, sums)


def test_token_ids_are_checked_and_compile():
    name = "deepseek-v4-by-token"
    module, (input, expected), ids = (
        MoE(moe.Checkpoint(folder(name)).load(0, dtype="f32")),
        example(name),
        token_ids(name),
    )
    assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(input, token_ids=ids.long()), expected)
    for given, words in (None, "routes by token id"), (ids[1:], "has 7 ids, but there are 8"), (ids.float(), "int32"):
        with pytest.raises(moe.ArgumentError, match=words):
            module(input, token_ids=given)


def test_without_token_ids_every_token_is_text():
    module, (input, expected) = MoE(moe.Layer.from_weights(**arguments_of(NAMES[2]))), example(NAMES[2])
    assert torch.equal(module(input), module(input, token_ids=torch.full((len(input),), 10)))
    assert_close(module(input)[:4], expected[:4])
    assert not torch.allclose(module(input)[4:], expected[4:], atol=0.01)


@pytest.mark.parametrize(("id", "dtype"), [(-1, torch.int32), (5, torch.int32), (2**32, torch.int64)])
def test_a_table_with_an_id_out_of_range_leaves_the_layer_as_it_was(id, dtype):
    arguments, (input, expected) = arguments_of(NAMES[1]), example(NAMES[1])
    layer, router = moe.Layer.from_weights(**arguments, mutable=True), arguments["router"]
    table = router.token_table.to(dtype).flip(0)
    table[-1, -1] = id
    with pytest.raises(moe.FormatError, match=f"sends token 63 to expert {id}; it must be from 0 to 4"):
        layer.set_router(moe.Router(-router.weight, token_table=table))
    assert_close(layer.run(input, input, token_ids=token_ids(NAMES[1])), expected)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (NAMES[0], {"input_norm_epsilon": 0.0}, "input_norm_epsilon is 0; it must be positive"),
        (NAMES[0], {"input_norm_epsilon": None}, "must be given together"),
        (NAMES[0], {"routing": moe.Routing(logit_scaling=-1)}, "logit_scaling is -1"),
        (NAMES[1], {"top_k": 3}, "has 64 rows and 2 columns, but the config says 64 and 3"),
        (NAMES[1], {"routing": moe.Routing(scoring="sparsemixer")}, "the token table gives the ids"),
        (NAMES[2], {"routing": V4}, "must be given together"),
    ],
)
def test_contradictions_are_refused(name, changes, words):
    with pytest.raises(moe.ArgumentError, match=words):
        moe.Layer.from_weights(**arguments_of(name) | changes)
