"""from_pretrained: transformers builds and fills the model, but for the modules that are packed."""

from __future__ import annotations

import copy
import functools
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers.integrations.accelerate import expand_device_map
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import logging

from .. import ArgumentError, Checkpoint, DeviceError, ExpertCache, FileError, Options, UnsupportedError
from ._files import Store, find_quantization, find_weights, pin_revision
from ._formats import Settings, check_settings
from ._modules import check_placement, guard
from ._offload import Offload
from ._plan import Plan, Unit
from ._sealed import ElementSize

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# The other keywords of transformers' from_pretrained that never set a field of the config.
_LOADING_KEYWORDS = (
    *("adapter_kwargs", "adapter_name", "allow_all_kernels", "device_map", "disable_mmap", "dtype", "fusion_config"),
    *("generation_config", "ignore_mismatched_sizes", "kernel_config", "key_mapping", "max_memory", "offload_buffers"),
    *("offload_folder", "output_loading_info", "torch_dtype", "tqdm_class", "use_kernels", "use_safetensors"),
    *("kernels_mode", "variant", "weights_only"),
)
_SPLIT = "moe_runtime.distributed splits a layer over processes, and device_map a model over devices"
_REFUSED = {
    "device_mesh": _SPLIT,
    "distributed_config": _SPLIT,
    "gguf_file": "it reads safetensors files",
    "quantization_config": "a quantized checkpoint is read as it is stored, and quantize= rounds unquantized experts",
    "state_dict": "it packs the experts from their files",
    "tp_plan": _SPLIT,
    "tp_size": _SPLIT,
}
# Options of a single layer that a whole model could not honour.
_LAYER_OPTIONS = ("input_codes", "mutable", "num_ids", "quantize_inputs")


def _refuse_keywords(keywords: dict[str, Any]) -> None:
    if "device" in keywords:
        raise TypeError("from_pretrained takes device_map, as transformers does, and not device")
    for key, reason in _REFUSED.items():
        if keywords.pop(key, None) is not None:
            raise UnsupportedError(f"moe-runtime's from_pretrained takes no {key}: {reason}")
    for key in _LAYER_OPTIONS:
        if key in keywords:
            raise ArgumentError(f"{key} is an option of a single layer, and from_pretrained does not take it")
    if keywords.get("use_safetensors") is False:
        raise UnsupportedError("use_safetensors is False, but moe-runtime reads only safetensors files")
    if (implementation := keywords.pop("experts_implementation", None)) not in (None, "moe_runtime"):
        raise ArgumentError(f"experts_implementation is {implementation!r}, but moe-runtime runs this model's experts")


