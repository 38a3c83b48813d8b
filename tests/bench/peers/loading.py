"""Times the loading of a Qwen3-30B-A3B layer from the page cache onto a GPU, in five layouts.

    python3 tests/bench/peers/loading.py build/bin/moe [ANOTHER_BUILD/bin/moe ...]

A rate is in GB/s, as the median of three processes, each with its first-use costs. Several builds take turns.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from grid import SHAPES
from ours import bench
from safetensors.torch import save_file

GROUP = 128
RUNS = 3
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


def write_checkpoint(folder: Path, layout: str) -> None:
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


def rate(moe: str, folder: str) -> float:
    return float(bench(moe, folder, "--tokens", "1", "--replays", "1")["results"][0]["load_bytes_per_second"])


def main(builds: list[str]) -> None:
    print("| Layout | " + " | ".join(builds) + " |\n|---|" + "--:|" * len(builds))
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), layout)
            runs = [[rate(moe, folder) for moe in builds] for _ in range(RUNS)]
        medians = (f"{statistics.median(rates) / 1e9:.1f}" for rates in zip(*runs, strict=True))
        print(f"| {layout} | " + " | ".join(medians) + " |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
