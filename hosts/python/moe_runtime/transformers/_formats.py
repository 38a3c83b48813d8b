"""Quantized matrices outside the blocks that the library reads by itself.

A matrix's own tensors decide its format, since exclusion lists are loose. The settings add what they cannot tell.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import FormatError, Linear, Matrix, UnsupportedError
from ._experts import exact_options
from ._files import Store

_METHODS = r"awq|gptq|(intel/)?auto[-_]round|fp8|mxfp8|mxfp4|modelopt\w*|compressed[-_]tensors|quark"
# Settings under which the stored matrices alone do not make the model.
_FORBIDDEN = (
    "adapter",
    "hadamard_config",
    "is_marlin_format",
    "moe_sparsity_config",
    "pre_quant_scale",
    "rotation",
    "rotation_config",
    "spinquant_config",
    "super_bits",
    "transform_config",
)
# The layouts that are read, where a setting could name another one with the same tensors.
_LAYOUTS = {
    "awq": {"version": "gemm", "format": "gemm", "checkpoint_format": "gemm", "backend": "(?!llm.awq).*"},
    "gptq": {"format": "gptq|gptq_v2|gptq_p", "checkpoint_format": "gptq|gptq_v2|gptq_p"},
    "auto-round": {"data_type": "int(_a?sym)?"},
    "compressed-tensors": {"format": "(?!marlin).*"},
}
_WIDTHS = (2, 3, 4, 5, 6, 8)
_CODE_TYPES = re.compile("I32|I8|U8|F8|F4")
# Other spellings of a matrix's tensors. The first four follow the name of a stack.
_SPELLINGS = {
    "blocks": "weight",
    "scale_inv": "weight_scale",
    "scale": "weight_scale",
    "scales": "weight_scale",
    "weight_scale_inv": "weight_scale",
    "weight_packed": "weight",
    "activation_scale": "input_scale",
    "qzeros": "weight_zero_point",
    "g_idx": "weight_g_idx",
}
_USED = {"qweight", "weight", "weight_scale", "weight_scale_2", "weight_global_scale", "weight_zero_point"}
_USED |= {"weight_g_idx", "weight_shape", "input_scale", "input_global_scale"}
# These only say how activations or the KV cache may be rounded, and we may always be more precise.
ROUNDING = re.compile(r"(?:^|\.)(?:[qkv]|kv|prob|input|output)_(?:scale|zero_point)$")
# The rows of the identity that are dequantized at a time, which bounds its memory.
_IDENTITY_ROWS = 1024


def method_of(settings: dict[str, Any]) -> str:
    name = settings.get("quant_method") or ""
    return str(getattr(name, "value", name)).lower().replace("_", "-").removeprefix("intel/")


def check_settings(settings: dict[str, Any], where: str) -> None:
    """Refuses what would change the meaning of tensors that look as usual."""
    method = method_of(settings)
    if method and not re.fullmatch(_METHODS, method.replace("modelopt-", "modelopt_")):
        raise UnsupportedError(f"{where}: quant_method is {method!r}, which moe-runtime does not read")
    refused = [key for key in _FORBIDDEN if settings.get(key)]
    if re.search("rotation|quarot|svd", str(settings.get("algo_config")), re.IGNORECASE):
        refused.append("algo_config")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        refused.append("sparsity_config")
    for key, pattern in _LAYOUTS.get(method, {}).items():
        value = settings.get(key)
        if value is not None and not re.fullmatch(pattern, str(getattr(value, "value", value)).lower()):
            refused.append(key)
    if refused:
        raise UnsupportedError(
            f"{where}: moe-runtime does not read {method} with {refused[0]}={settings[refused[0]]!r}"
        )


def _values_of(settings: Any, *keys: str) -> Iterator[Any]:
    """At any depth, since a scheme may be for some modules only."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            if key in keys:
                yield from value if isinstance(value, list | tuple) else [value]
            else:
                yield from _values_of(value, *keys)


