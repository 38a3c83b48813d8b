"""The scheme that each of vLLM's quantization methods loads.

Methods go by name, as no release has them all, and a subclass that is not listed may store something else.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._engines.policy import Declined
from .._engines.schemes import Scheme, fp8_scheme

_MXFP8 = fp8_scheme((1, 32), static=False)


def _fp4_inputs(name: str, *, declared: bool) -> str | None:
    """Before Blackwell no GPU multiplies FP4, and vLLM too keeps the activations in 16 bits."""
    native = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability()[0] >= 10
    return name if declared and native else None


def _nvfp4(method: Any) -> Scheme:
    declared = not getattr(method, "use_a16", False) and not getattr(method, "per_token_activation", False)
    return Scheme("nvfp4", inputs=_fp4_inputs("nvfp4", declared=declared))


def _packed(method: Any) -> Scheme | None:
    ordered = getattr(method, "has_g_idx", False) or getattr(method, "actorder", None) in ("group", "dynamic")
    scheme = Scheme("packed", method.num_bits, method.group_size or -1, ordered=ordered)
    return scheme if method.num_bits in (4, 8) else None


def _gptq(method: Any) -> Scheme:
    config = method.quant_config
    return Scheme("gptq", config.weight_bits, config.group_size, ordered=config.desc_act and config.group_size > 0)


def _awq(method: Any) -> Scheme | None:
    config = method.quant_config
    return Scheme("awq", 4, config.group_size) if config.weight_bits == 4 and config.zero_point else None


def _fp8(method: Any) -> Scheme:
    return fp8_scheme(method.weight_block_size, static=method.quant_config.activation_scheme == "static")


def _quark_mx(method: Any) -> Scheme | None:
    inputs = _fp4_inputs("mxfp4", declared=method.input_dtype == "mxfp4")
    return Scheme("mxfp4", inputs=inputs) if method.weight_dtype == "mxfp4" else None


def _modelopt_linear(method: Any) -> Scheme | None:
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym, kNvfp4Static

    if type(method.fmt).__name__ not in ("FormatScheme", "_DropInputScale"):
        return None
    if method.spec.weight == kNvfp4Static:
        return Scheme("nvfp4", inputs=_fp4_inputs("nvfp4", declared=method.spec.activation is not None))
    return (
        fp8_scheme(None, static=True) if method.spec.weight == method.spec.activation == kFp8StaticTensorSym else None
    )


_SCHEMES: dict[str, Callable[[Any], Scheme | None]] = {
    "UnquantizedFusedMoEMethod": lambda _: Scheme("plain"),
    "UnquantizedLinearMethod": lambda _: Scheme("plain"),
    "Fp8MoEMethod": _fp8,
    "Fp8LinearMethod": _fp8,
    "GptOssMxfp4MoEMethod": lambda _: Scheme("mxfp4"),
    "Mxfp4MoEMethod": lambda _: Scheme("mxfp4"),
    "PackedMxfp4MoEMethod": lambda _: Scheme("mxfp4"),
    "AutoGPTQMoEMethod": _gptq,
    "AutoGPTQLinearMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "AutoAWQLinearMethod": _awq,
    "AutoAWQMarlinLinearMethod": _awq,
    "CompressedTensorsWNA16MoEMethod": _packed,
    "CompressedTensorsWNA16MarlinMoEMethod": _packed,
    "CompressedTensorsWNA16": _packed,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda m: fp8_scheme(m.weight_block_size, static=m.static_input_scales),
    "CompressedTensorsW8A8Fp8": lambda m: fp8_scheme(m.weight_block_size, static=m.is_static_input_scheme),
    "CompressedTensorsW8A8Mxfp8MoEMethod": lambda _: _MXFP8,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: Scheme("mxfp4"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": _nvfp4,
    "CompressedTensorsW4A4Fp4": _nvfp4,
    "ModelOptFp8MoEMethod": lambda _: fp8_scheme(None, static=True),
    "ModelOptFp8LinearMethod": lambda _: fp8_scheme(None, static=True),
    "ModelOptMxFp8FusedMoE": lambda _: _MXFP8,
    "ModelOptNvFp4FusedMoE": _nvfp4,
    "ModelOptNvFp4LinearMethod": _nvfp4,
    "ModelOptNvFp4W4A16LinearMethod": lambda _: Scheme("nvfp4"),
    "ModelOptLinearMethod": _modelopt_linear,
    "QuarkW8A8Fp8MoEMethod": lambda m: fp8_scheme(getattr(m, "weight_block_size", None), static=m.static_input_scales),
    "QuarkW8A8Mxfp8MoEMethod": lambda _: _MXFP8,
    "QuarkOCP_MX_MoEMethod": _quark_mx,
    "QuarkNvfp4MoEMethod": _nvfp4,
    # Its loader splits the groups itself, so it has no granule but a word.
    "QuarkW4A16Int4MoEMethod": lambda m: Scheme("nibbles", symmetric=m.is_symmetric),
}


def scheme_of(method: Any) -> Scheme:
    name = type(method).__name__
    scheme = _SCHEMES[name](method) if name in _SCHEMES else None
    if scheme is None:
        raise Declined(f"it does not read these weights, which vLLM loads with {name}")
    return scheme


def scheme_of_linear(layer: Any) -> Scheme:
    delegates = type(layer.quant_method).__name__ == "CompressedTensorsLinearMethod"
    return scheme_of(layer.scheme if delegates else layer.quant_method)
