"""The options of a layer, and their translation into the library's terms."""

from __future__ import annotations

import functools
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Literal, TypedDict

from . import _native
from ._cache import ExpertCache
from ._description import count
from ._errors import ArgumentError
from ._memory import Allocator

# The values of moe_platform and moe_dtype.
_PLATFORMS = {"cpu": 0, "cuda": 1, "rocm": 2}
_DTYPES = {"f32": 1, "float32": 1, "f16": 2, "float16": 2, "bf16": 3, "bfloat16": 3}
# MOE_LAYER_*
_QUANTIZE = 1 << 2
_FLAGS = {
    "keep_shared_apart": 1 << 3,
    "batch_invariant": 1 << 4,
    "int8_inputs": 1 << 5,
    "quantize_inputs": 1 << 6,
    "keep_inputs": 1 << 7,
    "input_codes": 1 << 9,
    "mutable": 1 << 10,
}

_logger = logging.getLogger("moe_runtime")
_logger.addHandler(logging.NullHandler())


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
    quantize_inputs: bool
    """Activations are quantized exactly as the weights declare."""
    input_codes: bool
    """A run may bring its input quantized already."""
    keep_shared_apart: bool
    """The shared expert is never fused into the routed experts' bank."""
    max_tokens: int | None
    """The most in one run."""
    mutable: bool
    """The weights, and the map from id to expert, can be replaced."""
    num_ids: int | None
    """The length of a mutable layer's map: by default its experts. 0 is no map, which saves a load for each pair."""
    expert_cache: ExpertCache | str | int | None
    """Keeps the routed experts in host memory, and some on the GPU: a cache, or a size such as "8GiB". A size is for
    all of a checkpoint's layers together, or else for this layer alone."""
    allocator: Allocator | Literal["auto"] | None
    """A function that gives a uint8 tensor of a size, or None for the plugin's own. The default, "auto", is PyTorch's
    on a GPU if PyTorch is imported."""
    progress: Callable[[int, int], object] | None
    """Called with the bytes that are done and their total while the layer loads, on any thread."""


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


def _log(level: int, message: str) -> None:
    _logger.log(logging.INFO if level else logging.WARNING, "%s", message)


@functools.cache
def _open_device(name: str, threads: int, environment: object) -> _native.Device:
    """The library reads the environment as it opens, so a change there needs a device of its own."""
    platform, _, index = name.partition(":")
    if platform not in _PLATFORMS:
        return _native.open_device(0, 0, name, threads, _log)
    return _native.open_device(_PLATFORMS[platform], int(index or 0), None, threads, _log)


def _dtype_code(dtype: object) -> int:
    if dtype is None:
        return 0
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _DTYPES:
        raise ArgumentError(f"dtype is {name!r}; it must be bf16, f16 or f32")
    return _DTYPES[name]


def _num_ids(options: Options) -> int:
    """-1 is one for each expert."""
    num_ids = options.get("num_ids")
    if num_ids and not options.get("mutable"):
        raise ArgumentError("num_ids needs mutable=True, since it is the length of a map that can change")
    if num_ids is None:
        return -1 if options.get("mutable") else 0
    return count("num_ids", num_ids)


def _positive(name: str, value: int | None) -> int:
    if value is not None and value < 1:
        raise ArgumentError(f"{name} is {value}; it must be at least 1")
    return count(name, value or 0)


def translate(
    options: Options, tp: tuple[int, int] = (0, 1), ep: tuple[int, int] = (0, 1), probing: bool = False
) -> _native._Options:
    for keyword in options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {keyword!r}")
    for name, (rank, size) in ("tp", tp), ("ep", ep):
        if not 0 <= rank < size < 2**31:
            raise ArgumentError(f"{name} is {(rank, size)}; it must be (rank, size) with 0 <= rank < size")
    flags = sum(flag for name, flag in _FLAGS.items() if options.get(name))
    # A mutable layer rounds the plain tensors that it is given later.
    flags |= _QUANTIZE if options.get("quantize") or options.get("mutable") else 0
    device = str(options.get("device", "cpu"))
    is_target = probing and device.partition(":")[0] not in _PLATFORMS
    environment = os.environ.get("MOE_BACKEND"), os.environ.get("MOE_PLUGIN_PATH")
    return (
        _open_device(
            device if is_target else device_name(device), _positive("threads", options.get("threads")), environment
        ),
        _dtype_code(options.get("dtype")),
        options.get("quantize"),
        options.get("backend"),
        tp,
        ep,
        flags,
        _num_ids(options),
        _positive("max_tokens", options.get("max_tokens")),
    )
