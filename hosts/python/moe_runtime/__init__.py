"""Runs the quantized Mixture-of-Experts layers of Hugging Face checkpoints, on any DLPack tensor.

This module needs no other package. `moe_runtime.torch`, `moe_runtime.transformers` and `moe_runtime.distributed` build
on it, and are imported by name.
"""

from . import _native
from ._errors import ArgumentError, DeviceError, Error, FileError, FormatError, OutOfMemoryError, UnsupportedError
from ._layer import Backend, Checkpoint, Layer, backends
from ._options import Options

__all__ = [
    "ArgumentError",
    "Backend",
    "Checkpoint",
    "DeviceError",
    "Error",
    "FileError",
    "FormatError",
    "Layer",
    "Options",
    "OutOfMemoryError",
    "UnsupportedError",
    "backends",
]
__version__: str = _native.version()
