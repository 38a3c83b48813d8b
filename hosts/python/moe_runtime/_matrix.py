"""The public view of stored weights, with a constructor for each layout."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import Literal

from . import _native
from ._arrays import PAIRS, WORDS, Given, words_for
from ._errors import ArgumentError
from ._format import (
    BITS,
    COLS_8,
    COLS_32,
    COLS_32_AWQ,
    COLS_32_DENSE,
    COLS_32_PLANES,
    FLOATS,
    FP4,
    FP8,
    INT4,
    INT8,
    ROWS_32,
    ROWS_32_AWQ,
    ROWS_32_DENSE,
    ROWS_32_PLANES,
    SIGNED,
    UINT4,
    UINT8,
    UNPACKED,
    UNSIGNED,
    Format,
    Inputs,
    with_inputs,
)
from ._stored import ZEROS_MINUS_ONE, Stored
from ._tensor import Tensor

Scale = Tensor | float | Sequence[float]
"""One number for a matrix. A stack may have one for each expert, and a fused gate and up two, on the last axis."""

_MXFP4_BLOCK_BYTES = 16


def _unsigned(bits: int) -> int:
    if bits not in UNSIGNED:
        raise ArgumentError(f"bits is {bits}; it must be from 2 to 6, or 8")
    return UNSIGNED[bits]


def _crosses_words(weight: Given, type: int, cols: int | None) -> bool:
    """Until version 0.18, compressed-tensors left the rest of each word empty. The shape tells."""
    if 32 % BITS[type] == 0:
        return False
    if cols is None or words_for(cols, type, COLS_32) == words_for(cols, type, COLS_32_DENSE):
        raise ArgumentError(
            f"bits is {BITS[type]} and cols is {cols}, which does not tell in which of two ways weight is packed"
        )
    return weight.shape[-1:] != (words_for(cols, type, COLS_32),)


def _floats(given: Given) -> Stored:
    given.require_type(tuple(FLOATS))
    return Stored.of_codes(given, FLOATS[given.dtype])


def _bytes(given: Given, cols: int | None = None) -> Stored:
    """FP8 or int8, or else FP4 in pairs."""
    given.require_type(("fp8_e4m3", *PAIRS))
    if given.dtype in ("fp8_e4m3", "int8"):
        return Stored.of_codes(given, FP8 if given.dtype == "fp8_e4m3" else INT8, cols=cols)
    return Stored.of_codes(given, FP4, COLS_8, cols=cols)


class Matrix:
    """A view of one stored matrix, or of a stack with the experts along the first axis of every tensor.

    It copies nothing, and its tensors may have any strides: pass `tensor.mT` for one that is held transposed. They are
    all on the CPU, or all on the layer's GPU. The constructors take them under the names and in the shapes that
    checkpoints store. Each takes a `bias` of [outputs], and `inputs`, which declares how activations are quantized.

    A `group_size` of None is inferred from the scales' shape, and -1 means one scale in each row.
    """

    __slots__ = ("_stored",)

    def __init__(self, stored: Stored, bias: Tensor | None = None, /) -> None:
        stored.add_bias(bias)
        self._stored = stored

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs], after the experts if it is a stack."""
        return self._stored.shape

    @property
    def format(self) -> Format:
        return self._stored.format

    @staticmethod
    def plain(weight: Tensor, *, bias: Tensor | None = None) -> Matrix:
        """[outputs, inputs] in f32, f16 or bf16. A bare tensor means this wherever a Matrix is taken."""
        return Matrix(_floats(Given.of("weight", weight)), bias)

    @staticmethod
    def compressed_tensors(
        weight: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        *,
        bits: int | None = None,
        group_size: int | None = None,
        block: tuple[int, int] | None = None,
        cols: int | None = None,
        weight_global_scale: Scale | None = None,
        input_scale: Scale | None = None,
        input_global_scale: Scale | None = None,
        inputs: Inputs | None = None,
        bias: Tensor | None = None,
    ) -> Matrix:
        """`weight` is int32 with integers of 4 (the default) or other `bits` packed along each row, int8, FP8, or
        uint8 with pairs of FP4. `cols` is needed for 3, 5 or 6 bits, or if a row's last word is not full. The two
        global scales divide."""
        given = Given.of("weight", weight)
        given.require_type((*WORDS, "fp8_e4m3", *PAIRS))
        type = _unsigned(4 if bits is None else bits)
        is_dense = given.dtype in WORDS and _crosses_words(given, type, cols)
        if given.dtype in WORDS:
            stored = Stored.of_codes(given, type, COLS_32_DENSE if is_dense else COLS_32, cols=cols)
        else:
            stored = _bytes(given, cols)
        if bits and given.dtype == "int8":
            stored.format = Format(SIGNED[bits])
        width = BITS[stored.format.element]
        if bits not in (None, width):
            raise ArgumentError(f"bits is {bits}, but weight is {given.dtype}, which holds elements of {width}")
        stored.add_scales("weight_scale", weight_scale, group_size, block)
        # Zero points by tensor or by block stay one to a byte, even beside packed weights.
        if weight_zero_point is not None and Given.of("weight_zero_point", weight_zero_point).dtype == "int8":
            stored.add_zeros("weight_zero_point", weight_zero_point, INT8, UNPACKED)
        else:
            stored.add_zeros(
                "weight_zero_point", weight_zero_point, _unsigned(width), ROWS_32_DENSE if is_dense else ROWS_32
            )
        stored.add_group_map("weight_g_idx", weight_g_idx)
        stored.add_global_scale("weight_global_scale", weight_global_scale, divides=True)
        if input_global_scale is None:
            stored.add_inputs(inputs, "input_scale", input_scale)
        elif input_scale is None:
            stored.add_inputs(inputs, "input_global_scale", input_global_scale, divides=True)
        else:
            raise ArgumentError("input_scale and input_global_scale exclude each other")
        return Matrix(stored, bias)

    @staticmethod
    def gptq(
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None = None,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        v1: bool = True,
        planes: bool = False,
        cols: int | None = None,
        inputs: Inputs | None = None,
        bias: Tensor | None = None,
    ) -> Matrix:
        """`qweight` is [inputs * bits / 32, outputs]. With `v1`, zero points are stored less one, unlike in "gptq_v2".
        With `planes`, fields of 3, 5 or 6 bits lie as in "gptq_p".

        Leave `qzeros` out for a symmetric checkpoint, and `g_idx` without activation order: that runs faster.
        """
        type = _unsigned(bits)
        along_cols, along_rows = COLS_32, ROWS_32
        if 32 % bits:
            along_cols, along_rows = (COLS_32_PLANES, ROWS_32_PLANES) if planes else (COLS_32_DENSE, ROWS_32_DENSE)
        stored = Stored.of_codes(Given.of("qweight", qweight), type, along_cols, cols_first=True, cols=cols)
        stored.add_scales("scales", scales, group_size, cols_first=True)
        stored.add_zeros("qzeros", qzeros, type, along_rows, cols_first=True)
        stored.flags = ZEROS_MINUS_ONE if v1 and qzeros is not None else 0
        stored.add_group_map("g_idx", g_idx)
        stored.add_inputs(inputs)
        return Matrix(stored, bias)

    @staticmethod
    def awq(
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None,
        *,
        group_size: int | None = None,
        inputs: Inputs | None = None,
        bias: Tensor | None = None,
    ) -> Matrix:
        """AutoAWQ's GEMM layout: `qweight` is [inputs, outputs / 8]. Without `qzeros`, every zero point is 8."""
        stored = Stored.of_codes(Given.of("qweight", qweight), UINT4, ROWS_32_AWQ, cols_first=True)
        stored.add_scales("scales", scales, group_size, cols_first=True)
        stored.add_zeros("qzeros", qzeros, UINT4, ROWS_32_AWQ, cols_first=True)
        stored.add_inputs(inputs)
        return Matrix(stored, bias)

    @staticmethod
    def fp8(
        weight: Tensor,
        scale: Tensor,
        *,
        block: tuple[int, int] | None = None,
        input_scale: Scale | None = None,
        inputs: Inputs | None = None,
        bias: Tensor | None = None,
    ) -> Matrix:
        """E4M3 with a scale for the tensor, for each output, or for each `block`. Scales in uint8 are E8M0."""
        stored = Stored.of_codes(Given.of("weight", weight), FP8)
        stored.add_scales("scale", scale, block=block)
        stored.add_inputs(inputs, "input_scale", input_scale)
        return Matrix(stored, bias)

    @staticmethod
    def modelopt(
        weight: Tensor,
        weight_scale: Tensor,
        weight_scale_2: Scale | None = None,
        input_scale: Scale | None = None,
        *,
        block: tuple[int, int] | None = None,
        inputs: Inputs | None = None,
        bias: Tensor | None = None,
    ) -> Matrix:
        """`weight` is FP8, int8, or uint8 with pairs of FP4."""
        stored = _bytes(Given.of("weight", weight))
        stored.add_scales("weight_scale", weight_scale, block=block)
        stored.add_global_scale("weight_scale_2", weight_scale_2)
        stored.add_inputs(inputs, "input_scale", input_scale)
        return Matrix(stored, bias)

    @staticmethod
    def quark(
        weight: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        *,
        dtype: Literal["int4", "uint4", "int8", "uint8", "fp8_e4m3", "fp4"],
        group_size: int | None = None,
        block: tuple[int, int] | None = None,
        reorder: bool = True,
        weight_scale_2: Scale | None = None,
        input_scale: Scale | None = None,
        inputs: Inputs | None = None,
        bias: Tensor | None = None,
    ) -> Matrix:
        """`dtype` and `reorder` are the config's dtype and pack_method. Integers in groups are stored with their inputs
        first, so they need their `group_size`."""
        types = {"int4": INT4, "uint4": UINT4, "int8": INT8, "uint8": UINT8, "fp8_e4m3": FP8, "fp4": FP4}
        if dtype not in types:
            raise ArgumentError(f"dtype is {dtype!r}; it must be one of {', '.join(types)}")
        type = types[dtype]
        if type in (UINT4, UINT8) and weight_zero_point is None:
            raise ArgumentError(f"{dtype} needs its weight_zero_point")
        cols_first = type not in (FP8, FP4) and group_size not in (None, -1)
        along_rows, along_cols = UNPACKED, COLS_8 if type == FP4 else UNPACKED
        if type in (INT4, UINT4):
            along_rows, along_cols = (ROWS_32_AWQ, COLS_32_AWQ) if reorder else (ROWS_32, COLS_32)
        stored = Stored.of_codes(Given.of("weight", weight), type, along_rows if cols_first else along_cols, cols_first)
        stored.add_scales("weight_scale", weight_scale, group_size, block, cols_first)
        if type in (FP8, FP4):
            if weight_zero_point is not None:
                raise ArgumentError(f"{dtype} has no weight_zero_point")
        elif group_size is None and block is None and stored.format.block_cols < stored.cols:
            raise ArgumentError(f"weight_scale has groups, so {dtype} needs its group_size")
        stored.add_zeros("weight_zero_point", weight_zero_point, type, along_rows, cols_first)
        stored.add_global_scale("weight_scale_2", weight_scale_2)
        stored.add_inputs(inputs, "input_scale", input_scale)
        return Matrix(stored, bias)

    @staticmethod
    def mxfp4(blocks: Tensor, scales: Tensor, *, inputs: Inputs | None = None, bias: Tensor | None = None) -> Matrix:
        """As gpt-oss is published: `blocks` is [outputs, inputs / 32, 16], or [outputs, inputs / 2]."""
        given, shape = Given.of("blocks", blocks), Given.of("scales", scales).shape
        if len(shape) >= 2 and given.shape == (*shape, _MXFP4_BLOCK_BYTES):
            stored = Stored.of_codes(given._replace(shape=(*shape[:-1], shape[-1] * _MXFP4_BLOCK_BYTES)), FP4, COLS_8)
            assert stored.codes
            stored.codes = stored.codes._replace(given=given, axes=(*stored.codes.axes[:2], len(shape)), blocked=True)
        else:
            stored = Stored.of_codes(given, FP4, COLS_8)
        stored.add_scales("scales", scales, group_size=2 * _MXFP4_BLOCK_BYTES)
        stored.add_inputs(inputs)
        return Matrix(stored, bias)

    @staticmethod
    def gguf(blocks: Tensor, type: str, *, scale: Scale | None = None, bias: Tensor | None = None) -> Matrix:
        """`blocks` is uint8 [outputs, bytes], as the gguf package reads it. `type` is a block type, such as "Q4_K"."""
        name = f"gguf-{type.lower()}" if type.lower() in ("mxfp4", "nvfp4") else type.lower()
        format = Format(*_native.format_from_name(name))
        block_cols, block_bytes = _native.block_size(format.element)
        if not block_cols:
            raise ArgumentError(f"type is {type!r}, which is not one of GGUF's block types")
        raw = Stored.of_codes(Given.of("blocks", blocks), UINT8)
        count, rest = divmod(raw.cols, block_bytes)
        if rest:
            raise ArgumentError(f"blocks has rows of {raw.cols} bytes, but {type} needs whole blocks of {block_bytes}")
        assert raw.codes
        codes = raw.codes._replace(type=format.element, block_bytes=block_bytes)
        stored = Stored(raw.experts, raw.rows, count * block_cols, format, codes)
        stored.add_global_scale("scale", scale)
        return Matrix(stored, bias)

    @staticmethod
    def empty(shape: Sequence[int], format: str | Format, *, inputs: Inputs | None = None) -> Matrix:
        """A shape and a format, such as "int4-g128" or another matrix's, with no weights. It serves for probing."""
        if len(shape) not in (2, 3):
            raise ArgumentError(f"shape is {list(shape)}; it must be [outputs, inputs] or [experts, outputs, inputs]")
        format = Format(*_native.format_from_name(format)) if isinstance(format, str) else format
        experts = shape[0] if len(shape) == 3 else None
        return Matrix(Stored(experts, shape[-2], shape[-1], with_inputs(format, inputs, False)))

    def __getitem__(self, expert: int) -> Matrix:
        """One matrix of a stack."""
        if len(self.shape) != 3:
            raise TypeError("this is one matrix, and not a stack")
        stored = copy.copy(self._stored)
        stored.expert = range(self.shape[0])[operator.index(expert)]
        return Matrix(stored)

    def split(self, *, interleaved: bool = False) -> tuple[Matrix, Matrix]:
        """The gate and the up of a fused matrix: its two halves, or its even and odd rows."""
        if self._stored.half is not None or self._stored.rows % 2:
            raise ArgumentError(f"{self!r} is no fused gate and up: it is split already, or its rows are odd")
        gate, up = copy.copy(self._stored), copy.copy(self._stored)
        gate.half, up.half = 0, 1
        gate.rows = up.rows = self._stored.rows // 2
        gate.row_step = up.row_step = 2 if interleaved else 1
        up.first_row = 1 if interleaved else up.rows
        return Matrix(gate), Matrix(up)

    def __repr__(self) -> str:
        return f"Matrix({list(self.shape)}, {str(self.format)!r})"


Weights = Matrix | Tensor


def stored_of(name: str, weights: Weights, vector: bool = False) -> Stored:
    """With `vector`, a tensor may have one axis, and is then one row."""
    if isinstance(weights, Matrix):
        return weights._stored
    given = Given.of(name, weights)
    if not (vector and len(given.shape) == 1):
        return _floats(given)
    stored = _floats(given._replace(shape=(1, *given.shape)))
    assert stored.codes
    stored.codes = stored.codes._replace(given=given, axes=(None, None, 0))
    return stored
