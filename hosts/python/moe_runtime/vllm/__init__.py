"""The plugin for vLLM, which finds it through the entry point `moe_runtime` in `vllm.general_plugins`.

vLLM builds a model, and loads and shards its weights, as it always does. We then pack them where vLLM would have packed
them for its own kernels. It keeps the communication, the compiler and the graphs.
"""

import functools
import logging
import os
from types import ModuleType
from typing import Any

from .._engines.hooks import after_import, rebind
from .._engines.settings import asked_for, cache_refusal, cache_size, knows_release

__all__ = ["register"]

# We rely on parts of vLLM that are not public, so a release is listed only once the tests pass on it.
_VERSIONS = ("0.26", "0.36")

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"

# vLLM prints only the loggers under its own.
logger = logging.getLogger("vllm.moe_runtime")


@functools.cache
def register() -> None:
    """vLLM calls this in each of its processes. Nothing more is imported until one of them builds an MoE model."""
    after_import("vllm.model_executor.model_loader.base_loader", _watch_loader)
    if cache_size():
        after_import("vllm.model_executor.model_loader", _refuse_other_loaders)
    # Ray gives its workers only the variables that vLLM lists.
    prefixes = [prefix for prefix in os.environ.get(_RAY_PREFIXES, "").split(",") if prefix]
    if "MOE_" not in prefixes and asked_for():
        os.environ[_RAY_PREFIXES] = ",".join([*prefixes, "MOE_"])


def _refuse_other_loaders(loaders: ModuleType) -> None:
    """One that builds the model in its own way never reaches us."""
    stock = loaders.get_model_loader

    def get_model_loader(load_config: Any) -> Any:
        loader = stock(load_config)
        if type(loader).load_model is not loaders.BaseModelLoader.load_model:
            raise cache_refusal(f"--load-format {load_config.load_format} builds the model in its own way")
        return loader

    rebind("vllm.", {"get_model_loader": (stock, get_model_loader)})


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
