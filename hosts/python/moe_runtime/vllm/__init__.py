"""The plugin for vLLM, which finds it through the entry point `moe_runtime` in `vllm.general_plugins`.

vLLM builds a model, and loads and shards its weights, as it always does. We then pack them where vLLM would have packed
them for its own kernels. It keeps the communication, the compiler and the graphs.
"""

import functools
import logging
from types import ModuleType
from typing import Any

from .._engines.hooks import after_import
from .._engines.settings import knows_release

__all__ = ["register"]

# We rely on parts of vLLM that are not public, so a release is listed only once the tests pass on it.
_VERSIONS = ("0.26", "0.36")

# vLLM prints only the loggers under its own.
logger = logging.getLogger("vllm.moe_runtime")


@functools.cache
def register() -> None:
    """vLLM calls this in each of its processes. Nothing more is imported until one of them builds an MoE model."""
    after_import("vllm.model_executor.model_loader.base_loader", _watch_loader)


def _watch_loader(loader: ModuleType) -> None:
    if not knows_release("vLLM", _VERSIONS, logger):
        return
    stock = loader.initialize_model

    @functools.wraps(stock)
    def initialize_model(vllm_config: Any, **keywords: Any) -> Any:
        model_config = keywords.get("model_config") or vllm_config.model_config
        if not model_config.is_moe:
            return stock(vllm_config, **keywords)
        from ._model import build

        return build(lambda: stock(vllm_config, **keywords), vllm_config, model_config)

    vars(loader)["initialize_model"] = initialize_model
