"""A quantized dense projection inside an engine."""

import weakref

import torch
from torch import Tensor

from .. import Linear, Matrix, Options, Plan
from .schemes import Scheme

_by_key: weakref.WeakValueDictionary[int, "Dense"] = weakref.WeakValueDictionary()


# On an H100, quantizing a long prompt's rows takes as long as FP8 saves in multiplying them by so many outputs.
_FEW_OUTPUTS = 2048


def gains(scheme: Scheme, outputs: int, *, quantizes_apart: bool) -> bool:
    """Engines multiply FP8 weights by FP8 activations, at twice the rate of our linear op for a long prompt.

    That is no gain for a narrow matrix if the engine `quantizes_apart`, in a launch of its own.
    """
    if scheme.inputs == "fp8-g128":
        return quantizes_apart and outputs <= _FEW_OUTPUTS
    return scheme.is_integer and not scheme.ordered


class Dense:
    def __init__(self, options: Options) -> None:
        self.linear: Linear | None = None
        self.runs = 0
        """Calls from Python: a graph counts when it is captured."""
        self._options: Options = {**options, "mutable": True}

    def probe(self, matrix: Matrix) -> Plan:
        return Linear.probe(matrix, **self._options)

    def offer(self, matrix: Matrix) -> None:
        """Packs the matrix: in place, if there is one already."""
        if self.linear is not None:
            self.linear.set_weights(matrix)
            return
        self.linear = Linear.from_weights(matrix, **self._options)
        self._output_size = self.linear.output_size
        # The op finds us by this tensor's address. A name or a number would be compiled into the graph, which engines
        # keep on disk, and which they compile once for all layers only if it is the same for all.
        self._key = torch.zeros(1, device=self._options["device"])
        _by_key[self._key.data_ptr()] = self

    def run(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            output: Tensor = torch.ops.moe_runtime.engine_linear(input, self._key, self._output_size)
            return output
        return _run(input, self._key, self._output_size)


def _allocate(input: Tensor, key: Tensor, output_size: int) -> Tensor:
    return input.new_empty((*input.shape[:-1], output_size))


def _run(input: Tensor, key: Tensor, output_size: int) -> Tensor:
    dense = _by_key[key.data_ptr()]
    assert dense.linear is not None
    dense.runs += 1
    return dense.linear.run(input.contiguous(), _allocate(input, key, output_size))


_OP = "moe_runtime::engine_linear"
torch.library.define(_OP, torch.library.infer_schema(_run, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl(_OP, "default", _run)
torch.library.register_fake(_OP, _allocate)
