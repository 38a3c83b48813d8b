"""The memory of a mutable layer's packed experts, as DLPack tensors."""

from __future__ import annotations

from typing import Final

from . import _native


class SlotArray:
    """uint8 [slots, bytes], in the layer's own memory. `torch.from_dlpack` gives a tensor that keeps the layer alive.

    An expert is its row in each array of a part. The rows may be copied to any slot of a layer that has the same
    config but for its `ep` rank, on the same backend, kind of device and release. They are not a format to store.
    """

    def __init__(
        self, layer: _native.Layer, part: int, index: int, shape: tuple[int, int], device: tuple[int, int], /
    ) -> None:
        self._place = layer, part, index
        self._device = device
        self.shape: Final = shape

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """No stream has to wait, since every change of a layer blocks until it is complete."""
        if copy or dl_device not in (None, self._device):
            raise BufferError("a slot array is exported only in place; copy the tensor that is made of it")
        return _native.export_slots(*self._place, max_version is not None and max_version[0] >= 1)

    def __repr__(self) -> str:
        return f"SlotArray({list(self.shape)})"
