"""A layer split over the ranks of a `torch.distributed` group. Each rank reads and holds only its own share."""

from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from ._checkpoint import Checkpoint, Half
from ._errors import ArgumentError
from ._options import Options
from .torch import MoE

__all__ = ["AllReduceMoE", "AllToAllMoE"]


def _place(group: dist.ProcessGroup | None, options: Options) -> tuple[int, int, Options]:
    """This process's rank, the group's size, and the options with PyTorch's threads, which torchrun rations."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise ArgumentError("this process is not a member of the group")
    defaults: Options = {"threads": torch.get_num_threads()} if str(options.get("device", "cpu")) == "cpu" else {}
    return rank, dist.get_world_size(group), defaults | options


class _Refusing(torch.autograd.Function):
    """Ties an output to its input, so that a backward pass fails rather than leaving the layer out."""

    @staticmethod
    def forward(context: Any, output: Tensor, input: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, torch.ops.moe_runtime._no_gradient(gradient)


def _tied(output: Tensor, input: Tensor) -> Tensor:
    if input.requires_grad and torch.is_grad_enabled():
        output = _Refusing.apply(output, input)  # type: ignore[no-untyped-call, unused-ignore]
    return output


def _sums_of(module: MoE, tokens: Tensor, **routing: Any) -> Tensor:
    return module.layer.sum(tokens, tokens.new_empty(*tokens.shape[:-1], module.layer.sum_size), **routing)


def _run_from(module: MoE, tokens: Tensor, sums: Tensor) -> Tensor:
    return module.layer.run(tokens, torch.empty_like(tokens), sums=sums)


class AllReduceMoE(torch.nn.Module):
    """Every rank passes the same tokens, computes its share, and gets the whole output from one all-reduce.

    Each run of `tp_size` neighbouring ranks splits the width of the same experts. So 1 is expert parallelism, the
    group's size is tensor parallelism, and a divisor in between is both. A layer that normalizes the experts' sum takes
    another all-reduce before that norm.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layer: int,
        *,
        tp_size: int = 1,
        group: dist.ProcessGroup | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        rank, size, options = _place(group, options)
        if tp_size < 1 or size % tp_size:
            raise ArgumentError(f"tp_size is {tp_size}; it must divide the group's {size} ranks")
        tp, ep = (rank % tp_size, tp_size), (rank // tp_size, size // tp_size)
        self._group = group
        self.shard = MoE(checkpoint.load(layer, tp=tp, ep=ep, **options))

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def _run_around_norm(self, tokens: Tensor, token_ids: Tensor | None) -> Tensor:
        sums = _sums_of(self.shard, tokens, token_ids=None if token_ids is None else token_ids.int().contiguous())
        dist.all_reduce(sums, group=self._group)
        return _run_from(self.shard, tokens, sums)

    def forward(self, input: Tensor, token_ids: Tensor | None = None) -> Tensor:
        if self.shard.layer.sum_size:
            output: Tensor = self._run_around_norm(input.detach().contiguous(), token_ids)
        else:
            output = self.shard(input.detach(), token_ids=token_ids)
        dist.all_reduce(output, group=self._group)
        return _tied(output, input)


class AllToAllMoE(torch.nn.Module):
    """Expert parallelism in which every rank passes its own tokens, any number of them, and gets their outputs.

    A token travels once to each rank that has any of its experts. The router and the shared expert are on every rank.
    The ranks tell each other how many tokens will come, which waits for the device, so a CUDA graph cannot hold a call.
    """

    def __init__(
        self, checkpoint: Checkpoint, layer: int, *, group: dist.ProcessGroup | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__()
        rank, self._size, options = _place(group, options)
        if options.get("mutable") and options.get("num_ids") != 0:
            raise ArgumentError("tokens travel by their ids, which no map may change: mutable=True needs num_ids=0")
        self._group = group
        self._home = MoE(checkpoint._load(layer, Half.HOME, (0, 1), (0, 1), options))
        self.shard = MoE(checkpoint._load(layer, Half.ROUTED, (0, 1), (rank, self._size), options))

    def _destinations(self, ids: Tensor) -> Tensor:
        """[ranks, tokens]: whether the token has an expert there. Earlier ranks have one more, as in the library."""
        each, extra = divmod(self.shard.layer.num_experts, self._size)
        ids = ids.long()
        owners = torch.maximum(ids // (each + 1), (ids - extra) // each) if each else ids
        # The spare row takes the ids that go nowhere: those of identity experts, and -1 from outside a token table.
        owners = owners.masked_fill((ids < 0) | (ids >= self.shard.layer.num_experts), self._size)
        return ids.new_zeros(self._size + 1, len(ids), dtype=torch.bool).scatter_(0, owners.T, True)[:-1]

    @staticmethod
    def _compute(module: MoE, tokens: Tensor, ids: Tensor, weights: Tensor) -> Any:
        """As far as the ranks' results add up."""
        if not module.layer.sum_size:
            return module(tokens, ids, weights)
        return _sums_of(module, tokens, expert_ids=ids.contiguous(), expert_weights=weights.contiguous())

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows, received, sent, group=self._group)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def forward(self, input: Tensor, token_ids: Tensor | None = None) -> Tensor:
        top_k = self.shard.layer.top_k
        tokens = input.detach().reshape(-1, input.shape[-1]).contiguous()
        ids = tokens.new_empty(len(tokens), top_k, dtype=torch.int32)
        weights = torch.empty_like(ids, dtype=torch.float32)
        self._home.layer.route(
            tokens, ids, weights, token_ids=None if token_ids is None else token_ids.int().contiguous()
        )
        local: Tensor = self._compute(self._home, tokens, ids, weights)

        goes = self._destinations(ids)
        counts = goes.sum(1).repeat(2, 1)
        dist.all_to_all_single(counts[1], counts[0], group=self._group)
        sent, received = counts.tolist()
        ranks, rows = torch.nonzero_static(goes, size=sum(sent)).T

        routing = self._exchange(torch.cat([ids, weights.view(torch.int32)], 1)[rows], sent, received)
        guests = self._exchange(tokens[rows], sent, received)
        computed = self._compute(self.shard, guests, routing[:, :top_k], routing[:, top_k:].view(torch.float32))

        # Each answer has a place of its own, since adding them up with atomics would vary from run to run.
        parts = tokens.new_zeros(1 + min(top_k, self._size), *local.shape)
        parts[0] = local
        parts[goes.cumsum(0)[ranks, rows], rows] = self._exchange(computed, received, sent)
        output = _run_from(self._home, tokens, parts.sum(0)) if self._home.layer.sum_size else parts.sum(0)
        return _tied(output.view(input.shape), input)
