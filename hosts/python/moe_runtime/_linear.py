"""The dense linear op."""

from __future__ import annotations

from typing import Final, TypeVar, Unpack

from . import _native
from ._description import LAYER_BIAS, Matrices, Role, default_dtype, singles
from ._errors import ArgumentError
from ._matrix import Weights
from ._options import Options, translate
from ._plan import Plan, describe
from ._prepared import ALL, Prepared
from ._tensor import Tensor

_Output = TypeVar("_Output", bound=Tensor)


def _matrices(weight: Weights | None) -> Matrices:
    if weight is None:
        raise TypeError("weight must be a Matrix or a DLPack tensor, not None")
    return singles({Role.LINEAR: weight})


def _plan(matrices: Matrices, options: Options, probing: bool) -> _native._Planned:
    for name in "num_ids", "input_codes", "keep_shared_apart":
        if options.get(name):
            raise ArgumentError(f"{name} is an option of MoE layers, and not of a linear op")
    (stored,) = matrices[Role.LINEAR]
    config = LAYER_BIAS if stored.bias else 0, default_dtype(stored.format), stored.cols, stored.rows, stored.format
    return _native.plan_linear(config, translate(options, probing=probing))


class Linear(Prepared):
    """output = input @ weight.T + bias, with the weight packed on a device. It comes from `Linear.from_weights`."""

    def __init__(self, planned: _native._Planned, matrices: Matrices, options: Options, /) -> None:
        super().__init__(planned, matrices, options)
        self.input_size: Final = planned[3]
        self.output_size: Final = planned[4]

    @staticmethod
    def from_weights(weight: Weights, **options: Unpack[Options]) -> Linear:
        """`weight` is [outputs, inputs]. A bias is part of its Matrix."""
        matrices = _matrices(weight)
        return Linear(_plan(matrices, options, False), matrices, options)

    @staticmethod
    def probe(weight: Weights, **options: Unpack[Options]) -> Plan:
        """What `from_weights` would do. It reads no weight, and `device` may also be an architecture."""
        return describe(_plan(_matrices(weight), options, True))

    def run(
        self, input: Tensor, output: _Output, *, stream: int | None = None, workspace: Tensor | None = None
    ) -> _Output:
        """Fills and returns `output`, [..., output_size], which must not overlap `input`. See `Layer.run`."""
        if output is None:
            raise TypeError("output must be a DLPack tensor, not None")
        _native.run(self._native, stream, input, output, None, None, None, workspace, None)
        return output

    def set_weights(self, weight: Weights, *, stream: int | None = None) -> None:
        """Replaces the matrix and its bias, as `Layer.set_weights` does."""
        self._require_mutable()
        self._set(ALL, Role, _matrices(weight), stream)

    def __repr__(self) -> str:
        return self._show("input_size", "output_size")
