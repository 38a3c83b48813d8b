"""The parts of a stored matrix: each is a tensor whose type and shape have been checked, and the way to read it."""

from __future__ import annotations

import array
import math
from typing import Any, NamedTuple

from ._errors import ArgumentError, FormatError
from ._format import (
    ALONG_COLS,
    BF16,
    BITS,
    COLS_8,
    COLS_32_DENSE,
    COLS_32_PLANES,
    E8M0,
    F16,
    F32,
    FP8,
    INT8,
    UINT8,
    UNPACKED,
)
from ._tensor import View, to_list, view

_ELEMENTS = {
    F32: ("f32",),
    F16: ("f16",),
    BF16: ("bf16",),
    INT8: ("int8",),
    UINT8: ("uint8",),
    FP8: ("fp8_e4m3",),
    E8M0: ("e8m0", "uint8"),
}
WORDS = ("int32", "uint32")
PAIRS = ("uint8", "int8", "fp4_e2m1x2")
_SMALLEST_F32, _LARGEST_F32 = 2.0**-126, 2.0**128


class Given(NamedTuple):
    """An argument, as it was when the matrix was described."""

    name: str
    tensor: object
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(name: str, tensor: object) -> Given:
        seen = view(name, tensor)
        return Given(name, tensor, seen.dtype, seen.shape)

    def require_type(self, dtypes: tuple[str, ...]) -> None:
        if self.dtype not in dtypes:
            raise ArgumentError(f"{self.name} is {self.dtype}; it must be {' or '.join(dtypes)}")

    def find_axes(self, wanted: tuple[int, ...]) -> tuple[int | None, ...] | None:
        """The axis that has each wanted size. Sizes of 1 do not count, since writers disagree on them."""
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        if [self.shape[axis] for axis in axes] != [size for size in wanted if size != 1]:
            return None
        return tuple(None if size == 1 else axes.pop(0) for size in wanted)


class Array(NamedTuple):
    given: Given
    type: int
    packing: int
    axes: tuple[int | None, ...]
    """The tensor's axes for experts, rows and columns. None repeats a value."""
    halves: bool = False
    """The last axis has a value for the gate and one for the up."""
    blocked: bool = False
    """The columns go on through the axis before theirs."""
    block_bytes: int = 0
    """Of a block type, whose columns in the tensor are bytes."""

    def locate(self, stream: int, expert: int | None, half: int | None) -> tuple[View, tuple[int, ...]]:
        """Where it lies now. The tensor is looked at again, since its owner may have given it other memory."""
        name, tensor, dtype, shape = self.given
        seen = view(name, tensor, stream)
        if (seen.dtype, seen.shape) != (dtype, shape):
            raise ArgumentError(f"{name} was {dtype} {list(shape)}, and has become {seen.dtype} {list(seen.shape)}")
        if not seen.address:
            raise ArgumentError(f"{name} has no memory; it can be probed, but not loaded")
        if self.blocked and shape[-2] > 1 and seen.strides[-2] != shape[-1] * seen.strides[-1]:
            raise ArgumentError(f"{name} has gaps between the blocks of a row")
        experts, rows, cols = [0 if axis is None else seen.strides[axis] for axis in self.axes]
        if self.block_bytes:
            if cols != 1:
                raise ArgumentError(f"{name} is not contiguous along its columns")
            cols = self.block_bytes
        address = seen.address + (_chosen(name, half) * seen.strides[-1] if self.halves else 0)
        if expert is not None:
            address, experts = address + expert * experts, 0
        return seen, (address, experts, rows, cols, self.type, self.packing)


def _chosen(name: str, half: int | None) -> int:
    if half is None:
        raise ArgumentError(f"{name} has a value for the gate and one for the up, so the matrix must be split")
    return half


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def fields_in(words: int, type: int, packing: int) -> int:
    """The most elements that these words hold."""
    if packing == UNPACKED:
        return words
    if packing >= COLS_32_DENSE:
        return words * 32 // BITS[type]
    return words * ((8 if packing == COLS_8 else 32) // BITS[type])


def words_for(fields: int, type: int, packing: int) -> int:
    if packing >= COLS_32_PLANES:
        return ceil_div(fields, 32) * BITS[type]
    if packing >= COLS_32_DENSE:
        return ceil_div(fields * BITS[type], 32)
    return ceil_div(fields, fields_in(1, type, packing))


def has_halves(given: Given, experts: int | None) -> bool:
    return given.shape == ((2,) if experts is None else (experts, 2))


def make_array(
    given: Given,
    experts: int | None,
    rows: int,
    cols: int,
    type: int,
    packing: int = UNPACKED,
    cols_first: bool = False,
) -> Array:
    """Views a tensor as rows x cols elements for each expert. A single value may serve a whole stack."""
    given.require_type(_ELEMENTS[type] if packing == UNPACKED else PAIRS if packing == COLS_8 else WORDS)
    if packing in ALONG_COLS:
        cols = words_for(cols, type, packing)
    else:
        rows = words_for(rows, type, packing)
    if rows == cols == 1 and math.prod(given.shape) == 1:
        return Array(given, type, packing, (None, None, None))
    wanted = (experts or 1, cols, rows) if cols_first else (experts or 1, rows, cols)
    axes = given.find_axes(wanted)
    if axes is None:
        expected = list(wanted if experts else wanted[1:])
        raise ArgumentError(f"{given.name} has shape {list(given.shape)}; the other tensors imply {expected}")
    return Array(given, type, packing, (axes[0], axes[2], axes[1]) if cols_first else axes)


class Scalars(NamedTuple):
    """A number for a whole matrix: one for all, one for each expert, or two for each fused gate and up."""

    name: str
    values: Any
    experts: int | None
    divides: bool

    def _select(self, expert: int | None, half: int | None) -> list[float]:
        if getattr(self.values, "is_meta", False):
            raise ArgumentError(f"{self.name} has no memory; it can be probed, but not loaded")
        values = to_list(self.values)
        shape = []
        values = [values]
        while values and isinstance(values[0], list | tuple):
            shape.append(len(values[0]))
            values = [value for inner in values for value in inner]
        if shape == ([2] if self.experts is None else [self.experts, 2]):
            values = values[_chosen(self.name, half) :: 2]
        elif len(values) not in (1, self.experts):
            raise ArgumentError(f"{self.name} has shape {shape}; it must have one value, or one for each expert")
        if expert is not None and len(values) > 1:
            values = [values[expert]]
        return [1 / value if value else math.inf for value in values] if self.divides else values

    def read(self, expert: int | None, half: int | None) -> bytes:
        return array.array("f", self._select(expert, half)).tobytes()

    def read_calibrated(self, expert: int | None, half: int | None) -> bytes:
        """An expert that met no token during calibration has a scale of zero, or garbage. It takes the largest."""
        values = self._select(None, half)
        usable = [value for value in values if _SMALLEST_F32 <= value < _LARGEST_F32]
        if not usable:
            raise FormatError(f"{self.name} has no positive and finite value; leave it out to keep the inputs")
        if len(usable) < len(values):
            largest = max(usable)
            values = [value if _SMALLEST_F32 <= value < _LARGEST_F32 else largest for value in values]
        return array.array("f", values if expert is None else [values[expert % len(values)]]).tobytes()
