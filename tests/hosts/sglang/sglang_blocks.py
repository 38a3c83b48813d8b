"""One MoE block of a fixture, built, loaded and run by SGLang's own model code, without the engine around it."""

import contextlib
import json
import logging.handlers
import math
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import moe_runtime
import torch
from moe_runtime._engines.schemes import read_matrix
from safetensors.torch import load_file
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.models import qwen2_moe
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

FIXTURES = Path(__file__).parents[2] / "fixtures/checkpoints"
MANIFEST = json.loads((FIXTURES.parent / "manifest.json").read_text())
CPU = torch.device("cpu")

# The project's bound for 16-bit activations against the fixtures' f32.
TOLERANCE = 1e-2

# SGLang reads some fields that published configs have, and that transformers does not write.
_FIELDS = {
    "deepseek_v2": {"scoring_func": "softmax", "moe_layer_freq": 1},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "moe_layer_freq": 1},
    "hunyuan_v1_moe": {"moe_intermediate_size": 16, "use_mixed_mlp_moe": True, "num_shared_expert": 1},
    "qwen3_next": {"full_attention_interval": 1},
    "qwen3_5_moe_text": {"full_attention_interval": 1},
    "minimax_m2": {"head_dim": 32, "rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
}

load_plugins()


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@contextlib.contextmanager
def _as_on_a_gpu():
    """SGLang chooses the methods that it would on a GPU, and builds every dense projection unquantized."""
    construct = LinearBase.__init__

    def unquantized(layer, input_size, output_size, skip_bias_add=False, params_dtype=None, quant_config=None, *a, **k):
        construct(layer, input_size, output_size, skip_bias_add, params_dtype, None, *a, **k)

    quantization = "sglang.srt.layers.quantization."
    with (
        mock.patch.object(LinearBase, "__init__", unquantized),
        mock.patch(quantization + "awq.awq._is_cuda", True),
        mock.patch(quantization + "marlin_utils._is_cuda", True),
        mock.patch(quantization + "marlin_utils.get_device_capability", lambda: (9, 0)),
        mock.patch(quantization + "quark.quark.get_device_capability", lambda: (9, 0)),
        mock.patch("sglang.srt.models.deepseek_v2.get_rope_wrapper", lambda *arguments, **keywords: None),
    ):
        yield


def _add_weighted(input, weight, shared, output):
    """SGLang adds Qwen's shared expert with a Triton kernel."""
    output += torch.sigmoid(input.float() @ weight.float())[:, None] * shared


class Fixture:
    """`log` holds the plugin's lines, `module` the model's MoE block, and `block` ours, if we took it.

    `arguments` are the server's. `settings` replace those of a namespace afterwards, where a CPU would refuse them.
    """

    def __init__(self, name, *, rank=0, store=None, config=None, settings=None, load=True, **arguments):
        folder = FIXTURES / name  # or a folder of its own, if the name is a whole path
        weights = {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}
        weights = {name: tensor for name, tensor in weights.items() if "self_attn" not in name}
        io = load_file(folder / "io.safetensors")
        lines, logger = logging.handlers.BufferingHandler(math.inf), logging.getLogger("sglang.moe_runtime")
        logger.setLevel(logging.INFO)
        with tempfile.TemporaryDirectory() as scratch, _as_on_a_gpu(), mock.patch.object(logger, "handlers", [lines]):
            shutil.copytree(folder, scratch, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
            stored = json.loads((folder / "config.json").read_text())
            text = stored.get("text_config", stored)
            text |= _FIELDS.get(text["model_type"], {}) | (config or {})
            (Path(scratch) / "config.json").write_text(json.dumps(stored))
            # Attention never runs here, but SGLang checks that the backend suits the model.
            arguments["attention_backend"] = "triton" if stored["model_type"] == "gpt_oss" else "torch_native"
            self._publish(scratch, rank, store, arguments, settings or {})
            load_config = LoadConfig(load_format=arguments.get("load_format", "auto"))
            shared = loader.resolve_model_shared_experts(self.config, load_config)
            quantization = loader._get_quantization_config(self.config, load_config)
            with self._current(), runtime_context.get_model().override(shared_experts=shared):
                self.model = loader._initialize_model(self.config, load_config, quantization)
        self.log = [record.getMessage() for record in lines.buffer]
        self.input, self.expected = io["hidden_states"].to(self.config.dtype), io["expected"]

        layer = f"layers.{MANIFEST.get(name, {}).get('layer', 0)}."
        modules = dict(self.model.named_modules())
        path = next(path for path, module in modules.items() if isinstance(module, FusedMoE) and layer in path)
        self.layer, self.module = modules[path], modules[path.rpartition(".")[0]]
        self.block = getattr(self.layer.quant_method, "block", None)
        self.weights = self._with_plain_shared_expert(weights) if self.block else weights
        if load:
            self.load()

    def _publish(self, folder, rank, store, arguments, settings):
        if torch.distributed.is_initialized():
            parallel_state.destroy_model_parallel()
        runtime_context.reset_context()
        arguments = {"device": "cpu", "skip_tokenizer_init": True, "disable_radix_cache": True, **arguments}
        server = ServerArgs(model_path=folder, **arguments)
        runtime_context.publish(server, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=0))
        initialize_moe_config()
        store = store or Path(tempfile.mkdtemp()) / "store"
        bootstrap._init_parallel_groups(
            backend="gloo", dist_init_method=f"file://{store}", server_args=server, gpu_id=0
        )
        self.config = ModelConfig.from_server_args(server)
        if settings:
            runtime_context.get_context().override("test", **settings)

    def _with_plain_shared_expert(self, weights):
        """SGLang runs it, and has no quantized projections on a CPU. So it gets the values that the codes stand for."""
        scheme = self.layer.quant_method.scheme
        paths = {
            name.rpartition(".")[0] for name in weights if "shared_expert" in name and "_proj.weight_scale" in name
        }
        for path in () if self.layer.num_fused_shared_experts else paths:
            tensors = {n.rpartition(".")[2]: weights.pop(n) for n in list(weights) if n.startswith(path + ".")}
            linear = moe_runtime.Linear.from_weights(read_matrix(scheme, tensors), dtype=torch.float32, device=CPU)
            rows, cols = linear.output_size, linear.input_size
            weights[f"{path}.weight"] = linear.run(torch.eye(cols), torch.empty(cols, rows)).T
        return weights

    @contextlib.contextmanager
    def _current(self):
        with set_default_torch_dtype(self.config.dtype), torch.no_grad():
            yield

    def deliver(self, weights):
        with self._current():
            copies = ((name, tensor.clone()) for name, tensor in weights.items())
            loader.DefaultModelLoader.load_weights_only(self.model, copies, CPU, validate_complete=False)

    def load(self):
        if runtime_context.get_model().load_format == "dummy":
            initialize_dummy_weights(self.module)
        else:
            self.deliver(self.weights)
        loader.DefaultModelLoader.postprocess_weights(self.module, CPU)

    def update(self, weights):
        """As SGLang's weight updater does, but for the block alone."""
        loader.DefaultModelLoader.restore_weights_before_loading(self.module, CPU)
        self.deliver(weights)
        loader.DefaultModelLoader.postprocess_weights(self.module, CPU)

    def run(self, input=None):
        input = self.input if input is None else input
        with self._current(), mock.patch.object(qwen2_moe, "fused_gate_sigmoid_mul_add", _add_weighted):
            return self.module(input.clone()).view(input.shape)
