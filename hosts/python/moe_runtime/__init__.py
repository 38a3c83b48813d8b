"""Runs quantized Mixture-of-Experts layers, from checkpoints or from a host's own weights, on any DLPack tensor.

This module needs no other package. `moe_runtime.torch`, `moe_runtime.transformers` and `moe_runtime.distributed` build
on it, and are imported by name.
"""

from . import _native
from ._cache import CacheInfo, ExpertCache
from ._checkpoint import Checkpoint
from ._description import Activation, Router, Routing, SharedExpert
from ._errors import ArgumentError, DeviceError, Error, FileError, FormatError, OutOfMemoryError, UnsupportedError
from ._format import Format
from ._layer import Layer
from ._linear import Linear
from ._matrix import Matrix
from ._options import Options
from ._plan import Backend, Part, Plan, backends
from ._slots import SlotArray

__all__ = [
    "Activation",
    "ArgumentError",
    "Backend",
    "CacheInfo",
    "Checkpoint",
    "DeviceError",
    "Error",
    "ExpertCache",
    "FileError",
    "Format",
    "FormatError",
    "Layer",
    "Linear",
    "Matrix",
    "Options",
    "OutOfMemoryError",
    "Part",
    "Plan",
    "Router",
    "Routing",
    "SharedExpert",
    "SlotArray",
    "UnsupportedError",
    "backends",
]
__version__: str = _native.version()
