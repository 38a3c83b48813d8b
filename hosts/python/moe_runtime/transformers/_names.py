"""Which of a model's weights each stored tensor becomes, by transformers' own rules."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


def ancestors(name: str) -> Iterator[str]:
    """The modules that hold a name, innermost first."""
    while name := name.rpartition(".")[0]:
        yield name


class Names:
    """It keeps nothing of the model but its config and the shapes of its weights."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None, containers: Iterable[str]) -> None:
        """Anything inside `containers` counts as the model's, since experts have other names there when stored."""
        rules = get_model_conversion_mapping(model, key_mapping, None)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._containers = set(containers)
        self._config = copy.deepcopy(model.config)
        self.weights: dict[str, Tensor] = {
            name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()
        }

    def get(self, name: str) -> bool | None:
        """For rename_source_key, which asks this of a state dict to add or drop the base model's prefix."""
        return name in self.weights or not self._containers.isdisjoint(ancestors(name)) or None

    def _rename(self, stored: str, converters: list[Any]) -> tuple[str, str | None]:
        # ERNIE 4.5 VL numbers the experts of two blocks in one run, which transformers cuts only when it has them all.
        if self._config.model_type == "ernie4_5_vl_moe" and (match := re.search(r"\.mlp\.experts\.(\d+)\.", stored)):
            is_for_images, index = divmod(int(match[1]), self._config.text_config.moe_num_experts)
            block = "vision_moe" if is_for_images else "text_moe"
            stored, converters = stored.replace(match[0], f".mlp.{block}.experts.{index}."), []
        name, pattern = rename_source_key(stored, self._renamings, converters, self._prefix, self)  # type: ignore[arg-type, unused-ignore]
        return (stored, None) if name not in self.weights and stored in self.weights else (name, pattern)

    def renamed(self, stored: str) -> str:
        """Before experts are stacked or anything else is converted."""
        return self._rename(stored, [])[0]

    def target(self, stored: str) -> tuple[str, bool]:
        """The weight that it goes into, and whether it is converted on the way."""
        name, pattern = self._rename(stored, self._converters)
        return name, pattern is not None

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights that transformers makes of these stored tensors."""
        weights: dict[str, Tensor] = {}
        pending: dict[str, Any] = {}
        for stored in sorted(tensors, key=dot_natural_key):
            name, pattern = self._rename(stored, self._converters)
            if pattern is None:
                weights[name] = tensors[stored]
                continue
            if name not in pending:
                pending[name] = copy.deepcopy(next(x for x in self._converters if pattern in x.source_patterns))
            pending[name].add_tensor(name, stored, pattern, tensors[stored])
        model = SimpleNamespace(get_parameter=self.weights.__getitem__, config=self._config)
        for name, converter in pending.items():
            for key, value in converter.convert(name, model=model, config=self._config).items():
                weights[key] = value[0] if isinstance(value, list) else value
        return weights
