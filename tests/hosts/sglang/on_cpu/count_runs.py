"""A plugin for the tests alone. After each step, every rank prints how many of its MoE layers we have run."""

import os

from sglang.srt.plugins.hook_registry import HookRegistry


def _count(result, runner, *arguments, **keywords):
    blocks = [getattr(getattr(module, "quant_method", None), "block", None) for module in runner.model.modules()]
    print(f"\nprocess {os.getpid()} ran {sum(block.runs > 0 for block in blocks if block)} layers\n", flush=True)


def install():
    HookRegistry.register("sglang.srt.model_executor.model_runner.ModelRunner.forward", _count)
