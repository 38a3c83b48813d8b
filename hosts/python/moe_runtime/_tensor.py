"""What can be known of another library's tensor without that library."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from . import _native


class Tensor(Protocol):
    """Whatever speaks DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class View(NamedTuple):
    owner: object
    """Keeps the memory alive."""
    address: int
    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    read_only: bool = False


_TORCH_TYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e8m0fnu": "e8m0",
    "float4_e2m1fn_x2": "fp4_e2m1x2",
}


def view(name: str, tensor: Any, stream: int = 0) -> View:
    """`stream` is the one that will read the tensor, if that is on a GPU."""
    if getattr(tensor, "is_meta", False):  # DLPack has no device for PyTorch's tensors without memory
        dtype = str(tensor.dtype).removeprefix("torch.")
        return View(tensor, 0, "meta", _TORCH_TYPES.get(dtype, dtype), tuple(tensor.shape), ())
    return View(*_native.view(name, tensor, stream))


def to_list(values: Any) -> Any:
    """The numbers of a tensor on any device, as nested lists. Anything else is returned as it is."""
    return values.tolist() if hasattr(values, "tolist") else values
