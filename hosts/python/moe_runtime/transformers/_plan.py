"""Decides which of a model's modules are packed and from what, before it has any weights."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import Checkpoint, FormatError, Layer, Linear, Matrix, Options, UnsupportedError
from .. import Plan as LayerPlan
from .. import torch as runners
from ._blocks import BLOCKS, GEMMA_NORM, INDIVISIBLE, PackedGemmaBlock
from ._experts import holds_experts, options_for
from ._files import Store
from ._formats import ROUNDING, Quantized, Settings, dequantize, find_quantized
from ._modules import Packed, PackedExperts, PackedLinear, Source
from ._names import Names, ancestors
from ._offload import Offload
from ._routed import StoredExperts, find_top_k

# The options that are about routed experts, and not about a dense matrix.
_FOR_EXPERTS = ("backend", "quantize", "keep_shared_apart")
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_MOST_LINEAR_WIDTH = 262144  # MOE_MAX_WIDTH
_PLAIN_TYPES = ("F64", "F32", "F16", "BF16")


@dataclass
class Unit:
    """A module that is to be packed."""

    path: str
    module: Any
    kind: type[Packed]
    keys: list[str] = field(default_factory=list)
    source: Source | None = None
    kept: dict[str, str] = field(default_factory=dict)
    """The keys that transformers loads too, by their tensors' names under the module."""
    size_bytes: int = 0
    """About what it will take when packed."""
    expert_bytes: int = 0
    """The part of that which is routed experts."""
    probe: Callable[[torch.dtype, torch.device], LayerPlan] | None = None
    """Of a unit with routed experts."""
    holders: list[nn.Module] = field(default_factory=list)
    """The decoder layers that call Gemma's experts. DiffusionGemma's encoder and decoder each have one."""

    @property
    def root(self) -> str:
        """What the names of its tensors are under."""
        return self.path.rpartition(".")[0] if self.kind is PackedGemmaBlock else self.path

    @property
    def members(self) -> list[str]:
        beside = ("router", GEMMA_NORM) if self.kind is PackedGemmaBlock else ()
        return [self.path, *(f"{self.root}.{name}" for name in beside)]

    def adopt(self) -> None:
        packed = self.kind.adopt(self.module)
        if isinstance(packed, PackedGemmaBlock):
            for layer in self.holders:
                packed.take_over(layer)


