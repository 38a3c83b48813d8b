"""A stored matrix or a stack of them, the steps that describe one, and its translation for the extension."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ._arrays import WORDS, Array, Given, Scalars, ceil_div, fields_in, has_halves, make_array
from ._errors import ArgumentError
from ._format import (
    ALONG_COLS,
    BITS,
    E8M0,
    FLOATS,
    FP4,
    FP8,
    GLOBAL_SCALE,
    GROUP_MAP,
    SIGNED,
    UNPACKED,
    UNSIGNED,
    WHOLE,
    ZERO_POINTS,
    Format,
    Inputs,
    with_inputs,
)

# MOE_MATRIX_*
ZEROS_MINUS_ONE, _ON_DEVICE = 1, 2
_MAX_EXPERTS, _MAX_WIDTH, _MAX_VOCAB = 4096, 262144, 16777216
_SCALE_TYPES = FLOATS | {"fp8_e4m3": FP8, "e8m0": E8M0, "uint8": E8M0}


@dataclasses.dataclass(slots=True)
class Stored:
    """The `add` methods fill it in, in their order here. Each checks its tensor against what is known by then."""

    experts: int | None
    rows: int
    cols: int
    format: Format
    codes: Array | None = None
    scales: Array | None = None
    zeros: Array | None = None
    bias: Array | None = None
    group_map: Array | None = None
    global_scale: Scalars | None = None
    input_scale: Scalars | None = None
    flags: int = 0
    expert: int | None = None
    """Set if this is one matrix of a stack."""
    half: int | None = None
    """Set if this is the gate (0) or the up (1) of a fused matrix."""
    first_row: int = 0
    row_step: int = 1

    def __post_init__(self) -> None:
        experts = 1 if self.experts is None else self.experts
        most_rows = 2 * _MAX_WIDTH if self.format.element else _MAX_VOCAB  # a token table has no format
        if not (0 < experts <= _MAX_EXPERTS and 0 < self.rows <= most_rows and 0 < self.cols <= _MAX_WIDTH):
            raise ArgumentError(
                f"the weights have shape {list(self.shape)}; no size may be 0, and the most is {_MAX_EXPERTS} experts "
                f"and a width of {_MAX_WIDTH}"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        single = self.experts is None or self.expert is not None
        return (self.rows, self.cols) if single else (self.experts or 0, self.rows, self.cols)

    @staticmethod
    def of_codes(
        given: Given, type: int, packing: int = UNPACKED, cols_first: bool = False, cols: int | None = None
    ) -> Stored:
        """`cols` is needed only if the last word of each row is not full."""
        if len(given.shape) not in (2, 3):
            raise ArgumentError(f"{given.name} must be a matrix or a stack of them, but has shape {list(given.shape)}")
        experts = given.shape[0] if len(given.shape) == 3 else None
        rows, found = given.shape[:-3:-1] if cols_first else given.shape[-2:]
        if packing in ALONG_COLS:
            found = fields_in(found, type, packing)
        else:
            rows = fields_in(rows, type, packing)
        element = SIGNED[BITS[type]] if type in UNSIGNED.values() else type
        self = Stored(experts, rows, found if cols is None else cols, Format(element))
        self.codes = make_array(given, experts, rows, self.cols, type, packing, cols_first)
        return self

    def _find_block(self, scales: Given, group_size: int | None, block: tuple[int, int] | None) -> tuple[int, int]:
        if block is not None:
            if group_size is not None or len(block) != 2 or not all(0 < side <= _MAX_WIDTH for side in block):
                raise ArgumentError(f"block is {block}; it must be (rows, columns), and excludes group_size")
            return block[0], block[1]
        if group_size is not None:
            if group_size != -1 and not 0 < group_size <= _MAX_WIDTH:
                raise ArgumentError(f"group_size is {group_size}; it must be positive, or -1 for a scale in each row")
            return 1, WHOLE if group_size == -1 else group_size
        count = math.prod(scales.shape) // (self.experts or 1)
        if count <= 1 or (self.rows != 2 and has_halves(scales, self.experts)):
            return WHOLE, WHOLE
        if count == self.rows:
            return 1, WHOLE
        # Only a power of two is safe to infer: 2 groups in 192 columns are more likely 128 and 64 than twice 96.
        size, rest = divmod(self.rows * self.cols, count)
        if rest or count % self.rows or size.bit_count() != 1:
            raise ArgumentError(
                f"{scales.name} has shape {list(scales.shape)}, which does not show what shares a scale in a matrix of "
                f"{self.rows} x {self.cols}: give group_size or block"
            )
        return 1, size

    def _block_array(self, given: Given, type: int, packing: int, cols_first: bool) -> Array:
        rows, cols = ceil_div(self.rows, self.format.block_rows), ceil_div(self.cols, self.format.block_cols)
        if self.format.block_rows == WHOLE and has_halves(given, self.experts):
            first = make_array(given._replace(shape=given.shape[:-1]), self.experts, 1, 1, type, packing)
            return first._replace(given=given, halves=True)
        return make_array(given, self.experts, rows, cols, type, packing, cols_first)

    def _add_flag(self, flag: int) -> None:
        self.format = self.format._replace(flags=self.format.flags | flag)

    def add_scales(
        self,
        name: str,
        tensor: object,
        group_size: int | None = None,
        block: tuple[int, int] | None = None,
        cols_first: bool = False,
    ) -> None:
        given = Given.of(name, tensor)
        given.require_type(tuple(_SCALE_TYPES if self.format.element in (FP8, FP4) else FLOATS))
        type = _SCALE_TYPES[given.dtype]
        self.format = Format(self.format.element, type, *self._find_block(given, group_size, block))
        if given.dtype == "uint8" and self.format.block_cols == 16:
            raise ArgumentError(f"{name} is uint8, which means E8M0, but has NVFP4's blocks of 16: view it as fp8_e4m3")
        self.scales = self._block_array(given, type, UNPACKED, cols_first)

    def add_zeros(self, name: str, tensor: object, type: int, packing: int, cols_first: bool = False) -> None:
        if tensor is not None:
            self.zeros = self._block_array(Given.of(name, tensor), type, packing, cols_first)
            self._add_flag(ZERO_POINTS)

    def add_group_map(self, name: str, tensor: object) -> None:
        if tensor is None:
            return
        given = Given.of(name, tensor)
        given.require_type(WORDS)
        axes = given.find_axes((self.experts or 1, 1, self.cols))
        if axes is None:
            raise ArgumentError(f"{name} has shape {list(given.shape)}; it must have a group for {self.cols} columns")
        if self.format.block_cols < self.cols:  # with one group there is no order
            self.group_map = Array(given, 0, UNPACKED, axes)
            self._add_flag(GROUP_MAP)

    def add_global_scale(self, name: str, values: object, divides: bool = False) -> None:
        if values is not None:
            self.global_scale = Scalars(name, values, self.experts, divides)
            self._add_flag(GLOBAL_SCALE)

    def add_inputs(self, inputs: Inputs | None, name: str = "", values: object = None, divides: bool = False) -> None:
        self.format = with_inputs(self.format, inputs, values is not None)
        if values is not None:
            self.input_scale = Scalars(name, values, self.experts, divides)

    def add_bias(self, tensor: object) -> None:
        if tensor is not None:
            given = Given.of("bias", tensor)
            given.require_type(tuple(FLOATS))
            self.bias = make_array(given, self.experts, self.rows, 1, FLOATS[given.dtype])

    def bind(self, device: str, stream: int, owners: list[object]) -> tuple[Any, ...]:
        """What stacks.c reads. Its addresses are good for as long as `owners` is kept."""
        if self.codes is None:
            raise ArgumentError("it is empty; it can be probed, but not loaded")
        located: list[tuple[int, ...] | None] = []
        place = None
        for array in self.codes, self.scales, self.zeros, self.bias, self.group_map:
            if array is None:
                located.append(None)
                continue
            seen, fields = array.locate(stream, self.expert, self.half)
            name = array.given.name
            if seen.device not in ("cpu", device):
                allowed = "cpu" if device == "cpu" else f"cpu or {device}"
                raise ArgumentError(f"{name} is on {seen.device}; it must be on {allowed}")
            if place not in (None, seen.device):
                raise ArgumentError(f"{name} is on {seen.device}, but {self.codes.given.name} is on {place}")
            if array is self.group_map and fields[3] != 4:
                raise ArgumentError(f"{name} is not contiguous along its columns")
            place = seen.device
            owners.append(seen.owner)
            located.append(fields)
        return (
            self.flags | (0 if place == "cpu" else _ON_DEVICE),
            self.rows,
            self.cols,
            self.first_row,
            self.row_step,
            self.format,
            *located,
            self.global_scale.read(self.expert, self.half) if self.global_scale else b"",
            self.input_scale.read_calibrated(self.expert, self.half) if self.input_scale else b"",
        )
