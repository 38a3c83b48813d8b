"""Times the MoE blocks of a transformers model while it decodes: its own ways against moe-runtime's. Needs a GPU.

The model has Qwen3-30B-A3B's layers, fewer of them, with random weights. The blocks are timed on the hidden states of
sampled decoding steps. The experts differ from step to step, so their weights come from memory and not from the cache.
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from moe_runtime.transformers import from_pretrained
from torch import Tensor

STEPS = 16
REPEATS = 7
QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}

# For each step and layer, the layer's number and the input of its block.
Inputs = list[tuple[int, Tensor]]


@dataclass
class Way:
    name: str
    model: Any
    implementation: str | None = None  # transformers' own, which a model can switch between
    compiled: bool = False

    def blocks(self) -> list[Any]:
        if self.implementation:
            self.model.set_experts_implementation(self.implementation)
        return [torch.compile(x.mlp, dynamic=False) if self.compiled else x.mlp for x in self.model.model.layers]


def decode(model: Any, batch: int) -> None:
    torch.manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    model.generate(prompt, do_sample=True, top_k=0, min_new_tokens=STEPS, max_new_tokens=STEPS)


def record_inputs(model: Any, batch: int) -> Inputs:
    inputs: Inputs = []
    hooks = [
        layer.mlp.register_forward_pre_hook(lambda _, args, index=index: inputs.append((index, args[0].clone())))
        for index, layer in enumerate(model.model.layers)
    ]
    decode(model, batch)
    for hook in hooks:
        hook.remove()
    return inputs


def run_blocks(blocks: list[Any], inputs: Inputs) -> list[Tensor]:
    return [blocks[index](input) for index, input in inputs]


def microseconds(work: Callable[[], object], wait: bool = True, repeats: int = REPEATS) -> float:
    """The median by the host's clock, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        if wait:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:])


def prepare(options: argparse.Namespace) -> tuple[list[Way], dict[int, Inputs]]:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=options.layers, vocab_size=4096, **QWEN3_30B)
    with torch.device("cuda"):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ways = [Way(name, theirs, name) for name in ("eager", "grouped_mm", "batched_mm")]
    ways += [Way(f"{name}, compiled", theirs, name, compiled=True) for name in ("grouped_mm", "batched_mm")]
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder, save_original_format=False)
        for name in None, "int4-g128":
            ways.append(
                Way(f"moe-runtime, {name or 'bf16'}", from_pretrained(folder, device_map="cuda", quantize=name))
            )
    inputs = {batch: record_inputs(theirs, batch) for batch in options.batches}
    for way in ways:
        for batch in options.batches:
            run_blocks(way.blocks(), inputs[batch][: options.layers])
    return ways, inputs


def time_blocks(ways: list[Way], inputs: Inputs) -> None:
    """The error is the median over tokens, since a router in bf16 breaks some near ties differently."""
    print(f"{'us a block':26}{'from Python':>12}{'in a graph':>12}{'error':>10}")
    expected = torch.cat(run_blocks(ways[0].blocks(), inputs)).float()
    for way in ways:
        work = partial(run_blocks, way.blocks(), inputs)
        error = ((torch.cat(work()) - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        launched, replayed = microseconds(work) / len(inputs), float("nan")
        if way.implementation != "eager":  # it reads the routing back
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                work()
            replayed = microseconds(graph.replay) / len(inputs)
        print(f"{way.name:26}{launched:12.1f}{replayed:12.1f}{error:10.1e}", flush=True)


def time_generate(ways: list[Way], batch: int) -> None:
    for way in ways:
        if not way.compiled and way.implementation in (None, "batched_mm"):  # generate turns grouped_mm into this
            way.blocks()
            step = microseconds(partial(decode, way.model, batch), repeats=3) / STEPS
            print(f"generate, {way.name}: {step:.0f} us a step of the whole model", flush=True)


def bare_call(module: Any, input: Tensor, output: Tensor, workspace: Tensor) -> Callable[[], object]:
    """moe_layer_run with its arguments made beforehand: what a host in C would spend."""
    library = ctypes.CDLL("libmoe.so.1")
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    layer = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(module.layer._native, b"moe_runtime.layer")[0]
    # A moe_run_args in words, the first of which holds its size and one token.
    words = [80 | 1 << 32, input.data_ptr(), output.data_ptr(), 0, 0, 0, 0, workspace.data_ptr(), len(workspace), 0]
    call = partial(library.moe_layer_run, ctypes.c_void_p(layer), (ctypes.c_uint64 * len(words))(*words), None)
    assert call() == 0
    return call


def time_python(block: Any) -> None:
    module = block.packed
    input = torch.randn(1, module.layer.hidden_size, dtype=torch.bfloat16, device="cuda")
    output = torch.empty_like(input)
    workspace = torch.empty(module.layer.workspace_bytes(1), dtype=torch.uint8, device="cuda")
    calls: dict[str, Callable[[], object]] = {
        "moe_layer_run": bare_call(module, input, output, workspace),
        "Layer.run": partial(module.layer.run, input, output),
        "MoE": partial(module, input),
        "the custom op": partial(torch.ops.moe_runtime.run.default, input, module.layer.handle),
        "the block of from_pretrained": partial(block, input),
    }

    def burst(call: Callable[[], object]) -> None:
        for _ in range(100):  # few enough that the driver's queue never fills
            call()

    for name, call in calls.items():
        print(f"{name}: {microseconds(partial(burst, call), wait=False, repeats=25) / 100:.2f} us to queue", flush=True)


def measure(ways: list[Way], inputs: dict[int, Inputs]) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    time_python(ways[-1].blocks()[0])
    for batch, recorded in inputs.items():
        print(f"\nBatch {batch}")
        time_blocks(ways, recorded)
        time_generate(ways, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    with torch.no_grad():
        measure(*prepare(parser.parse_args()))
