"""Keeps vLLM's ways of reloading and saving weights right for a model whose weights we hold."""

import functools
from typing import Any

from torch import nn
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

from .. import UnsupportedError
from .._engines.block import Block
from .._engines.hooks import rebind
from ._experts import ExpertsMethod


def blocks_of(model: nn.Module) -> list[Block]:
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    return [method.block for method in methods if isinstance(method, ExpertsMethod)]


@functools.cache
def watch() -> None:
    """A layerwise reload gives each layer fresh parameters and processes it again, which our methods do in place."""
    stock_finalize, stock_save = reload.layerwise.finalize_layerwise_processing, ShardedStateLoader.save_model

    @functools.wraps(stock_finalize)
    def finalize(model: nn.Module, *arguments: Any, **keywords: Any) -> None:
        stock_finalize(model, *arguments, **keywords)
        for block in blocks_of(model):
            block.finish_reload()

    def save(model: nn.Module, *arguments: Any, **keywords: Any) -> None:
        if blocks_of(model):
            raise UnsupportedError('moe-runtime has packed the experts; to save a sharded state, set VLLM_PLUGINS=""')
        stock_save(model, *arguments, **keywords)

    rebind("vllm.", {"finalize_layerwise_processing": (stock_finalize, finalize)})
    ShardedStateLoader.save_model = staticmethod(save)

    # vLLM 0.36 would rather write a checkpoint straight into the parameters' memory, which we have freed.
    if direct := getattr(reload, "direct", None):
        stock_refusal = direct._module_refusal
        direct._module_refusal = lambda model: "moe-runtime's layers" if blocks_of(model) else stock_refusal(model)
