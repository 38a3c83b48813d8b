"""Tensor parallelism where an even split would cut a quantization group."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Share:
    """A rank's run of an expert's intermediate size."""

    start: int
    width: int
    whole: int
    idle: bool = False
    """There are more ranks than groups. This one holds the first group so as to have a layer, and skips every id."""

    def of(self, tensor: Tensor, dim: int) -> Tensor:
        """This share of codes, scales or anything else whose `dim` runs along the intermediate size."""
        length = tensor.shape[dim]
        return tensor.narrow(dim, length * self.start // self.whole, length * self.width // self.whole)


def split(whole: int, granule: int, ranks: int) -> list[Share]:
    """Even shares if they hold whole granules, or else whole granules as evenly as can be, the first ranks' longer."""
    if whole % granule or whole // ranks % granule == 0:
        return [Share(whole // ranks * rank, whole // ranks, whole) for rank in range(ranks)]
    each, longer = divmod(whole // granule, ranks)
    runs = [(rank * each + min(rank, longer), each + (rank < longer)) for rank in range(ranks)]
    return [
        Share(first * granule, count * granule, whole) if count else Share(0, granule, whole, idle=True)
        for first, count in runs
    ]
