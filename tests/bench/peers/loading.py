"""How fast checkpoints load from the page cache, and how soon the first output comes."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from grid import SHAPES, Record
from ours import bench
from safetensors.torch import save_file

GROUP = 128
RUNS = 3
START_CUDA = """
import ctypes, time
start = time.perf_counter()
cuda = ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
print(time.perf_counter() - start)
"""
Tensors = dict[str, torch.Tensor]


def codes(rows: int, cols: int, dtype: torch.dtype, mask: int = 0xFF) -> torch.Tensor:
    return (torch.randint(256, (rows, cols * dtype.itemsize), dtype=torch.uint8) & mask).view(dtype)


def scales(rows: int, cols: int, dtype: torch.dtype = torch.float16, size: float = 2**-8) -> torch.Tensor:
    return (size * (1 + torch.rand(rows, cols))).to(dtype)


def int4(rows: int, cols: int) -> Tensors:
    return {
        "weight_packed": codes(rows, cols // 8, torch.int32),
        "weight_scale": scales(rows, cols // GROUP),
        "weight_shape": torch.tensor([rows, cols]),
    }


def gptq(rows: int, cols: int) -> Tensors:
    return {
        "qweight": codes(cols // 8, rows, torch.int32),
        "qzeros": torch.full((cols // GROUP, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": scales(cols // GROUP, rows),
        "g_idx": torch.arange(cols, dtype=torch.int32) // GROUP,
    }


def awq(rows: int, cols: int) -> Tensors:
    return {
        "qweight": codes(cols, rows // 8, torch.int32),
        "qzeros": codes(cols // GROUP, rows // 8, torch.int32),
        "scales": scales(cols // GROUP, rows),
    }


def nvfp4(rows: int, cols: int) -> Tensors:
    return {
        "weight_packed": codes(rows, cols // 2, torch.uint8),
        "weight_scale": scales(rows, cols // 16, torch.float8_e4m3fn, 1),
        "weight_global_scale": torch.tensor([256.0]),
        "input_global_scale": torch.tensor([256.0]),
    }


def fp8(rows: int, cols: int) -> Tensors:
    return {
        "weight": codes(rows, cols, torch.float8_e4m3fn, mask=0xBF),
        "weight_scale": scales(rows // GROUP, cols // GROUP, torch.bfloat16),
    }


# The fixture whose config each has, and its tensors for one matrix.
LAYOUTS: dict[str, tuple[str, Callable[[int, int], Tensors]]] = {
    "int4": ("ct-int4-group", int4),
    "GPTQ": ("gptq-v1", gptq),
    "AWQ": ("autoround-awq", awq),
    "NVFP4": ("ct-nvfp4", nvfp4),
    "FP8": ("ct-fp8-block", fp8),
}


def write_checkpoint(folder: Path, layout: str) -> int:
    """One layer of qwen3-30b, and a token. Returns the layer's bytes."""
    experts, top_k, hidden, intermediate = SHAPES["qwen3-30b"]
    fixture, make = LAYOUTS[layout]
    config = json.loads((Path(__file__).parents[2] / "fixtures/checkpoints" / fixture / "config.json").read_bytes())
    config.pop("num_experts", None)
    config.update(
        num_local_experts=experts, num_experts_per_tok=top_k, hidden_size=hidden, moe_intermediate_size=intermediate
    )
    if "group_size" in config["quantization_config"]:
        config["quantization_config"]["group_size"] = GROUP
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    tensors = {"model.layers.0.mlp.gate.weight": 0.02 * torch.randn(experts, hidden, dtype=torch.float16)}
    for projection in ("gate", "up", "down"):
        matrix = make(hidden, intermediate) if projection == "down" else make(intermediate, hidden)
        for expert in range(experts):
            prefix = f"model.layers.0.mlp.experts.{expert}.{projection}_proj"
            tensors |= {f"{prefix}.{name}": tensor.clone() for name, tensor in matrix.items()}
    save_file(tensors, folder / "model.safetensors")
    save_file({"hidden_states": torch.randn(1, hidden, dtype=torch.float16)}, folder / "token")
    return sum(tensor.nbytes for tensor in tensors.values())


def first_output(moe: str, folder: str) -> Record:
    start = time.perf_counter()
    files = "--input", f"{folder}/token", "--output", f"{folder}/output"
    subprocess.run([moe, "run", folder, "--platform", "cuda", *files], stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - start
    return {"run_seconds": seconds, "cuda_seconds": float(subprocess.check_output([sys.executable, "-c", START_CUDA]))}


def loading(moe: str) -> Record:
    """The files were just written, so they are in the page cache. Each load is the first of its process."""
    found: Record = {"layouts": {}}
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            size = write_checkpoint(Path(folder), layout)
            runs = [bench(moe, folder, "--tokens", "1", "--replays", "1") for _ in range(RUNS)]
            rate = statistics.median(run["results"][0]["load_bytes_per_second"] for run in runs)
            found["layouts"][layout] = rate
            if layout == "int4":
                found |= first_output(moe, folder) | {"weights_seconds": size / rate}
    return {"loading": found}
