"""Tells whether a tensor still has the values that were packed, however it may have been written to.

A tensor's version counter misses writes through `.data`, in inference mode and through NumPy. So the storage is marked
copy-on-write, with no second owner: PyTorch then clears the mark, without a copy, as soon as anything asks for a
pointer to write through. That misses only pointers that were handed out before. While there may be one, checksums
decide.
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

# Who holds a storage that nothing else can reach: the tensor, and the Python object by which we ask.
_OWN_REFERENCES = 2


def _checksum(matrix: Tensor) -> Tensor:
    """The sums of the rows and of the columns, of the bits as integers. Neither alone would notice a permutation.

    The words are narrower than the sums, since in a sum that wraps around, two changes of a sign bit would cancel.
    """
    octets = matrix.contiguous().view(torch.uint8).view(len(matrix), -1)
    is_aligned = octets.shape[1] % 4 == 0 and octets.storage_offset() % 4 == 0
    words = octets.view(torch.int32 if is_aligned else torch.int16).long()
    return torch.cat([words.sum(0), words.sum(1)])


def _is_private_file_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode = line.split()[:5]
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def _mark(stack: Tensor) -> object | None:
    """Returns a token that stays on the storage until it is written to, or None if a write could go unseen."""
    if token := _token(stack):
        return token
    if torch._C._storage_Use_Count(stack.untyped_storage()._cdata) > _OWN_REFERENCES:
        return None
    try:
        torch._lazy_clone(stack.detach())
    except RuntimeError:
        # The memory is not PyTorch's. transformers leaves weights in their mapped files, which nobody else writes to.
        if not (isinstance(stack, nn.Parameter) and stack.is_cpu and _is_private_file_mapping(stack.data_ptr())):
            return None
        with torch.inference_mode(stack.is_inference()):
            stack.data = stack.detach().clone()
        torch._lazy_clone(stack.detach())
    token = vars(stack.untyped_storage())["_moe_runtime_token"] = object()
    return token


def _token(stack: Tensor) -> object | None:
    is_marked = torch._C._is_cow_tensor(stack)  # type: ignore[attr-defined, unused-ignore]
    return getattr(stack.untyped_storage(), "_moe_runtime_token", None) if is_marked else None


def _view(stack: Tensor) -> tuple[object, ...]:
    return stack.storage_offset(), stack.stride()


class Watch:
    """Of one [experts, ...] tensor. It keeps no reference to it."""

    def __init__(self, stack: Tensor) -> None:
        self._kind = stack.shape, stack.dtype, stack.device
        self._checksums = [_checksum(expert) for expert in self._matrices(stack)]
        self._token, self._view = _mark(stack), _view(stack)

    @staticmethod
    def _matrices(stack: Tensor) -> Tensor:
        return stack.detach() if stack.ndim == 3 else stack.detach()[:, None]

    def is_untouched(self, stack: Tensor) -> bool:
        """Reads no values, and does not wait for a GPU."""
        if self._token is None or self._token is not _token(stack):
            return False
        return self._view == _view(stack) and self._kind == (stack.shape, stack.dtype, stack.device)

    def has_same_values(self, stack: Tensor, ids: Tensor) -> bool:
        """If the tensor cannot be marked again, only the experts that `ids` picks are compared."""
        if self._kind != (stack.shape, stack.dtype, stack.device):
            return False
        token = _mark(stack) if isinstance(stack, nn.Parameter) else None
        experts: Iterable[int] = range(len(stack)) if token else ids[(ids >= 0) & (ids < len(stack))].unique().tolist()
        matrices = self._matrices(stack)
        if not all(torch.equal(_checksum(matrices[expert]), self._checksums[expert]) for expert in experts):
            return False
        self._token, self._view = token, _view(stack)
        return True
