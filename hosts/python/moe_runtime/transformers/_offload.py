"""Decides whether a model's routed experts go to expert caches, and makes one for each GPU."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers.utils.hub import convert_file_size_to_int

from .. import ArgumentError, Error, ExpertCache, OutOfMemoryError, Plan, UnsupportedError

# A model that would take more of the GPUs than this leaves too little for its activations and its KV cache.
_MOST_SHARE = 0.9
_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def _limits(max_memory: Mapping[Any, int | str] | None) -> dict[int, int]:
    """The bytes that a model may take of each GPU."""
    free = {
        index: int(torch.cuda.mem_get_info(index)[0] * _MOST_SHARE)
        + torch.cuda.memory_reserved(index)
        - torch.cuda.memory_allocated(index)
        for index in range(torch.cuda.device_count())
        if max_memory is None or index in max_memory
    }
    return {
        index: min(size, convert_file_size_to_int((max_memory or {}).get(index, size))) for index, size in free.items()
    }


class Offload:
    """One for each call of from_pretrained, whose `keywords` it reads. It takes `expert_cache` out of them."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._may_decide = "expert_cache" not in keywords and keywords.get("device_map") in _AUTOMATIC
        self._size: str | int | None = keywords.pop("expert_cache", None)
        if isinstance(self._size, ExpertCache):
            raise ArgumentError("from_pretrained makes its own expert cache; give it a size, such as '8GiB'")
        self._max_memory = keywords.get("max_memory")
        self._most_host_bytes: int = convert_file_size_to_int((self._max_memory or {}).get("cpu", sys.maxsize))
        self._room: dict[int, int] = {}
        self._rest_bytes = 0
        self._caches: weakref.WeakValueDictionary[object, ExpertCache] = weakref.WeakValueDictionary()

    @property
    def is_on(self) -> bool:
        return self._size is not None

    def decide(self, expert_bytes: int, rest_bytes: int, plan: Callable[[torch.device], Sequence[Plan]]) -> None:
        """With an automatic device map, a model that fits only without its experts gets a cache, if it can have one."""
        if self._may_decide and torch.cuda.is_available():
            limits = _limits(self._max_memory)
            if rest_bytes < sum(limits.values()) < rest_bytes + expert_bytes and self._can_cache(
                plan, max(limits, key=limits.__getitem__)
            ):
                self._size = "auto"
                self._room, self._rest_bytes = limits if self._max_memory else {}, rest_bytes

    def _can_cache(self, plan: Callable[[torch.device], Sequence[Plan]], index: int) -> bool:
        """Whether this GPU has expert caches, and the host has room for all the experts."""
        try:
            return ExpertCache(0, plan(torch.device("cuda", index))).info().host_bytes <= self._most_host_bytes
        except Error:
            return False

    def _size_on(self, device: torch.device, share: float) -> str | int:
        """For a GPU that has this share of the layers."""
        assert self._size is not None
        if device.index in self._room:
            return max(self._room[device.index] - int(share * self._rest_bytes), 0)
        match = re.fullmatch(r"([0-9]+\.?[0-9]*)( *[A-Za-z]+)", self._size) if isinstance(self._size, str) else None
        if share < 1 and match:
            return f"{float(match[1]) * share:f}{match[2]}"
        return int(self._size * share) if share < 1 and isinstance(self._size, int) else self._size

    def open(
        self, dtype: torch.dtype, plans: Mapping[torch.device, Sequence[Plan]], coming: Mapping[torch.device, int]
    ) -> list[ExpertCache]:
        """Fails if memory would be short once each GPU has its `coming` bytes of other weights. The caller holds the
        caches until their layers do."""
        if not plans:
            raise ArgumentError("expert_cache is for experts on a GPU, but device_map puts none there")
        layers = sum(map(len, plans.values()))
        sizes = {device: self._size_on(device, len(each) / layers) for device, each in plans.items()}
        torch.cuda.empty_cache()
        host_bytes = sum(
            ExpertCache(sizes[device], each, reserve_bytes=coming[device]).info().host_bytes
            for device, each in plans.items()
        )
        if host_bytes > self._most_host_bytes:
            raise OutOfMemoryError(
                f"the expert cache needs {host_bytes / 2**30:.3g} GiB of host memory, but max_memory allows "
                f"{self._most_host_bytes / 2**30:.3g} GiB"
            )
        caches = [ExpertCache(sizes[device], each) for device, each in plans.items()]
        self._caches.update({(dtype, device): cache for device, cache in zip(plans, caches, strict=True)})
        return caches

    def cache_for(self, dtype: torch.dtype, device: torch.device) -> ExpertCache | None:
        if not self.is_on or device.type == "cpu":
            return None
        if (cache := self._caches.get((dtype, device))) is None:
            raise UnsupportedError(
                f"a model with an expert cache cannot go to {device} in {dtype}, nor return from the CPU: load it "
                "again, with that device_map and dtype"
            )
        return cache
