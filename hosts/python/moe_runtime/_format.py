"""The numbers of moe/matrix.h, which never change."""

from __future__ import annotations

from typing import Literal, NamedTuple

from . import _native
from ._errors import ArgumentError

# moe_dtype
F32, F16, BF16, INT4, INT8, FP8, FP4, E8M0, UINT4, UINT8, INT32, INT64 = range(1, 13)
INT2, INT3, INT5, INT6, UINT2, UINT3, UINT5, UINT6 = range(13, 21)
FLOATS = {"f32": F32, "f16": F16, "bf16": BF16}
SIGNED = {2: INT2, 3: INT3, 4: INT4, 5: INT5, 6: INT6, 8: INT8}
UNSIGNED = {2: UINT2, 3: UINT3, 4: UINT4, 5: UINT5, 6: UINT6, 8: UINT8}
BITS = {type: bits for types in (SIGNED, UNSIGNED) for bits, type in types.items()} | {FP4: 4, FP8: 8}

# moe_packing
UNPACKED, COLS_8, COLS_32, ROWS_32, COLS_32_AWQ, ROWS_32_AWQ = range(6)
COLS_32_DENSE, ROWS_32_DENSE, COLS_32_PLANES, ROWS_32_PLANES = range(6, 10)
ALONG_COLS = (COLS_8, COLS_32, COLS_32_AWQ, COLS_32_DENSE, COLS_32_PLANES)

# MOE_FORMAT_*
ZERO_POINTS, GROUP_MAP, GLOBAL_SCALE, STATIC_INPUT = 1, 2, 4, 8

WHOLE = 0x40000000

Inputs = Literal[
    "fp8-tensor", "fp8-token", "fp8-g128", "fp8-g128-e8m0", "int8-tensor", "int8-token", "mxfp8", "mxfp4", "nvfp4"
]
_INPUTS: dict[Inputs, tuple[int, int, int, int]] = {
    "fp8-tensor": (FP8, F32, WHOLE, WHOLE),
    "fp8-token": (FP8, F32, 1, WHOLE),
    "fp8-g128": (FP8, F32, 1, 128),
    "fp8-g128-e8m0": (FP8, E8M0, 1, 128),
    "int8-tensor": (INT8, F32, WHOLE, WHOLE),
    "int8-token": (INT8, F32, 1, WHOLE),
    "mxfp8": (FP8, E8M0, 1, 32),
    "mxfp4": (FP4, E8M0, 1, 32),
    "nvfp4": (FP4, FP8, 1, 16),
}


class Format(NamedTuple):
    """What a matrix's numbers are, wherever they lie: a moe_format. `str` describes it."""

    element: int
    scale_type: int = 0
    block_rows: int = 0
    block_cols: int = 0
    flags: int = 0
    input_element: int = 0
    input_scale_type: int = 0
    input_block_rows: int = 0
    input_block_cols: int = 0

    def __str__(self) -> str:
        return _native.describe_format(self)


def with_inputs(format: Format, inputs: Inputs | None, static: bool) -> Format:
    """Declares how the matrix's input is quantized. A stored scale implies the kind that goes with the weights."""
    if inputs is None and not static:
        return format
    if inputs is None:
        is_nvfp4 = (format.element, format.scale_type) == (FP4, FP8)
        inputs = "nvfp4" if is_nvfp4 else "int8-tensor" if format.element == INT8 else "fp8-tensor"
    if inputs not in _INPUTS:
        raise ArgumentError(f"inputs is {inputs!r}; it must be None or one of {', '.join(_INPUTS)}")
    if static and inputs not in ("fp8-tensor", "int8-tensor", "nvfp4"):
        raise ArgumentError(f"an input scale is given, but inputs in {inputs} have no stored scale")
    return Format(*format[:4], format.flags | (STATIC_INPUT if static else 0), *_INPUTS[inputs])
