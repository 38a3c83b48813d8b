"""The methods that stand in for vLLM's in linear layers."""

import functools
from typing import Any, NoReturn

from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)

from .. import Error, Matrix
from .._engines.block import Block, Piece
from .._engines.dense import Dense, gains
from .._engines.parameters import tensors_of
from .._engines.policy import Declined, Report, accepted
from .._engines.schemes import Scheme, read_matrix
from ._loading import Loading
from ._schemes import scheme_of_linear

# Models read the weights of some other projections themselves, as latent attention does.
_PROJECTIONS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "in_proj_qkvz", "out_proj")


def _weights(layer: nn.Module) -> dict[str, Tensor]:
    """A bias stays vLLM's, which decides on each call whether it is added."""
    return {name: tensor for name, tensor in tensors_of(layer).items() if name != "bias"}


class _TakenMethod(LinearMethodBase):
    """It replaces the method that has created the layer's parameters."""

    def __init__(self, layer: nn.Module, loading: Loading) -> None:
        self.scheme: Scheme = scheme_of_linear(layer)
        self._loading, self._loaded = loading, False

    def matrix(self, layer: nn.Module) -> Matrix:
        try:
            return read_matrix(self.scheme, _weights(layer))
        except Error as error:
            raise Declined(str(error)) from error

    def create_weights(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        tensors = _weights(layer)
        if self._loading.claim(layer, self.scheme, tensors, first=not self._loaded):
            self._loaded = True
            self._offer(read_matrix(self.scheme, tensors))

    def _offer(self, matrix: Matrix) -> None:
        raise NotImplementedError


class SharedMethod(_TakenMethod):
    """A projection of a shared expert, which runs as a part of the block."""

    def __init__(self, layer: nn.Module, loading: Loading, block: Block, piece: Piece) -> None:
        super().__init__(layer, loading)
        self._block, self._piece = block, piece

    def _offer(self, matrix: Matrix) -> None:
        self._block.offer({self._piece: matrix})

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> NoReturn:
        raise NotImplementedError(f"moe-runtime runs the shared expert inside {self._block.name}, and not by itself")


class DenseMethod(_TakenMethod):
    def __init__(self, layer: nn.Module, loading: Loading) -> None:
        super().__init__(layer, loading)
        self.dense = Dense(loading.options)

    def _offer(self, matrix: Matrix) -> None:
        self.dense.offer(matrix)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self.dense.run(x)
        return output if bias is None else output + bias


def _quantizes_apart(name: str, layer: nn.Module) -> bool:
    """A norm or an activation quantizes the other projections' inputs. With a key, attention may do so for this one."""
    keys = (getattr(layer, key, None) for key in ("input_quant_key", "_input_quant_key"))
    return name.endswith(".o_proj") and all(key is None for key in keys)


def take_projections(model: nn.Module, loading: Loading, report: Report) -> None:
    layer: Any
    for name, layer in model.named_modules():
        plain = type(layer) in (QKVParallelLinear, MergedColumnParallelLinear, RowParallelLinear)
        if not plain or name.rpartition(".")[2] not in _PROJECTIONS:
            continue
        try:
            method = DenseMethod(layer, loading)
            if not gains(method.scheme, layer.output_size, quantizes_apart=_quantizes_apart(name, layer)):
                continue
            matrix = method.matrix(layer)
            plan = accepted(functools.partial(method.dense.probe, matrix))
        except Declined:
            continue
        layer.quant_method = method
        report.took(name, f"dense projections ({matrix.format} on {plan.backend})")
