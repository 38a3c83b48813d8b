"""Stands in for SGLang's compiled kernels, which have no wheel for a CPU. Each can be imported, and none called."""

import importlib.machinery
import sys

import torch


def _stand_in(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name} does not run on a CPU")

    return refuse


class _Submodules:
    def find_spec(self, name, path, target=None):
        # SGLang has a stand-in of its own for scalar_type.
        if not name.startswith("sgl_kernel.") or name == "sgl_kernel.scalar_type":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _stand_in


__getattr__ = _stand_in
sys.meta_path.append(_Submodules())

# Qwen3.5's module looks these up as it is imported.
for _op in "sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate", "qkvzba_split_reshape_cat_contiguous":
    setattr(torch.ops.sgl_kernel, f"fused_{_op}_cpu", _stand_in(_op))
