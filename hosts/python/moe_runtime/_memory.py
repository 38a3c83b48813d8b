"""A layer's device memory, when it comes from the host's allocator, and the stream that the host is using."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, Literal

from ._errors import ArgumentError, OutOfMemoryError
from ._tensor import Tensor, View, view

Allocator = Callable[[int], Tensor]

_ALIGNMENT = 256

# Blocks that were released while a graph was being captured, when nothing may wait for the GPU.
_deferred: list[tuple[str, tuple[Tensor, object]]] = []


def _torch_on(device: str) -> Any:
    """PyTorch, if the program uses it and it can reach this GPU."""
    torch = sys.modules.get("torch") if device != "cpu" else None
    return torch if torch and torch.cuda.is_available() else None


def _index(device: str) -> int:
    return int(device.partition(":")[2])


def choose_stream(device: str, stream: int | None = None) -> int:
    """The handle of the stream whose work comes before a load or a change."""
    if stream is not None and device == "cpu":
        raise ArgumentError("stream is given, but the layer is on the CPU")
    if stream is None and (torch := _torch_on(device)):
        stream = torch.cuda.current_stream(_index(device)).cuda_stream
    return stream or 0


def choose_allocator(device: str, allocator: Allocator | Literal["auto"] | None) -> Allocator | None:
    if allocator is None or callable(allocator):
        return allocator
    if allocator != "auto":
        raise ArgumentError(f"allocator is {allocator!r}; it must be 'auto', None, or a function of a size in bytes")
    torch = _torch_on(device)
    if not torch:
        return None

    def allocate(size: int) -> Any:
        try:
            return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", _index(device)))
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(str(error)) from error

    return allocate


class Blocks:
    """The tensors that a layer lives in. It does not hold the allocator, which may well refer to the layer: the
    extension's own reference is hidden from the garbage collector, so such a cycle would never be freed."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._torch = _torch_on(device)
        self._held: dict[int, tuple[Tensor, object]] = {}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor, _ in self._held.values())

    def _ask(self, allocator: Allocator, size: int) -> tuple[Tensor, View]:
        tensor = allocator(size)
        seen = view("the allocator's result", tensor)
        is_bytes = seen.dtype == "uint8" and len(seen.shape) == 1 and (size == 1 or seen.strides == (1,))
        if seen.device != self._device or not is_bytes or math.prod(seen.shape) < size:
            raise ArgumentError(
                f"the allocator gave {seen.dtype} {list(seen.shape)} on {seen.device}; "
                f"it must give contiguous uint8 [{size}] on {self._device}"
            )
        if seen.read_only:
            raise ArgumentError("the allocator gave a read-only tensor")
        return tensor, seen

    def allocate(self, allocator: Allocator, size: int) -> int:
        tensor, seen = self._ask(allocator, size)
        if seen.address % _ALIGNMENT:
            del tensor, seen
            tensor, seen = self._ask(allocator, size + _ALIGNMENT - 1)
        # PyTorch reuses memory in the order of its current stream, but the library writes on a stream of its own.
        if self._torch:
            self._torch.cuda.current_stream(_index(self._device)).synchronize()
        address = seen.address + -seen.address % _ALIGNMENT
        self._held[address] = tensor, seen.owner
        return address

    def release(self, address: int, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Waits for the GPU as cudaFree would, since a run on any stream may still be reading the block."""
        block = self._held.pop(address)
        if not self._torch or is_finalizing() or not self._torch.cuda.is_initialized():
            return
        _deferred.append((self._device, block))
        if not self._torch.cuda.is_current_stream_capturing():
            while _deferred:
                device, block = _deferred.pop()
                self._torch.cuda.synchronize(_index(device))
