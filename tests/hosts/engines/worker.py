"""An extension of vLLM's worker, through which a test learns what ran."""

import dataclasses

import torch


class Extension:
    def what_ran(self):
        methods = [getattr(module, "quant_method", None) for module in self.model_runner.get_model().modules()]
        blocks = [method.block for method in methods if hasattr(method, "block")]
        return {
            "blocks": sum(block.runs > 0 for block in blocks),
            "calls": sum(block.runs for block in blocks),
            "backends": sorted({block.layer.backend for block in blocks}),
            "projections": sum(method.dense.runs > 0 for method in methods if hasattr(method, "dense")),
            "cache": dataclasses.asdict(blocks[0].cache.info()) if blocks and blocks[0].cache else None,
            "reserved": torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0,
        }