class _Lazy:
    """Stands for a safetensors slice, which transformers reads with `[...]`."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def _options(dtype: torch.dtype, device: torch.device, chosen: Options) -> Options:
    return options_for(dtype, device) | chosen


def _layer_loader(load: Callable[[Options], Layer], chosen: Options, offload: Offload) -> Any:
    return lambda dtype, device: runners.MoE(
        load(_options(dtype, device, chosen) | {"expert_cache": offload.cache_for(dtype, device)})
    )


def _layer_prober(probe: Callable[[Options], LayerPlan], chosen: Options) -> Any:
    return lambda dtype, device: probe(_options(dtype, device, chosen))


def _load_block(open_checkpoint: Callable[[], Checkpoint], index: int, options: Options) -> Layer:
    # A checkpoint for each layer, since the files stay mapped for as long as it is open.
    return open_checkpoint().load(index, **options)


def _probe_block(open_checkpoint: Callable[[], Checkpoint], index: int, options: Options) -> LayerPlan:
    return open_checkpoint().probe(index, **options)


def _linear_loader(weight: Quantized, bias: str | None, shape: tuple[int, ...], chosen: Options) -> Any:
    def load(dtype: torch.dtype, device: torch.device) -> Any:
        with weight.store.reading():
            matrix = weight.read(shape[1], weight.store.read(bias) if bias else None)
        if tuple(matrix.shape) != shape:
            raise FormatError(f"{weight.name!r} holds {list(matrix.shape)} weights, but the model needs {list(shape)}")
        return runners.Linear(Linear.from_weights(matrix, **_options(dtype, device, chosen)))

    return load


def _reads(checkpoint: Checkpoint, index: int) -> bool:
    try:
        checkpoint.probe(index)
    except UnsupportedError:
        return False
    return True


def _is_split(path: str, device_map: object) -> bool:
    if not isinstance(device_map, dict):
        return False
    inner = {str(device) for name, device in device_map.items() if name.startswith(f"{path}.")}
    outer = next((str(device_map[name]) for name in (path, *ancestors(path), "") if name in device_map), None)
    return bool(inner) and len(inner | {outer} - {None}) > 1


def _find_twins(model: Any, paths: list[str]) -> dict[str, str]:
    """The experts whose weights are all tied to those of others, and those others."""
    twins = {}
    for path in paths:
        tied = {name: to for name, to in model.all_tied_weights_keys.items() if name.rpartition(".")[0] == path}
        sources = {to.rpartition(".")[0] for to in tied.values()}
        if tied and (len(sources) > 1 or len(tied) != len(model.get_submodule(path).state_dict())):
            raise UnsupportedError(f"{path} is tied in part to other experts, and packed ones cannot be")
        if tied:
            twins[path] = sources.pop()
    return twins


class Plan:
    """`units` are packed. `state_dict` is what is left for transformers to load.

    `aliases` are the second names of packed weights that two modules share.
    """

    def __init__(
        self,
        model: Any,
        store: Store,
        settings: Settings,
        open_checkpoint: Callable[[], Checkpoint] | None,
        chosen: Options,
        offload: Offload,
        keywords: dict[str, Any],
    ) -> None:
        self._store, self._chosen, self._offload = store, chosen, offload
        self._modules: dict[str, nn.Module] = dict(model.named_modules())
        self._quantized = find_quantized(store, settings)
        self.units: dict[str, Unit] = {}
        self.state_dict: dict[str, _Lazy] = {}
        self.dequantized: list[str] = []
        self.aliases: set[str] = set()
        self._choose_experts(model, open_checkpoint, keywords.get("device_map"))
        self._owners = {path: unit for unit in self.units.values() for path in unit.members}
        self._names = Names(model, keywords.get("key_mapping"), self._owners)
        parts = {key for matrix in self._quantized.values() for key in matrix.parts.values()}
        keys = [*self._quantized, *(key for key in store.tensors if key not in parts)]
        rest = [key for key in keys if not self._give_to_unit(key)]
        self._choose_linears(rest, {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()})
        self._read_experts()
        for unit in self.units.values():
            unit.size_bytes = self._size_bytes(unit.keys)
            apart = [key for key in unit.keys if unit.kind is not PackedExperts and "shared" in key]
            unit.expert_bytes = unit.size_bytes - self._size_bytes(apart) if unit.probe else 0
            assert unit.source
            unit.source = replace(unit.source, stored_dtypes=self._stored_dtypes(unit))

    def _choose_experts(self, model: Any, open_checkpoint: Callable[[], Checkpoint] | None, device_map: object) -> None:
        paths = [
            path if holds_experts(module) else f"{path}.experts"
            for path, module in self._modules.items()
            if holds_experts(module) or type(module).__name__ in INDIVISIBLE
        ]
        if not paths:
            raise UnsupportedError(
                f"{model.config.model_type}: {type(model).__name__} has no experts that moe-runtime can run"
            )
        twins = _find_twins(model, paths)
        paths = [path for path in dict.fromkeys(paths) if path not in twins]
        blocks = self._whole_blocks(paths, open_checkpoint) if open_checkpoint else {}
        for path in paths:
            unit = blocks.get(path)
            if not unit or _is_split(unit.root, device_map):
                if not holds_experts(self._modules.get(path, nn.Module())):
                    raise UnsupportedError(
                        f"{path.rpartition('.')[0]} can be packed only whole, from files that the library maps, with a "
                        "config that it reads, and on one device"
                    )
                unit = Unit(path, self._modules[path], PackedExperts)
            self.units[unit.path] = unit
        for twin, path in twins.items():
            if path not in self.units:
                raise UnsupportedError(f"{twin} is tied to the experts of another block, which are packed with it")
            self._share(twin.rpartition(".")[0], self.units[path])

    def _share(self, holder: str, unit: Unit) -> None:
        """Gives the module at `holder` the unit's modules, in place of its own, whose weights are tied to them."""
        for path in unit.members:
            name = path.rpartition(".")[2]
            setattr(self._modules[holder], name, self._modules[path])
            self.aliases |= {f"{holder}.{name}.{key}" for key in self._modules[path].state_dict()}
        unit.holders.append(self._modules[holder])

    def _whole_blocks(self, paths: list[str], open_checkpoint: Callable[[], Checkpoint]) -> dict[str, Unit]:
        """By the paths of their experts: those that the library reads, if it finds the same as transformers built."""
        blocks, indices = {}, []
        for path in paths:
            match = re.fullmatch(r"((?:.*\.)?(?:layers|blocks)\.(\d+)(\.\w+)?)\.experts", path)
            home = type(self._modules[match[1]]).__module__.split(".") if match else []
            if not match or home[:2] != ["transformers", "models"] or home[2] not in BLOCKS:
                return {}
            load = functools.partial(_load_block, open_checkpoint, int(match[2]))
            source = Source(self._store, _layer_loader(load, self._chosen, self._offload))
            kind, block = BLOCKS[home[2]], self._modules[match[1]]
            if kind is PackedGemmaBlock:
                blocks[path] = Unit(path, self._modules[path], kind, source=source, holders=[block])
            else:
                blocks[path] = Unit(match[1], block, kind, source=source)
            indices.append(int(match[2]))
        try:
            checkpoint = open_checkpoint()
        except UnsupportedError:
            return {}
        if checkpoint.moe_layers != tuple(indices):
            return {}
        for unit, index in zip(blocks.values(), indices, strict=True):
            unit.probe = _layer_prober(functools.partial(_probe_block, open_checkpoint, index), self._chosen)
        return {path: blocks[path] for path, index in zip(blocks, indices, strict=True) if _reads(checkpoint, index)}

    def _give_to_unit(self, key: str) -> bool:
        def owner(name: str) -> Unit | None:
            return next((self._owners[path] for path in ancestors(name) if path in self._owners), None)

        name = self._names.renamed(key)
        if not (unit := owner(name)):
            name = self._names.target(key)[0]
            unit = owner(name)
        if not unit:
            return False
        if name in self._names.weights and unit.kind.keeps_values(inner := name[len(unit.root) + 1 :]):
            unit.kept[inner] = key
            return False
        unit.keys.append(key)
        return True

    def _is_plain_linear(self, path: str) -> bool:
        """Whether calling the module is all that the model does with its weight. Routers and Mamba read theirs."""
        module = self._modules.get(path)
        if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
            return False
        is_read = re.search(r"\.(gate|router|dt_proj)(\.|$)", path)
        return not is_read and max(module.weight.shape) <= _MOST_LINEAR_WIDTH

    def _choose_linears(self, keys: list[str], tied: set[str]) -> None:
        targets = {key: self._names.target(key) for key in keys}
        sources: dict[str, list[str]] = defaultdict(list)
        for key, (name, _) in targets.items():
            sources[name].append(key)
        chosen = cast(Options, {key: value for key, value in self._chosen.items() if key not in _FOR_EXPERTS})
        for key in self._quantized.keys() & targets.keys():
            name, is_converted = targets[key]
            path = name.removesuffix(".weight")
            if is_converted or name in tied or not self._is_plain_linear(path):
                continue
            module, biases = self._modules[path], sources.get(f"{path}.bias", [])
            if module.bias is None and any(self._store.read(bias).any() for bias in biases):
                raise FormatError(f"{biases[0]!r} is not zero, but the config gives {path} no bias")
            if module.bias is not None and (len(biases) != 1 or targets[biases[0]][1]):
                continue
            bias = None if module.bias is None else biases[0]
            loader = _linear_loader(self._quantized[key], bias, tuple(self._names.weights[name].shape), chosen)
            self.units[path] = Unit(path, module, PackedLinear, [key, *biases], Source(self._store, loader))
        self.units = {path: self.units[path] for path in self._modules if path in self.units}
        taken = {key for unit in self.units.values() for key in unit.keys}
        for key, (name, is_converted) in targets.items():
            if key not in taken and (name in self._names.weights or not ROUNDING.search(key)):
                self.state_dict[key] = self._leave_to_transformers(key, name, is_converted)

    def _leave_to_transformers(self, key: str, name: str, is_converted: bool) -> _Lazy:
        weight, store = self._names.weights.get(name), self._store
        if matrix := self._quantized.get(key):
            cols = None if weight is None or is_converted else weight.shape[-1]
            self.dequantized += [] if weight is None else [name]

            def read() -> Tensor:
                stored = matrix.read(cols)
                if len(stored.shape) == 2:
                    return dequantize(stored)
                return torch.stack([dequantize(stored[index]) for index in range(stored.shape[0])])

            return _Lazy(read)
        stored = store.tensors[key]
        if weight is None and name.rpartition(".")[0] in self._modules and name.endswith((".scales", "quant_scale")):
            raise UnsupportedError(f"{stored.file}: {key!r} scales activations, which moe-runtime would leave out")
        if weight is not None and weight.is_floating_point() and stored.dtype not in _PLAIN_TYPES:
            # It would take the codes for weights, and say nothing of it.
            raise UnsupportedError(f"{stored.file}: {key!r} is quantized to {stored.dtype} in a way that is not known")
        return _Lazy(lambda: store.read(key))

    def _read_experts(self) -> None:
        checked = set()
        for path, unit in self.units.items():
            if unit.kind is PackedExperts:
                stored = StoredExperts(path, unit.module, unit.keys, self._names, self._store, self._quantized)
                top_k = find_top_k(path, unit.module, self._modules[path.rpartition(".")[0]])
                load = functools.partial(stored.prepare, top_k)
                unit.source = Source(self._store, _layer_loader(load, self._chosen, self._offload))
                unit.probe = _layer_prober(functools.partial(stored.probe, top_k), self._chosen)
                if type(unit.module) not in checked:
                    stored.check(unit.module)
                    checked.add(type(unit.module))

    def _stored_dtypes(self, unit: Unit) -> frozenset[tuple[str, torch.dtype]]:
        keys = [*unit.kept.items(), *(("", key) for key in unit.keys if not ROUNDING.search(key))]
        types = {(name, self._store.tensors[key].dtype) for name, key in keys if key not in self._quantized}
        return frozenset((name, _FLOATS[dtype]) for name, dtype in types if dtype in _FLOATS)

    def _size_bytes(self, keys: list[str]) -> int:
        total = 0.0
        for key in keys:
            matrix = self._quantized.get(key)
            for stored in (self._store.tensors[part] for part in (matrix.parts.values() if matrix else [key])):
                bits = re.search(r"\d+", stored.dtype)
                size = math.prod(stored.shape) * (int(bits[0]) if bits else 8) / 8
                name = self._chosen.get("quantize")
                if name and not matrix and ".experts." in self._names.renamed(key):
                    size = math.prod(stored.shape) * _bytes_per_weight(name)
                total += size
        return math.ceil(total)


@functools.cache
def _bytes_per_weight(format: str) -> float:
    side = 1024  # holds whole blocks of every format
    return Linear.probe(Matrix.empty((side, side), format)).stored_bytes / side**2