def _repeats(words: Tensor, value: int, bits: int, planes: bool) -> bool:
    """Whether every packed field of [groups, words] has this value."""
    low = bits if not planes or 32 % bits == 0 else 2 if bits == 3 else 4
    run = sum((value % 2**low) << (low * i) | (value >> low) << (32 * low + (bits - low) * i) for i in range(32))
    octets = words.contiguous().view(torch.uint8)
    period = octets.new_tensor(list(run.to_bytes(4 * bits, "little")))
    return bool((octets == period.repeat(octets.shape[-1] // len(period) + 1)[: octets.shape[-1]]).all())


class Settings:
    """What the matrices need of a quantizer's settings."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.method = method_of(settings)
        self.all = settings
        sides = _values_of(settings, "group_size", "q_group_size", "weight_block_size", "block_structure", "block_size")
        # ModelOpt and FP8 checkpoints often leave their usual block unsaid.
        self.sides = [*dict.fromkeys(int(side) for side in sides if isinstance(side, int | float) and side > 0), 128]

    @property
    def _labels(self) -> set[str]:
        return {str(self.all[key]).lower() for key in ("format", "checkpoint_format") if self.all.get(key)}

    def has_planes(self, bits: int) -> bool:
        """Under any format, GPTQModel has planes for 5 and 6 bits. AutoRound has none."""
        by_gptqmodel = self.method == "gptq" and "autoround_version" not in self.all
        return "gptq_p" in self._labels or (by_gptqmodel and bits in (5, 6))

    @property
    def zeros_lack_one(self) -> bool:
        """GPTQ's first format stores each zero point less one."""
        if self.method == "auto-round":
            packing = self.all.get("packing_format") or self.all.get("backend")
            return packing not in ("auto_round", "auto_round:gptqmodel")
        if len(self._labels) > 1:
            raise FormatError("format and checkpoint_format disagree on whether GPTQ's zero points are stored less one")
        return not self._labels & {"gptq_v2", "gptq_p"}

    @property
    def has_dynamic_fp8_inputs(self) -> bool:
        if self.method == "fp8":
            return self.all.get("activation_scheme") != "static"
        inputs = [group.get("input_activations") or {} for group in (self.all.get("config_groups") or {}).values()]
        return bool(inputs) and all(
            x.get("dynamic") and (x.get("type"), x.get("num_bits")) == ("float", 8) for x in inputs
        )


@dataclass(frozen=True)
class Quantized:
    """The tensors of one stored matrix, or of one stack of experts."""

    name: str
    """Of the tensor that would hold it, were it not quantized."""
    parts: dict[str, str]
    store: Store
    settings: Settings

    def _refuse(self, cause: str, kind: type[Exception] = UnsupportedError) -> NoReturn:
        file = self.store.tensors[next(iter(self.parts.values()))].file
        raise kind(f"{file}: {self.name!r} {cause}")

    def _side(self, size: int, count: int) -> int:
        """Of the block that shares a scale, along an axis of `size` weights and `count` scales."""
        if count == size:
            return 1
        fitting = [side for side in self.settings.sides if math.ceil(size / side) == count]
        if count and size % count == 0 and (size // count in fitting or not fitting):
            return size // count
        return fitting[0] if fitting else self._refuse(f"has {count} scales along {size} weights", FormatError)

    def _group_size(self, cols: int, count: int) -> int:
        return -1 if count == 1 else self._side(cols, count)

    def _group_map(self, tensors: dict[str, Tensor], group_size: int) -> Tensor | None:
        """None if the columns are in plain order, which is faster and which more backends take."""
        groups = tensors.get("weight_g_idx")
        if groups is None or group_size < 0 or not groups.numel() or bool((groups < 0).all()):
            return None
        return None if torch.equal(groups.long(), torch.arange(len(groups)) // group_size) else groups.int()

    def _gptq_or_awq(self, tensors: dict[str, Tensor], cols: int | None, bias: Tensor | None) -> Matrix:
        codes, scales, zeros = tensors["qweight"], tensors["weight_scale"], tensors.get("weight_zero_point")
        groups, rows = scales.shape
        if codes.shape[1] != rows:
            if zeros is None or self.settings.all.get("pack_method") is not None:
                self._refuse("is in Quark's variant of AWQ, which moe-runtime reads only for experts that it knows")
            return Matrix.awq(codes, scales, zeros, group_size=self._group_size(len(codes), groups), bias=bias)
        if zeros is not None and not zeros.numel():
            zeros = None
        bits = 32 * zeros.shape[1] // rows if zeros is not None else int(self.settings.all.get("bits", 4))
        bits = 32 * len(codes) // cols if cols else bits
        if bits not in _WIDTHS:
            self._refuse(f"has codes of {bits} bits, and moe-runtime reads 2 to 6 and 8")
        cols, planes = cols or 32 * len(codes) // bits, self.settings.has_planes(bits)
        # Symmetric zero points are the midpoint, which writers store with or without the offset under either label.
        midpoints = (2 ** (bits - 1), 2 ** (bits - 1) - 1) if self.settings.all.get("sym", True) else ()
        if zeros is not None and any(_repeats(zeros, value, bits, planes) for value in midpoints):
            zeros = None
        size = self._group_size(cols, groups)
        order = self._group_map(tensors, size)
        v1 = zeros is not None and self.settings.zeros_lack_one
        return Matrix.gptq(
            codes, scales, zeros, order, bits=bits, group_size=size, v1=v1, planes=planes, cols=cols, bias=bias
        )

    def _integers(self, tensors: dict[str, Tensor], cols: int | None, bias: Tensor | None) -> Matrix:
        codes, scales, bits = tensors["weight"], tensors["weight_scale"], 8
        if codes.dtype == torch.int32:
            cols = int(tensors["weight_shape"][-1]) if "weight_shape" in tensors else cols
            if not cols or not self.parts["weight"].endswith("weight_packed"):
                self._refuse(f"holds packed integers of {self.settings.method}, which only known experts may")
            declared = [n for n in _WIDTHS if n in _values_of(self.settings.all, "num_bits")] or [4, 8]
            fitting = [
                n for n in declared if codes.shape[-1] in (math.ceil(cols * n / 32), math.ceil(cols / (32 // n)))
            ]
            if len(fitting) != 1:
                self._refuse(
                    f"has {codes.shape[-1]} words for {cols} columns, which must fit just one of {declared} bits"
                )
            bits = fitting[0]
        else:
            cols = codes.shape[-1]
        block = self._block(codes, scales, cols)
        size = block[1] if block and block[0] == 1 else -1
        zeros, order = tensors.get("weight_zero_point"), self._group_map(tensors, size)
        return Matrix.compressed_tensors(codes, scales, zeros, order, bits=bits, cols=cols, bias=bias, block=block)

    def _block(self, codes: Tensor, scales: Tensor, cols: int) -> tuple[int, int] | None:
        """None for one scale in all, or for one a row."""
        rows = codes.shape[-2]
        if scales.ndim < codes.ndim or scales.shape[-2:] in ((1, 1), (rows, 1)):
            return None
        return self._side(rows, scales.shape[-2]), self._side(cols, scales.shape[-1])

    def _fp8(
        self, tensors: dict[str, Tensor], input_scale: Tensor | None, bias: Tensor | None, with_inputs: bool
    ) -> Matrix:
        codes, scales = tensors["weight"], tensors["weight_scale"]
        if scales.ndim == codes.ndim + 2:  # ModelOpt's blocks
            scales = scales[..., :, 0, :, 0]
        block = self._block(codes, scales, codes.shape[-1])
        inputs: Any = None
        if with_inputs and input_scale is None and self.settings.has_dynamic_fp8_inputs:
            in_groups = "fp8-g128-e8m0" if self.settings.all.get("scale_fmt") == "ue8m0" else "fp8-g128"
            inputs = {None: "fp8-token", (128, 128): in_groups, (1, 32): "mxfp8"}.get(block)
        return Matrix.fp8(codes, scales, block=block, input_scale=input_scale, inputs=inputs, bias=bias)

    def _fp4(self, tensors: dict[str, Tensor], input_scale: Tensor | None, bias: Tensor | None) -> Matrix:
        codes, scales = tensors["weight"].view(torch.uint8), tensors["weight_scale"]
        if scales.dtype != torch.float8_e4m3fn:
            return Matrix.mxfp4(codes, scales.view(torch.uint8), bias=bias)
        block = 1, self._side(2 * codes.shape[-1], scales.shape[-1])
        if (divisor := tensors.get("weight_global_scale")) is not None:
            return Matrix.compressed_tensors(
                codes, scales, block=block, weight_global_scale=divisor, input_global_scale=input_scale, bias=bias
            )
        # Blocks of 32 go with FP8 inputs, whose scale means something else.
        if block[1] != 16 or "W4A16" in str(self.settings.all.get("quant_algo")):
            input_scale = None
        return Matrix.modelopt(codes, scales, tensors.get("weight_scale_2"), input_scale, block=block, bias=bias)

    def read(self, cols: int | None = None, bias: Tensor | None = None, with_inputs: bool = False) -> Matrix:
        """`with_inputs` lets a backend round the input as the checkpoint declares, which is faster for experts."""
        for part, name in self.parts.items():
            if part not in _USED and not ROUNDING.search(part):
                self._refuse(f"comes with {name!r}, which moe-runtime would leave out")
        if not self.settings.method:
            self._refuse("is quantized, but the config has no quantization_config", FormatError)
        if "weight_scale" not in self.parts:
            self._refuse("is quantized, but has no scales", FormatError)
        tensors = {part: self.store.read(name) for part, name in self.parts.items() if part in _USED}
        if "qweight" in tensors:
            if tensors["qweight"].dtype != torch.int32 or {tensors[x].ndim for x in ("qweight", "weight_scale")} != {2}:
                self._refuse("is not packed as a matrix of int32")
            return self._gptq_or_awq(tensors, cols, bias)
        codes, scales = tensors["weight"].dtype, tensors["weight_scale"].dtype
        has_byte_scales = scales.itemsize == 1
        if codes == torch.int32 or (codes == torch.int8 and not has_byte_scales):
            return self._integers(tensors, cols, bias)
        if "weight_zero_point" in tensors and bool(tensors["weight_zero_point"].float().any()):
            self._refuse("has floats with zero points, which moe-runtime does not read")
        input_scale = tensors.get("input_global_scale", tensors.get("input_scale")) if with_inputs else None
        if input_scale is not None and not bool(((input_scale > 0) & input_scale.isfinite()).all()):
            input_scale = None  # an expert that calibration never reached
        if codes == torch.float8_e4m3fn:
            return self._fp8(tensors, input_scale, bias, with_inputs)
        if codes in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2) and has_byte_scales:
            return self._fp4(tensors, input_scale, bias)
        return self._refuse(f"has codes in {codes} with scales in {scales}, which moe-runtime does not read")


def dequantize(matrix: Matrix) -> Tensor:
    """To f32, as its product with the identity, so that formats are decoded in the library alone."""
    rows, cols = matrix.shape
    linear = Linear.from_weights(matrix, **exact_options())
    columns = torch.empty(cols, rows, dtype=torch.float32, device="cpu")
    for first in range(0, cols, _IDENTITY_ROWS):
        output = columns[first : first + _IDENTITY_ROWS]
        identity = output.new_zeros(len(output), cols)
        identity.diagonal(first).fill_(1)
        linear.run(identity, output)
    return columns.mT.contiguous()


def find_quantized(store: Store, settings: Settings) -> dict[str, Quantized]:
    """By the names that they would have unquantized. A bias is no part of one."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in store.tensors:
        module, _, leaf = name.rpartition(".")
        modules[module][leaf] = name

    def holds_codes(name: str | None) -> bool:
        stored = store.tensors.get(name or "")
        return stored is not None and len(stored.shape) > 1 and bool(_CODE_TYPES.match(stored.dtype))

    found = {}
    for module, leaves in modules.items():
        is_scaled = "weight" in leaves and "weight_scale" in leaves
        if is_scaled or {"qweight", "weight_packed"} & leaves.keys() or holds_codes(leaves.get("weight")):
            found[f"{module}.weight"] = {leaf: name for leaf, name in leaves.items() if leaf != "bias"}
        for stack in "gate_up_proj", "up_proj", "down_proj":
            if holds_codes(leaves.get(stack)) or f"{stack}_blocks" in leaves:
                found[f"{module}.{stack}"] = {
                    leaf[len(stack) + 1 :] or "weight": name
                    for leaf, name in leaves.items()
                    if leaf.startswith(stack) and not leaf.endswith("_bias")
                }
    return {
        name: Quantized(name, {_SPELLINGS.get(leaf, leaf): key for leaf, key in parts.items()}, store, settings)
        for name, parts in found.items()
    }
