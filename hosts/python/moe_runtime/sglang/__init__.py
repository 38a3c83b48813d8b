"""The plugin for SGLang, which finds it through the entry point `moe_runtime` in `sglang.srt.plugins`.

SGLang builds a model, and loads and shards its weights, as it always does. We then pack them where SGLang would have
packed them for its own kernels. It keeps the communication and the graphs.
"""

import functools
import logging
from types import ModuleType
from typing import Any

from .._engines.hooks import after_import
from .._engines.settings import knows_release

__all__ = ["register"]

# We rely on parts of SGLang that are not public, so a release is listed only once the tests pass on it.
_VERSIONS = ("1.0",)

logger = logging.getLogger("sglang.moe_runtime")


@functools.cache
def register() -> None:
    """SGLang calls this in each of its processes. Nothing more is imported until one of them builds an MoE layer."""
    # SGLang's registry of hooks would import the loader everywhere, and goes on after a hook that it cannot apply.
    after_import("sglang.srt.model_loader.loader", _watch_loader)


def _watch_loader(loader: ModuleType) -> None:
    if not knows_release("SGLang", _VERSIONS, logger):
        return
    stock = loader._initialize_model

    @functools.wraps(stock)
    def initialize_model(model_config: Any, load_config: Any, *arguments: Any, **keywords: Any) -> Any:
        from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

        construct, builder = FusedMoE.__init__, None

        def construct_layer(layer: Any, *arguments: Any, **keywords: Any) -> None:
            nonlocal builder
            from ._model import Builder

            builder = builder or Builder(construct, model_config, load_config)
            builder.construct(layer, *arguments, **keywords)

        FusedMoE.__init__ = construct_layer
        try:
            model = stock(model_config, load_config, *arguments, **keywords)
            if builder:
                builder.finish(model)
            return model
        finally:
            FusedMoE.__init__ = construct
            if builder:  # also after an error, for SGLang may have refused what we left to it
                builder.log()

    vars(loader)["_initialize_model"] = initialize_model
