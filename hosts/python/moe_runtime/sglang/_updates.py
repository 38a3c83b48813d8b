"""Weight updates: what SGLang loads into a layer after we have packed it."""

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from .. import UnsupportedError
from .._engines.parameters import release

_ADVICE = "use update_weights_from_disk, or call begin_weight_update first and end_weight_update afterwards"


class Update:
    """Collects a layer's new tensors in host memory, since a GPU has no room for all the experts twice.

    Packed weights cannot be unpacked, so an update brings all of a layer's experts or none.
    """

    def __init__(self, layer: Any, needed: Collection[str]) -> None:
        """Frees the experts' parameters, and stands in for their loaders."""
        self.is_open = False
        self._layer = layer
        self._sketches = {name: torch.empty_like(getattr(layer, name), device="meta") for name in needed}
        self._staged: dict[str, nn.Parameter] = {}
        self._arrived: dict[str, set[tuple[int, str]]] = {}
        self._lock = threading.Lock()  # some models load on several threads
        layer._direct_weight_update_error = 'moe-runtime has packed the experts: leave out load_format="direct"'
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if name.startswith(("w13_", "w2_")):
                stock: Any = getattr(parameter, "weight_loader", None)
                # Some of SGLang's subclasses of Parameter do not let their loader be replaced.
                empty = nn.Parameter(parameter.data, requires_grad=False)
                vars(empty).update(vars(parameter))
                parameter.data = parameter.data.new_empty(0)
                release(empty, _ADVICE)
                empty.weight_loader = functools.partial(self._load, name, stock)
                setattr(layer, name, empty)

    def guard(self, parameter: nn.Parameter) -> None:
        """For a parameter that stays with SGLang, and that we copy when an update ends."""
        stock = parameter.weight_loader

        def load(*arguments: object, **keywords: object) -> None:
            self._check_open()
            stock(*arguments, **keywords)

        parameter.weight_loader = load

    def begin(self) -> None:
        self.is_open, self._staged, self._arrived = True, {}, {}

    def end(self) -> dict[str, Tensor]:
        """All the tensors, or none."""
        staged, arrived = self._staged, self._arrived
        self.is_open, self._staged, self._arrived = False, {}, {}
        for name in self._sketches if staged else ():
            if len(arrived.get(name, ())) < self._layer.num_local_experts * len(self._shards(name)):
                raise UnsupportedError(
                    f"{self._layer.layer_name}: moe-runtime has packed these experts, so an update must bring all of "
                    f"them, and this one lacks some of {name}"
                )
        return {name: parameter.data for name, parameter in staged.items()}

    def _check_open(self) -> None:
        if not self.is_open:
            raise UnsupportedError(f"{self._layer.layer_name}: moe-runtime has packed this weight: {_ADVICE}")

    def _shards(self, name: str) -> tuple[str, ...]:
        return ("w2",) if name.startswith("w2_") else ("w1", "w3")[: 1 + self._layer.moe_runner_config.is_gated]

    def _load(
        self,
        name: str,
        stock: Callable[..., None],
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        *expert: int | None,
        **keywords: int | None,
    ) -> None:
        self._check_open()
        if name not in self._sketches:
            return
        with self._lock:
            if name not in self._staged:
                # SGLang takes an input scale of 1 for one that has not been loaded.
                make = torch.ones_like if name.endswith("input_scale") else torch.zeros_like
                self._staged[name] = nn.Parameter(make(self._sketches[name], device="cpu"), requires_grad=False)
                vars(self._staged[name]).update(vars(param))
        stock(self._staged[name], loaded_weight, weight_name, shard_id, *expert, **keywords)

        expert_id, layer = expert[0] if expert else keywords.get("expert_id"), self._layer
        if expert_id is None:
            loaded = {(e, shard) for e in range(layer.num_local_experts) for shard in self._shards(name)}
        else:
            loaded = {(e, str(shard_id)) for e in layer._weight_loader_expert_ids(param, expert_id)}
        with self._lock:
            self._arrived.setdefault(name, set()).update(loaded)
