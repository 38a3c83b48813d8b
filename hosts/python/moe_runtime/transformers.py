"""Makes a transformers model use moe-runtime.

`from_pretrained` loads a model with our layers as its MoE blocks. Importing this module also registers "moe_runtime"
with ExpertsInterface, for a model that is in memory already: `model.set_experts_implementation("moe_runtime")`.
"""

import copy
import os
import re
from pathlib import Path
from typing import Any, NoReturn, cast

import huggingface_hub
import safetensors
import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from ._errors import UnsupportedError
from ._experts import experts_forward, options_for
from ._layer import Checkpoint
from ._options import Options
from .torch import MoE

__all__ = ["from_pretrained"]

ExpertsInterface.register("moe_runtime", experts_forward)

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
# The names of a decoder layer's MoE block, stored or in memory, and of Granite's shared expert beside it.
_BLOCKS = "mlp|block_sparse_moe|feed_forward|mixer|shared_mlp"
# These families' decoder layers expect the router's scores beside the output, and drop them.
_RETURN_PAIRS = ("gpt_oss", "llama4", "llama4_text")


class _PairMoE(MoE):
    def forward(self, input: Tensor) -> Any:  # type: ignore[override, unused-ignore]
        return super().forward(input), None


class _Included(nn.Module):
    """Stands where a shared expert was beside the block, whose output now includes it."""

    def forward(self, input: Tensor) -> int:
        return 0


def _find_folder(name: str | os.PathLike[str], keywords: dict[str, Any]) -> Path:
    hub = {key: keywords.pop(key) for key in _HUB_KEYWORDS if key in keywords}
    subfolder = Path(keywords.pop("subfolder", ""))
    if isinstance(name, str) and not os.path.exists(name) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        wanted = [str(subfolder / pattern) for pattern in ("*.json", "*.safetensors")]
        # Some repositories hold the weights a second time, for other runtimes.
        unwanted = [str(subfolder / pattern) for pattern in ("*/*", "consolidated*")]
        name = huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted, **hub)
    return Path(name) / subfolder


def _block_pattern(checkpoint: Checkpoint) -> str:
    return rf"(?:^|\.)layers\.(?:{'|'.join(map(str, checkpoint.moe_layers))})\.(?:{_BLOCKS})\."


def _quantized_elsewhere(checkpoint: Checkpoint) -> str | None:
    """The name of a quantized matrix that is not ours to run, if there is one."""
    ours = re.compile(_block_pattern(checkpoint) + r"|\.experts\.|(?:^|\.)mtp\.")
    for path in sorted(checkpoint.folder.glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if not ours.search(name):
                    stored = file.get_slice(name)
                    if len(stored.get_shape()) > 1 and re.match("I32|I8|U8|F8|F4", stored.get_dtype()):
                        return str(name)
    return None


def _settle_quantization(config: Any, checkpoint: Checkpoint) -> None:
    """Leaves transformers its quantizer only if it has something to do, since most need a package or a GPU."""
    elsewhere = checkpoint.quant_method and _quantized_elsewhere(checkpoint)
    holders = [part for part in (config, config.get_text_config()) if getattr(part, "quantization_config", None)]
    if not elsewhere:
        for part in holders:
            vars(part).pop("quantization_config", None)
    elif not holders or checkpoint.quant_method not in AUTO_QUANTIZER_MAPPING:
        # It would take the codes for weights, and say nothing of it.
        raise UnsupportedError(
            f"{checkpoint.folder}: {elsewhere!r} is outside the MoE blocks and is quantized by "
            f"{checkpoint.quant_method}, which transformers cannot read here"
        )


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return (with_images if type(config) in with_images else transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]


def _empty_blocks(model: Any, checkpoint: Checkpoint) -> dict[int, tuple[nn.Module, str]]:
    """Takes the MoE blocks out of a model that has no weights yet. Returns where each layer's was."""
    places = {}
    for path, block in list(model.named_modules()):
        match = re.fullmatch(rf"((?:.*\.)?layers\.(\d+))\.({_BLOCKS})", path)
        if match and hasattr(block, "experts"):
            parent = model.get_submodule(match[1])
            places[int(match[2])] = parent, match[3]
            parent.add_module(match[3], nn.Identity())
            if getattr(parent, "shared_mlp", None) is not None:
                parent.shared_mlp = _Included()
    if tuple(sorted(places)) != checkpoint.moe_layers:
        raise UnsupportedError(
            f"{checkpoint.folder}: {type(model).__name__} has MoE blocks in layers {sorted(places)}, "
            f"but config.json puts them in {list(checkpoint.moe_layers)}"
        )
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, _block_pattern(checkpoint)}
    return places


def _refuse_to_save(*args: object, **keywords: object) -> NoReturn:
    raise UnsupportedError("this model's experts are packed by moe-runtime, and would be missing from what is saved")


def from_pretrained(name: str | os.PathLike[str], /, **keywords: Any) -> Any:
    """Loads a transformers model from a folder or the Hub, with our layers as its MoE blocks.

    transformers never reads those blocks, so quantized experts stay packed. Each is prepared where `device_map` puts
    its decoder layer, in the model's `dtype`. The other keywords of `Options` are ours, and the rest are transformers'.
    """
    if "device" in keywords:
        raise TypeError("from_pretrained takes device_map, as transformers does, and not device")
    if keywords.get("output_loading_info"):
        raise TypeError("from_pretrained returns the model alone, and takes no output_loading_info")
    ours = cast(Options, {key: keywords.pop(key) for key in Options.__optional_keys__ - {"dtype"} if key in keywords})
    checkpoint = Checkpoint(_find_folder(name, keywords))
    config = copy.deepcopy(keywords.pop("config", None)) or transformers.AutoConfig.from_pretrained(
        checkpoint.folder, trust_remote_code=False
    )
    _settle_quantization(config, checkpoint)
    model_class = _model_class(config)
    places: dict[int, tuple[nn.Module, str]] = {}

    def build(_: type, *args: Any, **kwargs: Any) -> Any:
        model = model_class(*args, **kwargs)
        places.update(_empty_blocks(model, checkpoint))
        return model

    # transformers builds a model on the meta device and then fills it, with no hook in between. This subclass is that
    # hook: calling it gives an instance of the real class.
    loader: Any = type(model_class.__name__, (model_class,), {"__new__": build, "__module__": model_class.__module__})
    model = loader.from_pretrained(checkpoint.folder, config=config, **keywords)

    block = _PairMoE if checkpoint.model_type in _RETURN_PAIRS else MoE
    while places:  # emptied, since a class is freed late and would keep the layers alive through it
        index, (parent, attribute) = places.popitem()
        device = next(parent.parameters()).device
        if device == torch.device("meta"):
            raise UnsupportedError(f"device_map offloads layer {index}, but a packed layer stays on one device")
        parent.add_module(attribute, block(checkpoint.load(index, **options_for(device, model.dtype) | ours)))
    model.save_pretrained = _refuse_to_save
    return model.eval()