def _find_config(name: str, hub: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """Takes the config and the keywords that set its fields out of `keywords`."""
    given = keywords.pop("config", None)
    trusted = keywords.pop("trust_remote_code", None)
    keywords.pop("code_revision", None)  # of remote code, which is never run
    fields = {key: keywords.pop(key) for key in list(keywords) if key not in _LOADING_KEYWORDS}
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        source = name if given is None else os.fspath(given)
        try:
            stored, _ = transformers.PreTrainedConfig.get_config_dict(source, **hub)
            if not stored:
                raise FileError(f"{source}: there is no config.json")
            if stored.get("model_type") not in transformers.CONFIG_MAPPING:
                raise UnsupportedError(
                    f"{source}: model_type is {stored.get('model_type')!r}, "
                    f"which transformers {transformers.__version__} does not have"
                )
            config, fields = transformers.AutoConfig.from_pretrained(
                source, return_unused_kwargs=True, trust_remote_code=False, **hub, **fields
            )
        except OSError as error:
            raise FileError(str(error)) from error
        fields = {
            key: value for key, value in fields.items() if key not in ("name_or_path", "_from_auto", *_HUB_KEYWORDS)
        }
    if trusted and any(key.startswith("AutoModel") for key in getattr(config, "auto_map", None) or ()):
        raise UnsupportedError(
            f"{name}: trust_remote_code asks for the repository's own model, but moe-runtime runs only transformers'. "
            "Leave the keyword out"
        )
    for key, value in fields.items():
        holder = next((part for part in (config, config.get_text_config()) if hasattr(part, key)), None)
        if holder is None:
            keywords[key] = value
        else:
            setattr(holder, key, value)
    return config


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if found is not None and isinstance(config, found.config_class):
            return found
    for task in "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MULTIMODAL_LM":
        classes = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")
        if type(config) in classes:
            return classes[type(config)]
    raise UnsupportedError(f"transformers has no language model for the model_type {config.model_type!r}")


def _checkpoint_opener(name: str, files: list[str], config: Any, keywords: dict[str, Any]) -> Any:
    """Opens these files under this config. None if the library would not find the same tensors, or may not map them."""
    is_elsewhere = os.path.isfile(name) or "/" in (getattr(config, "transformers_weights", None) or "")
    if is_elsewhere or keywords.get("key_mapping") or keywords.get("disable_mmap"):
        return None
    fields = config.to_dict()
    if fields["model_type"] in ("granitemoeshared", "granitemoehybrid", "granitemoe_swa"):
        # Their shared expert is a module beside the block, and each of the two must give its own output.
        fields["model_type"] = "granitemoe"
    folder = os.path.abspath(os.path.dirname(files[0]))
    text = json.dumps(fields, default=str)
    return functools.partial(Checkpoint, folder, variant=keywords.get("variant"), config=text)


def _put(module: Any, name: str, tensor: Tensor | None) -> None:
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def _find_device(unit: Unit, device_map: dict[str, Any] | None, dtype: torch.dtype) -> torch.device:
    names = [f"{unit.root}.{name}" for name in unit.module.tensors()]
    places = {f"cuda:{x}" if isinstance(x, int) else str(x) for x in expand_device_map(device_map, names).values()}
    if len(places) > 1:
        raise UnsupportedError(f"device_map splits {unit.path} over {sorted(places)}, but it is packed on one device")
    if "disk" in places:
        raise UnsupportedError(f"device_map puts {unit.path} on disk, but a packed layer stays in memory")
    device = torch.device(places.pop())
    check_placement(unit.path, dtype, device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"device_map puts {unit.path} on {device}, but PyTorch finds no such GPU")
    return torch.empty(0, device=device).device


class _Loading:
    """Our part in the steps of transformers' from_pretrained, in the order in which it takes them."""

    def __init__(self, model_class: Any, make_plan: Callable[[Any], Plan], offload: Offload) -> None:
        self._class, self._make_plan, self._offload = model_class, make_plan, offload
        self._model: Any = None
        self._units: list[Unit] = []
        self._devices: dict[str, torch.device] = {}
        self._plain_bytes: dict[str, int] = {}
        self._hidden: list[tuple[Any, str, Tensor]] = []
        self._packed_names: set[str] = set()
        self._adapter: Callable[[], Any] | None = None

    def run(self, name: str, keywords: dict[str, Any], progress: Callable[[int, int], object] | None) -> Any:
        # transformers has no hook between those steps. This subclass is one: calling it makes the real class.
        steps = {
            "__new__": lambda _, *args, **kwargs: self._build(*args, **kwargs),
            "__module__": self._class.__module__,
            "_load_pretrained_model": staticmethod(self._load),
            "_finalize_model_loading": staticmethod(self._finalize),
        }
        loader: Any = type(self._class.__name__, (self._class,), steps)
        try:
            model, report = loader.from_pretrained(name, **keywords | {"output_loading_info": True})
            del model.load_adapter
            self._pack(progress)
            guard(model)
            if self._adapter:
                report = self._adapter().to_dict()
            return (model, report) if keywords.get("output_loading_info") else model
        finally:
            vars(self).clear()  # a class is freed late, and would keep the model alive through this object

    def _build(self, *args: Any, **kwargs: Any) -> Any:
        model = self._class(*args, **kwargs)
        self._dtype = torch.get_default_dtype()
        with torch.device("cpu"), torch.no_grad():
            self._plan = self._make_plan(model)
        self._units = list(self._plan.units.values())
        inside = {id(tensor) for unit in self._units for tensor in unit.module.parameters()}
        self._plain_bytes = {name: each.nbytes for name, each in model.named_parameters() if id(each) not in inside}
        rest = sum(self._plain_bytes.values()) + sum(unit.size_bytes for unit in self._units)
        experts = sum(unit.expert_bytes for unit in self._units)
        self._offload.decide(
            experts,
            rest - experts,
            lambda device: [unit.probe(self._dtype, device) for unit in self._units if unit.probe],
        )
        self._packed_names |= self._plan.aliases
        for unit in self._units:
            check_placement(unit.path, self._dtype, torch.device("cpu"))
            # Before accelerate wraps `forward`.
            unit.adopt()
            packed = {name: held[2] for name, held in unit.module.tensors().items() if not unit.kind.keeps_values(name)}
            self._packed_names |= {f"{unit.root}.{name}" for name in packed}
            # device_map="auto" sizes a module by its weights' elements.
            size = max(unit.size_bytes - unit.expert_bytes, 1) if self._offload.is_on else unit.size_bytes
            share = ElementSize(size / sum(tensor.numel() for tensor in packed.values()))
            for tensor in packed.values():
                vars(tensor)["element_size"] = lambda share=share: share
        return model

    def _load(self, model: Any, state_dict: None, files: list[str], load_config: Any) -> Any:
        device_map = load_config.device_map
        self._devices = {unit.path: _find_device(unit, device_map, self._dtype) for unit in self._units}
        for name, place in expand_device_map(device_map, self._plan.dequantized).items():
            if place == "disk":
                raise UnsupportedError(f"device_map puts {name} on disk, where it is quantized")
        if self._offload.is_on:
            tied = getattr(model, "all_tied_weights_keys", None) or ()
            plain = [name for name in self._plain_bytes if name not in tied]
            self._caches = self._open_caches(expand_device_map(device_map, plain))
        # transformers reserves GPU memory for the keys that it expects.
        expected = [name for name in model.state_dict() if name not in self._packed_names]
        report, offloaded = self._class._load_pretrained_model(
            model, self._plan.state_dict, files, load_config, expected
        )
        report.missing_keys -= self._packed_names
        return report, offloaded

    def _finalize(self, model: Any, load_config: Any, report: Any) -> Any:
        lacking = report.missing_and_mismatched()
        for unit in self._units:
            for name in sorted(lacking & {f"{unit.root}.{name}" for name in unit.module.tensors()}):
                # The router would run on random weights here, and on none or others in the packed layer.
                raise UnsupportedError(f"the checkpoint has no tensor of the shape of {name}")
        report = self._class._finalize_model_loading(model, load_config, report)
        # accelerate comes next, and would move or offload whatever it finds.
        self._hidden = [held for unit in self._units for held in unit.module.tensors().values()]
        for module, name, _ in self._hidden:
            _put(module, name, None)

        def load_adapter_later(*args: Any, **kwargs: Any) -> Any:
            self._adapter = functools.partial(self._class.load_adapter, model, *args, **kwargs)
            return report

        model.load_adapter = load_adapter_later
        return report

    def _open_caches(self, places: dict[str, Any]) -> list[ExpertCache]:
        """`places` has the device map's entry for each weight that transformers loads."""
        plans = defaultdict(list)
        coming: Counter[torch.device] = Counter()
        for unit in self._units:
            if not unit.probe:
                coming[self._devices[unit.path]] += unit.size_bytes
            elif (device := self._devices[unit.path]).type != "cpu":
                plans[device].append(unit.probe(self._dtype, device))
        for name, place in places.items():
            if place != "disk":
                coming[torch.empty(0, device=place).device] += self._plain_bytes[name]
        return self._offload.open(self._dtype, plans, coming)

    def _pack(self, progress: Callable[[int, int], object] | None) -> None:
        for held in self._hidden:
            _put(*held)
        done, total = 0, sum(unit.size_bytes for unit in self._units)
        with logging.tqdm(total=total, desc="Packing weights", unit="B", unit_scale=True) as bar, torch.device("cpu"):
            # The experts come last, so that a cache of size "auto" finds what the rest has left.
            for unit in sorted(self._units, key=lambda unit: self._offload.is_on and unit.probe is not None):
                unit.module.pack(unit.root, unit.source, self._dtype, self._devices[unit.path])
                done += unit.size_bytes
                bar.update(unit.size_bytes)
                if progress:
                    progress(done, total)


def from_pretrained(name: str | os.PathLike[str], /, **keywords: Any) -> Any:
    """Loads a transformers model from a folder or the Hub, with its experts and its quantized matrices packed.

    transformers never reads those, so they are not dequantized. Each is prepared where `device_map` puts it, in the
    model's `dtype`. The other keywords of `Options` are ours, and the rest are transformers' or fields of the config.
    """
    _refuse_keywords(keywords)
    offload = Offload(keywords)
    chosen = cast(Options, {key: keywords.pop(key) for key in Options.__optional_keys__ - {"dtype"} if key in keywords})
    progress = chosen.pop("progress", None)
    hub = {key: value for key in _HUB_KEYWORDS if (value := keywords.pop(key, None)) is not None}
    name = os.fspath(name)
    try:
        # The name may be an adapter's, which names its model.
        base = maybe_load_adapters(name, cast(Any, dict(hub)), **keywords.get("adapter_kwargs") or {})[1]
    except OSError as error:
        raise FileError(str(error)) from error
    pinned = pin_revision(base, hub)
    config = _find_config(base, pinned if keywords.get("config") is None else hub, keywords)
    quantization = find_quantization(base, config, pinned)
    check_settings(quantization, base)
    model_class = _model_class(config)
    files = find_weights(base, config, keywords.get("variant"), pinned, keywords.get("tqdm_class"))
    store = Store(files)
    open_checkpoint = _checkpoint_opener(base, files, config, keywords)
    # Nothing is left for one of transformers' quantizers, most of which need another package or a GPU.
    for part in config, config.get_text_config(decoder=True):
        vars(part).pop("quantization_config", None)

    def make_plan(model: Any) -> Plan:
        return Plan(model, store, Settings(quantization), open_checkpoint, chosen, offload, keywords)

    with store.reading():
        everything = keywords | hub | {"config": config, "force_download": False}
        return _Loading(model_class, make_plan, offload).run(name, everything, progress)
