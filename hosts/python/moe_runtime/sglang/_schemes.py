"""The method with which SGLang would load a layer's experts, and the scheme that it loads.

Methods go by name, since a subclass that is not listed may store something else.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.layers.moe.utils import MoeRunnerBackend, get_moe_runner_backend
from sglang.srt.layers.quantization.marlin_utils import check_moe_marlin_supports_layer
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from .._engines.hooks import rebound
from .._engines.policy import Declined
from .._engines.schemes import Scheme, fp8_scheme


@contextlib.contextmanager
def as_for_marlin() -> Iterator[None]:
    """SGLang's methods then create the same parameters on any hardware, and for shapes that its kernels refuse."""
    changes = {
        "get_moe_runner_backend": (get_moe_runner_backend, lambda: MoeRunnerBackend.MARLIN),
        "check_moe_marlin_supports_layer": (check_moe_marlin_supports_layer, lambda *arguments, **keywords: True),
    }
    try:
        with rebound("sglang.srt.layers.quantization.", changes):
            yield
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise Declined(f"SGLang cannot load these experts for it: {' '.join(str(error).split())}") from error


def loader_of(layer: Any) -> Any:
    config = layer.quant_config
    # Otherwise compressed-tensors' MXFP4 would get parameters under gpt-oss's names, which nothing is loaded into.
    layer.serves_fused_mxfp4 = False
    with as_for_marlin():
        loader = (config and config.get_quant_method(layer, layer.layer_name)) or UnquantizedFusedMoEMethod()
    if type(loader).__name__ == "Mxfp4MoEMethod":  # it pads the experts for every kernel but DeepGEMM's
        loader.use_marlin, loader.use_deep_gemm = False, True
    return loader


def _fp8(method: Any) -> Scheme | None:
    config = method.quant_config
    if not config.is_checkpoint_fp8_serialized or method.is_fp4_expert:
        return None
    return fp8_scheme(config.weight_block_size, static=config.activation_scheme == "static")


def _packed(scheme: Any) -> Scheme | None:
    ordered = scheme.actorder in ("group", "dynamic")
    # SGLang does not transpose zero points as it does the rest, so what it loads has no layout that we know.
    return Scheme("packed", scheme.num_bits, scheme.group_size or -1, ordered=ordered) if scheme.sym else None


def _gptq(method: Any) -> Scheme | None:
    config = method.quant_config
    ordered = config.desc_act and config.group_size > 0
    return Scheme("gptq", config.weight_bits, config.group_size, ordered=ordered) if config.is_sym else None


def _awq(scheme: Any) -> Scheme | None:
    config = scheme.quant_config
    return Scheme("awq", 4, config.group_size) if config.zero_point and config.group_size > 0 else None


def _modelopt_fp8(method: Any) -> Scheme | None:
    return fp8_scheme(None, static=True) if method.quant_config.is_checkpoint_fp8_serialized else None


def _modelopt_nvfp4(method: Any) -> Scheme | None:
    return Scheme("nvfp4") if method.quant_config.is_checkpoint_nvfp4_serialized else None


_SCHEMES: dict[str, Callable[[Any], Scheme | None]] = {
    "UnquantizedFusedMoEMethod": lambda _: Scheme("plain"),
    "Fp8MoEMethod": _fp8,
    "Mxfp4MoEMethod": lambda _: Scheme("mxfp4"),
    "GPTQMarlinMoEMethod": _gptq,
    "AWQMoEScheme": _awq,
    "CompressedTensorsWNA16MoE": _packed,
    "CompressedTensorsW8A8Fp8MoE": lambda s: fp8_scheme(s.weight_block_size, static=s.static_input_scales),
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: Scheme("nvfp4"),
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: Scheme("mxfp4"),
    "ModelOptFp8MoEMethod": _modelopt_fp8,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "QuarkW8A8FP8MoE": lambda s: fp8_scheme(None, static=s.is_static_input_scheme),
}


def scheme_of(layer: Any, loader: Any) -> Scheme:
    owner = layer.scheme or loader
    name = type(owner).__name__
    scheme = _SCHEMES[name](owner) if name in _SCHEMES else None
    if scheme is None:
        raise Declined(f"it does not read these weights, which SGLang loads with {name}")
    return scheme
