"""Adds the two collectives of data parallelism to vLLM's CPU communicator."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim) for tensor in input_]
        parts = [input_] * self.world_size
        dist.all_gather_object(parts, input_, group=self.cpu_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None) -> torch.Tensor:
        total = input_.clone()
        dist.all_reduce(total, group=self.cpu_group)
        return (total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim))[self.rank_in_group]
