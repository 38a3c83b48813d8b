"""A checkpoint's files: finding them as transformers does, and reading their tensors without mapping them."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils.hub import cached_file, extract_commit_hash

from .. import FileError, FormatError, UnsupportedError

# Where some quantizers keep their settings, and the method that each file implies.
_SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}


@dataclass(frozen=True)
class Stored:
    file: str
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]


def _stamp(file: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Store:
    """The tensors of some safetensors files. A file is open only inside `reading`."""

    def __init__(self, files: list[str]) -> None:
        self._stamps = {os.path.abspath(file): _stamp(file) for file in files}
        self._open: dict[str, Any] = {}
        self._readers = 0
        self._lock = threading.Lock()
        self.tensors: dict[str, Stored] = {}
        for file in self._stamps:
            with self.reading():
                handle = self._handle(file)
                for name in handle.keys():  # noqa: SIM118 (it is no dict)
                    header = handle.get_slice(name)
                    self.tensors[name] = Stored(file, header.get_dtype(), tuple(header.get_shape()))

    def check_unchanged(self) -> None:
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise FileError(
                    f"{file}: it has changed or gone since the model was loaded, so it cannot be read again"
                )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock:
            self._readers += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1
                if not self._readers:
                    self._open.clear()

    def _handle(self, file: str) -> Any:
        with self._lock:
            if file not in self._open:
                try:
                    # A tensor from a mapped file would keep all of it mapped, with every page that was ever read.
                    self._open[file] = safetensors.safe_open(file, "pt", backend="pread")
                except OSError as error:
                    raise FileError(f"{file}: {error}") from error
                except safetensors.SafetensorError as error:
                    raise FormatError(f"{file}: {error}") from error
            return self._open[file]

    def read(self, name: str) -> Tensor:
        with self.reading():
            tensor: Tensor = self._handle(self.tensors[name].file).get_tensor(name)
        return tensor


def pin_revision(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    """The keywords with which every file comes from one commit, even if the branch moves meanwhile."""
    if os.path.exists(name):
        return hub
    try:
        commit = extract_commit_hash(
            cached_file(name, "config.json", _raise_exceptions_for_missing_entries=False, **hub), None
        )
    except OSError as error:
        raise FileError(str(error)) from error
    return hub | {"revision": commit} if commit else hub


def find_weights(name: str, config: Any, variant: str | None, hub: dict[str, Any], tqdm_class: Any) -> list[str]:
    """The files that transformers would read, downloaded if they must be."""
    try:
        files, _ = _get_resolved_checkpoint_files(
            pretrained_model_name_or_path=name,
            variant=variant,
            gguf_file=None,
            use_safetensors=None,
            user_agent=None,
            is_remote_code=True,  # so that it never asks the Hub to convert a repository
            transformers_explicit_filename=getattr(config, "transformers_weights", None),
            download_kwargs=hub,
            tqdm_class=tqdm_class,
        )
    except OSError as error:
        raise FileError(str(error)) from error
    if not files[0].endswith(".safetensors"):
        raise UnsupportedError(f"{files[0]}: moe-runtime reads only safetensors files")
    return list(files)


def find_quantization(name: str, config: Any, hub: dict[str, Any]) -> dict[str, Any]:
    """The quantizer's settings: those of the config, over those of its own file. Empty if there are none."""
    declared = getattr(config, "quantization_config", None)
    declared = declared or getattr(config.get_text_config(decoder=True), "quantization_config", None) or {}
    settings = dict(declared if isinstance(declared, dict) else declared.to_dict())
    for file, method in _SETTINGS_FILES.items():
        if not str(settings.get("quant_method", method)).lower().replace("_", "-").startswith(method):
            continue
        path = cached_file(
            name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **hub,
        )
        if path:
            try:
                own = json.loads(Path(path).read_bytes())
                settings = {"quant_method": method} | own.get("quantization", own) | settings
            except (ValueError, AttributeError, TypeError) as error:
                raise FormatError(f"{path}: it is not a JSON object ({error})") from error
    return settings
