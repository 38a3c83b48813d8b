"""Checkpoints, and the layers that are prepared from them."""

from __future__ import annotations

import enum
import functools
import json
import os
import re
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple, Unpack

from . import _native
from ._cache import ExpertCache, size_text
from ._errors import ArgumentError, FileError
from ._layer import Layer
from ._options import Options, translate
from ._plan import Plan, probed

_PART_NUMBER = re.compile(r"\d{5}(?=-of-\d{5}\.gguf$)")


class Half(enum.IntEnum):
    """What a layer holds under all-to-all dispatch."""

    WHOLE = 0
    HOME = 1  # the router and the shared expert
    ROUTED = 2


class _Origin(NamedTuple):
    """What opens a checkpoint again. A layer keeps this and not the checkpoint, which has its files mapped."""

    path: Path  # of the folder, or of a GGUF file
    variant: str | None
    config: str | None
    files: frozenset[tuple[str, int, int]]


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _belongs(name: str, path: Path) -> bool:
    if path.is_dir():
        return name.endswith((".json", ".safetensors"))
    return _PART_NUMBER.sub("", name) == _PART_NUMBER.sub("", path.name)


def _stamp(path: Path) -> frozenset[tuple[str, int, int]]:
    try:
        files = [each for each in os.scandir(_folder_of(path)) if _belongs(each.name, path) and each.is_file()]
        return frozenset((each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files)
    except OSError:  # a folder's files may be readable though its list is not
        return frozenset()


def _reload(
    origin: _Origin, layer: int, half: Half, tp: tuple[int, int], ep: tuple[int, int], old: Options, new: Options
) -> Layer:
    if changed := origin.files - _stamp(origin.path):
        raise FileError(f"{_folder_of(origin.path) / min(changed)[0]} has changed since the layer was loaded from it")
    return Checkpoint(origin.path, origin.variant, origin.config)._load(layer, half, tp, ep, old | new)


class Checkpoint:
    """A Hugging Face folder or a GGUF file, as it is stored. Opening it reads only its JSON files or its header.

    A `variant` such as "v2" picks model.v2.safetensors or its shards. `config` stands in for config.json, as a dict or
    as JSON text.
    """

    def __init__(
        self, path: str | os.PathLike[str], variant: str | None = None, config: Mapping[str, Any] | str | None = None
    ) -> None:
        text = config if config is None or isinstance(config, str) else json.dumps(dict(config))
        opened = _native.open_checkpoint(os.fsencode(path), variant, text)
        self._native, folder, model_type, dtype, quant_method, layers = opened
        self.folder: Final = Path(os.fsdecode(folder))
        self.model_type: Final = model_type
        self.dtype: Final = dtype
        self.quant_method: Final = quant_method
        self.moe_layers: Final = tuple(layers)
        named = Path(path)
        is_gguf = named.is_file() and named.suffix.lower() != ".json"
        source = self.folder.absolute() / named.name if is_gguf else self.folder.absolute()
        self._origin = _Origin(source, variant, text, _stamp(source))
        self._caches: weakref.WeakValueDictionary[object, ExpertCache] = weakref.WeakValueDictionary()

    def load(
        self, layer: int, *, tp: tuple[int, int] = (0, 1), ep: tuple[int, int] = (0, 1), **options: Unpack[Options]
    ) -> Layer:
        """Prepares the MoE block of one of `moe_layers`: its router, its experts and any shared expert.

        `tp` and `ep` are (rank, size). Only that rank's share is read, and the ranks' outputs add up to the layer's.
        """
        return self._load(layer, Half.WHOLE, tp, ep, options)

    def probe(
        self, layer: int, *, tp: tuple[int, int] = (0, 1), ep: tuple[int, int] = (0, 1), **options: Unpack[Options]
    ) -> Plan:
        """What `load` would do. It reads no matrix, and a folder with no weights is judged by its JSON files.

        `device` may also be an architecture, such as "sm_90".
        """
        has_weights = any(name.endswith(".safetensors") for name, _, _ in self._origin.files)
        return probed(self._plan(layer, Half.WHOLE, has_weights, translate(options, tp, ep, probing=True)))

    def _plan(self, layer: int, half: Half, with_weights: bool, options: _native._Options) -> _native._Planned:
        if not 0 <= layer < 2**32:
            raise ArgumentError(f"layer is {layer}; it must be one of moe_layers, such as {self.moe_layers[0]}")
        return _native.plan_checkpoint(self._native, layer, half, with_weights, options)

    def _cache(self, size: str | int, half: Half, settings: _native._Options) -> ExpertCache:
        """The one for all the layers that are loaded with this size and these options."""
        key = size_text(size), half, settings
        plans = (probed(self._plan(layer, half, True, settings)) for layer in self.moe_layers)
        return self._caches.get(key) or self._caches.setdefault(key, ExpertCache(size, plans))

    def _load(self, layer: int, half: Half, tp: tuple[int, int], ep: tuple[int, int], options: Options) -> Layer:
        settings = translate(options, tp, ep)
        planned = self._plan(layer, half, True, settings)
        size = options.get("expert_cache")
        if size is not None and not isinstance(size, ExpertCache):
            options = options | {"expert_cache": None if half == Half.HOME else self._cache(size, half, settings)}
        made = Layer(planned, {}, options)
        if not made.mutable and not made.expert_cache:
            made._reload = functools.partial(_reload, self._origin, layer, half, tp, ep, options | {"progress": None})
        return made

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._origin.path)!r})"
