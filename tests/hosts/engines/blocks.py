"""One MoE block of a fixture, built, loaded and run by vLLM's own model code, without the engine around it."""

import contextlib
import functools
import json
import logging.handlers
import math
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
from moe_runtime._engines.hooks import rebound
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.model_loader import base_loader, reload
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

FIXTURES = Path(__file__).parents[2] / "fixtures/checkpoints"
MANIFEST = json.loads((FIXTURES.parent / "manifest.json").read_text())
DEVICE = torch.device(current_platform.device_type)

# The project's bound for 16-bit activations against the fixtures' f32, and one for activations in FP8.
TOLERANCE, FP8_TOLERANCE = 1e-2, 8e-2

# Latent attention has no backend for a CPU, and attention never runs here.
os.environ["VLLM_MLA_DISABLE"] = "1"
# vLLM would inspect each family in a new process, which imports everything again.
registry._run_in_subprocess = lambda call: call()


def error(actual, expected):
    return float((actual.float().cpu() - expected.float().cpu()).norm() / expected.float().norm())


def _complete(config, ranks=1):
    """vLLM reads some fields that published configs have, and that transformers does not write."""
    fields = {
        "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "glm4_moe": {"head_dim": 32},
        "minimax_m2": {"head_dim": 32, "rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    }
    config.update(fields.get(config.model_type, {}))
    if ranks > 1:  # attention must split too
        config.update({"num_attention_heads": ranks, "num_key_value_heads": ranks})
        config.update({} if config.model_type == "deepseek_v3" else {"head_dim": 128})
    quantization = getattr(config, "quantization_config", {})
    if "exclude" in quantization:  # Quark asks for a GPU when it builds attention
        quantization["exclude"].append("re:.*self_attn.*")
    return config


@contextlib.contextmanager
def _without_linear_kernels():
    """vLLM has none for most quantized projections on a CPU, or of these sizes. Those that run here are ours."""
    names = [
        name for name in vars(linear_kernels) if name.startswith(("choose_", "init_")) and name.endswith("_kernel")
    ]

    class Kernel:
        def __init__(self, *arguments, **keywords):
            pass

        @staticmethod
        def supports_batch_invariance():
            return True

        def input_quant_key(self):
            return None

        def process_weights_after_loading(self, layer):
            pass

    def stand_in(name):
        return lambda *arguments, **keywords: Kernel if name.startswith("choose_") else Kernel()

    changes = {name: (getattr(linear_kernels, name), stand_in(name)) for name in names}
    changes["verify_marlin_supported"] = (marlin_utils.verify_marlin_supported, lambda *arguments, **keywords: None)
    with rebound("vllm.", changes):
        yield


class Fixture:
    """`log` holds the plugin's lines, `module` the model's MoE block, and `block` ours, if we took it."""

    def __init__(self, name, *, rank=0, ranks=1, store=None, config_changes=None, load=True, **arguments):
        self.folder = FIXTURES / name  # or a folder of its own, if the name is a whole path
        self.weights = {k: v for file in self.folder.glob("model*.safetensors") for k, v in load_file(file).items()}
        io = load_file(self.folder / "io.safetensors")
        arguments = {"enforce_eager": True, "max_model_len": 64, "skip_tokenizer_init": True, **arguments}
        arguments["hf_overrides"] = functools.partial(_complete, ranks=ranks)
        arguments["compilation_config"] = {"custom_ops": ["none"]}
        self.config = EngineArgs(model=str(self.folder), **arguments).create_engine_config()
        for owner, changes in (config_changes or {}).items():
            vars(getattr(self.config, owner) if owner else self.config).update(changes)
        self.model_config = self.config.model_config
        self.input, self.expected = io["hidden_states"].to(DEVICE, self.model_config.dtype), io["expected"]

        lines = logging.handlers.BufferingHandler(math.inf)
        with self._current(), mock.patch.object(logging.getLogger("vllm.moe_runtime"), "handlers", [lines]):
            if not torch.distributed.is_initialized():
                store = store or Path(tempfile.mkdtemp()) / "store"
                init_distributed_environment(ranks, rank, f"file://{store}", 0, "gloo")
            parallel = self.config.parallel_config
            ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1, parallel.prefill_context_parallel_size)
            with DEVICE, _without_linear_kernels():
                self.model = base_loader.initialize_model(vllm_config=self.config, model_config=self.model_config)
        self.log = [record.getMessage() for record in lines.buffer]
        layer = f"layers.{MANIFEST.get(name, {}).get('layer', 0)}."
        modules = dict(self.model.named_modules())
        path = next(path for path, module in modules.items() if isinstance(module, MoERunner) and layer in path)
        self.runner, self.module = modules[path], modules[path.rpartition(".")[0]]
        self.block = getattr(self.runner.routed_experts.quant_method, "block", None)
        if load:
            self.load()

    @contextlib.contextmanager
    def _current(self):
        with set_current_vllm_config(self.config), set_default_torch_dtype(self.model_config.dtype), torch.no_grad():
            yield

    def load(self):
        with self._current():
            if self.config.load_config.load_format == "dummy":
                DummyModelLoader(self.config.load_config).load_weights(self.module, self.model_config)
            else:
                self.model.load_weights((name, tensor.clone()) for name, tensor in self.weights.items())
            base_loader.process_weights_after_loading(self.module, self.model_config, DEVICE)

    def reload(self, weights):
        """As vLLM's reload_weights does, but for the block alone."""
        with self._current():
            getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self.module)
            self.model.load_weights((name, tensor.clone()) for name, tensor in weights.items())
            reload.finalize_layerwise_reload(self.module, self.model_config)

    def run(self, input=None, **context):
        input = self.input if input is None else input
        with self._current(), set_forward_context(None, self.config, num_tokens=len(input), **context):
            # vLLM runs some families with transformers' own blocks, which take a batch.
            batched = self.model_config.using_transformers_backend()
            output = self.module(input.clone()[None] if batched else input.clone())
        return (output[0] if isinstance(output, tuple) else output).view(input.shape)

    def tolerance(self):
        return FP8_TOLERANCE if self.block.layer.backend == "cuda_fp8" else TOLERANCE
