"""The native kernels that vLLM calls on a CPU, in PyTorch. They serve greedy sampling with no speculation."""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

# ---- Attention. Only these two functions read the cache, so they keep it as plain rows of [heads, size]. ----


def _rows(cache: Tensor) -> Tensor:
    """[blocks, heads, tokens, size] as [blocks, tokens, heads, size]."""
    return cache.transpose(1, 2)


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    count, block = int((slots >= 0).sum()), keys.shape[2]
    where = (slots[:count] // block, slots[:count] % block)
    _rows(keys)[where], _rows(values)[where] = key[:count], value[:count]


def cpu_attention_with_kv_cache(*, query: Tensor, output: Tensor, block_table: Tensor, **given: Any) -> None:
    unused = given["alibi_slopes"], given["s_aux"], given["softcap"] or None
    assert given["causal"] and unused == (None, None, None) and given["sliding_window"] in (None, -1, (-1, -1))
    counts = given["query_start_loc"].diff().tolist()
    for queries, outputs, blocks, length in zip(
        query.split(counts), output.split(counts), block_table, given["seq_lens"].tolist(), strict=False
    ):
        positions, block = torch.arange(length), given["key_cache"].shape[2]
        where = (blocks[positions // block].long(), positions % block)
        keys, values = (_rows(given[name])[where].float() for name in ("key_cache", "value_cache"))
        grouped = queries.float().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * given["scale"]
        scores.masked_fill_(positions > positions[-len(queries) :, None], -torch.inf)
        outputs.copy_(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2))


# ---- Stock vLLM's MoE layer ----


def _choose(scores: Tensor, weights: Tensor, ids: Tensor, normalize: bool, bias: Tensor | None = None) -> None:
    ids.copy_((scores if bias is None else scores + bias).topk(ids.shape[1]).indices)
    weights.copy_(scores.gather(1, ids.long()))
    if normalize:
        weights /= weights.sum(1, keepdim=True)


def topk_softmax(weights: Tensor, ids: Tensor, _: Tensor, logits: Tensor, *others: Any) -> None:
    _choose(logits.float().softmax(1), weights, ids, *others)


def topk_sigmoid(weights: Tensor, ids: Tensor, _: Tensor, logits: Tensor, normalize: bool, *others: Any) -> None:
    _choose(logits.float().sigmoid(), weights, ids, normalize, *others[:1])
    weights *= others[1] if len(others) > 1 else 1


def cpu_fused_moe(
    output: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, bias: Any, _: Any, weights: Tensor, ids: Tensor, *how: Any
) -> None:
    assert bias is None and how[0] == "silu"
    output.zero_()
    for expert in range(len(down)):
        shares = (weights * (ids == expert)).sum(1)
        if (picked := shares != 0).any():
            gate, up = (x[picked] @ gate_up[expert].T).chunk(2, 1)
            output[picked] += (shares[picked, None] * (gate * gate.sigmoid() * up @ down[expert].T)).to(x.dtype)


# ---- The batch. `rows` gives each request's row in the runner's state, and `starts` its first token. ----


def _tokens(rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch, its request's row, and how many of that request's tokens come before it."""
    counts = starts[: len(rows) + 1].diff().long()
    offsets = torch.arange(int(counts.sum())) - starts[: len(rows)].repeat_interleave(counts)
    return rows.long().repeat_interleave(counts), offsets


def compute_slot_mapping_cpu(
    table: Tensor, slots: Tensor, rows: Tensor, starts: Tensor, positions: Tensor, block: int, _: bool, padding: int
) -> None:
    owners = _tokens(rows, starts)[0]
    at = positions[: len(owners)]
    slots[: len(owners)], slots[len(owners) :] = table[owners, at // block] * block + at % block, padding


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, table: Tensor, slots: Tensor, block: int
) -> None:
    compute_slot_mapping_cpu(table, slots, torch.arange(len(starts) - 1), starts, positions, block, True, -1)


def gather_block_table_cpu(table: Tensor, output: Tensor, rows: Tensor, *_: Any) -> None:
    output[: len(rows)] = table[rows.long()]


def prepare_prefill_inputs_cpu(
    ids: Tensor, _: Tensor, rows: Tensor, starts: Tensor, history: Tensor, __: Tensor, computed: Tensor
) -> None:
    """post_update_cpu writes sampled tokens to the history too, so this serves decoding as well."""
    owners, offsets = _tokens(rows, starts)
    ids[: len(owners)] = history[owners, computed[owners] + offsets]


def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, offsets = _tokens(rows, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths[: len(rows)], lengths[len(rows) :] = computed[rows.long()] + starts[: len(rows) + 1].diff(), 0


def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, rows: Tensor, sampled: Tensor, starts: Tensor, lengths: Tensor, prompts: Tensor, *_: Any
) -> Tensor:
    last, rows = starts[1 : len(rows) + 1].long() - 1, rows.long()
    decoding = lengths[: len(rows)] > prompts[rows]
    ids[last[decoding]] = sampled.flatten()[rows[decoding]].to(ids.dtype)
    return last


def post_update_cpu(
    rows: Tensor, computed: Tensor, last: Tensor, _: Any, tokens: Tensor, counts: Tensor, *more: Any
) -> None:
    _, starts, history, totals = more
    computed[rows.long()] += starts[: len(rows) + 1].diff()
    grown, new = rows.long()[counts > 0], tokens[counts > 0, 0]
    last.view(-1)[grown], history[grown, totals[grown].long()] = new.to(last.dtype), new.to(history.dtype)
    totals[grown] += 1


def install() -> None:
    """vLLM 0.26 keeps the wrappers of these in _custom_ops, and 0.36 most of them in _cpu_ops."""
    kernels = {name: value for name, value in globals().items() if "cpu" in name or name.startswith("topk")}
    kernels["cpu_attn_get_scheduler_metadata"] = lambda **_: None
    kernels["cpu_prepack_moe_weight"] = lambda weight, _: weight
    kernels["gumbel_sample_cpu"] = lambda logits, *_: logits.argmax(1)
    for name in filter(importlib.util.find_spec, ("vllm._custom_ops", "vllm._cpu_ops")):
        vars(importlib.import_module(name)).update(kernels)
    torch.ops._C.silu_and_mul = None  # looked up by every MLP, and not called without custom ops
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping_kernel_impl

    # vLLM inspects a model's class in a new process, to keep CUDA out of this one. That imports everything again.
    importlib.import_module("vllm.model_executor.models.registry").__dict__["_run_in_subprocess"] = lambda call: call()
