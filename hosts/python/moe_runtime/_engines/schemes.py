"""An engine's parameters as matrices. Engines keep the checkpoint's tensor names, and nearly always its layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .. import Matrix

Layout = Literal["plain", "packed", "nibbles", "gptq", "awq", "fp8", "mxfp4", "nvfp4"]
_E8M0_ONE = 127


@dataclass(frozen=True)
class Scheme:
    """What the tensors themselves do not tell.

    "packed" is compressed-tensors' integers. "nibbles" is the same with bytes for words. "nvfp4" is under ModelOpt's
    names or compressed-tensors'.
    """

    layout: Layout
    bits: int = 4
    group_size: int = -1
    """Of integers; -1 is a scale for each row."""
    block: tuple[int, int] | None = None
    """Of FP8; None is a scale for each row or for the matrix."""
    inputs: str | None = None
    """As in `Matrix`. A stored input scale is read only if this is "fp8-tensor" or "nvfp4"."""
    ordered: bool = False
    """Activation order: g_idx assigns columns to groups."""
    symmetric: bool = False
    """There may be a tensor for zero points, but nothing need have been loaded into it."""

    @property
    def is_integer(self) -> bool:
        return self.layout in ("packed", "nibbles", "gptq", "awq")

    def ignores(self, name: str) -> bool:
        """Whether a tensor that engines load has no bearing on the matrix."""
        unordered = name.endswith("g_idx") and not self.ordered
        return unordered or name.endswith("weight_shape") or (self.layout == "gptq" and name.endswith("qzeros"))

    @property
    def granule(self) -> int:
        """A rank's share of the intermediate size must be a multiple of this."""
        if self.is_integer:
            return max(self.group_size, 32 // self.bits)
        return {"mxfp4": 32, "nvfp4": 16}.get(self.layout, max(self.block or (1,)))


def fp8_scheme(block: Any, *, static: bool) -> Scheme:
    """One dynamic scale for a whole batch would tie tokens together, so each token gets its own, which is finer."""
    if not block:
        return Scheme("fp8", inputs="fp8-tensor" if static else "fp8-token")
    rows, cols = block
    return Scheme("fp8", block=(rows, cols), inputs={128: "fp8-g128", 32: "mxfp8"}.get(cols))


def _words(nibbles: Tensor) -> Tensor:
    return nibbles.contiguous().view(torch.int32)


def _read_integers(scheme: Scheme, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Matrix:
    common: dict[str, Any] = {"group_size": scheme.group_size, "bias": bias}
    if scheme.layout == "awq":
        return Matrix.awq(tensors["qweight"], tensors["scales"], tensors["qzeros"], **common)
    if scheme.layout == "gptq":
        # Engines take only symmetric GPTQ, and do not read its zero points.
        order = tensors["g_idx"] if scheme.ordered else None
        return Matrix.gptq(tensors["qweight"], tensors["scales"], None, order, bits=scheme.bits, **common)
    scales, zeros = tensors["weight_scale"], None if scheme.symmetric else tensors.get("weight_zero_point")
    if scheme.layout == "nibbles":
        zeros = None if zeros is None else _words(zeros.mT).mT
        return Matrix.compressed_tensors(_words(tensors["weight"]), scales, zeros, bias=bias)
    order = tensors["weight_g_idx"] if scheme.ordered else None
    return Matrix.compressed_tensors(tensors["weight_packed"], scales, zeros, order, bits=scheme.bits, **common)


def read_stack(scheme: Scheme, tensors: Mapping[str, Tensor]) -> Matrix:
    """A view of tensors that each lead with the experts, under names such as "weight_scale"."""
    bias = tensors.get("bias")
    if scheme.layout == "plain":
        return Matrix.plain(tensors["weight"], bias=bias)
    if scheme.is_integer:
        return _read_integers(scheme, tensors, bias)

    def stored_input(*names: str) -> Tensor | None:
        static = scheme.inputs in ("fp8-tensor", "nvfp4")
        return next((tensors[name] for name in names if static and name in tensors), None)

    common: dict[str, Any] = {"bias": bias, "inputs": scheme.inputs}
    codes = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    if scheme.layout == "fp8":
        # Engines give every expert the largest input scale, as calibration seldom reaches some, and never others.
        stored = stored_input("input_scale")
        largest = None if stored is None else stored.max().repeat(len(stored))
        return Matrix.fp8(codes, scales, block=scheme.block, input_scale=largest, **common)
    if scheme.layout == "mxfp4":
        return Matrix.mxfp4(codes, scales, **common)
    if "weight_global_scale" in tensors:
        common |= {"weight_global_scale": tensors["weight_global_scale"]}
        return Matrix.compressed_tensors(codes, scales, input_global_scale=stored_input("input_global_scale"), **common)
    input_scale = stored_input("input_scale", "input_scale_2")
    return Matrix.modelopt(codes, scales, tensors["weight_scale_2"], input_scale, **common)


def read_matrix(scheme: Scheme, tensors: Mapping[str, Tensor]) -> Matrix:
    """The same for one projection."""
    return read_stack(scheme, {name: tensor.unsqueeze(0) for name, tensor in tensors.items()})[0]


def make_valid(scheme: Scheme, tensors: Mapping[str, Tensor]) -> None:
    """Mends dummy weights in place. Engines leave integers uninitialized and give scales either sign."""
    for name, tensor in tensors.items():
        if name.endswith("g_idx") and scheme.ordered:
            tensor.copy_(torch.arange(tensor.shape[-1], device=tensor.device) // scheme.group_size)
        elif "scale" in name and tensor.dtype is torch.uint8:
            tensor.clamp_(max=_E8M0_ONE)
        elif "scale" in name and tensor.element_size() > 1:
            tensor.abs_().clamp_(min=1e-6)
