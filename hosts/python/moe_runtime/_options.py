"""The options of a layer, and their translation into the library's terms."""

from __future__ import annotations

import functools
import re
import sys
from typing import TypedDict

from . import _native
from ._errors import ArgumentError

# The values of moe_platform and moe_dtype.
_PLATFORMS = {"cpu": 0, "cuda": 1, "rocm": 2}
_DTYPES = {"f32": 1, "float32": 1, "f16": 2, "float16": 2, "bf16": 3, "bfloat16": 3}


class Options(TypedDict, total=False):
    """The keywords of everything that prepares a layer."""

    device: object
    """A name such as "cpu" (the default), "cuda", "cuda:1" or "rocm:0", or a torch.device."""
    dtype: object
    """Of the input and the output: "bf16", "f16" or "f32", or PyTorch's or NumPy's type. By default the model's."""
    quantize: str | None
    """A format such as "int4-g128", which unquantized experts are rounded to as they load."""
    backend: str | None
    """The backend for the routed experts. By default MOE_BACKEND, or else the first that accepts."""
    threads: int | None
    """For loading and for CPU backends. By default all that the process may use."""
    batch_invariant: bool
    """A token's output bits do not depend on the rest of its batch."""
    keep_inputs: bool
    """Activations keep 16 bits or more, even where the checkpoint declares them quantized."""
    int8_inputs: bool
    """A backend may round activations to int8, for speed."""


def device_name(device: object) -> str:
    """Either "cpu", or a platform and an index."""
    match = re.fullmatch(r"(cpu)(?::0)?|(cuda|rocm)(?::([0-9]{1,4}))?", str(device))
    if not match:
        raise ArgumentError(f"device is {str(device)!r}; it must be cpu, cuda, cuda:N, rocm or rocm:N")
    if match[1]:
        return "cpu"
    platform, index = match[2], match[3] or 0
    if torch := sys.modules.get("torch"):
        # A name means what it does to PyTorch, whose build for AMD's GPUs calls them cuda too.
        platform = "rocm" if torch.version.hip else platform
        if not match[3] and torch.cuda.is_initialized():
            index = torch.cuda.current_device()
    return f"{platform}:{int(index)}"


@functools.cache
def _open_device(name: str, threads: int) -> _native.Device:
    platform, _, index = name.partition(":")
    return _native.open_device(_PLATFORMS[platform], int(index or 0), threads)


def _dtype_code(dtype: object) -> int:
    if dtype is None:
        return 0
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _DTYPES:
        raise ArgumentError(f"dtype is {name!r}; it must be bf16, f16 or f32")
    return _DTYPES[name]


def translate(options: Options, tp: tuple[int, int], ep: tuple[int, int]) -> _native._Options:
    for keyword in options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {keyword!r}")
    for name, (rank, size) in ("tp", tp), ("ep", ep):
        if not 0 <= rank < size:
            raise ArgumentError(f"{name} is {(rank, size)}; it must be (rank, size) with 0 <= rank < size")
    threads = options.get("threads")
    if threads is not None and threads < 1:
        raise ArgumentError(f"threads is {threads}; it must be at least 1")
    return (
        _open_device(device_name(options.get("device", "cpu")), threads or 0),
        _dtype_code(options.get("dtype")),
        options.get("quantize"),
        options.get("backend"),
        tp,
        ep,
        options.get("batch_invariant", False),
        options.get("keep_inputs", False),
        options.get("int8_inputs", False),
    )
