"""Run by torchrun: holds every way to split a layer against one process, and prints the largest errors."""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import moe_runtime as moe
import pytest
import torch
import torch.distributed as dist
from moe_runtime.distributed import AllReduceMoE, AllToAllMoE
from moe_runtime.torch import MoE
from safetensors.torch import load_file, save_file
from support import MANIFEST, TOLERANCES, example, folder, token_ids


def with_latent_bias(target):
    """No fixture has a bias after the sum of the experts, which all-to-all could add twice."""
    source = folder("nemotron-h-latent")
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if "latent_proj" in name or "shared_experts" in name]:
        tensors[name.replace("weight", "bias")] = torch.randn(len(tensors[name]), generator=generator).bfloat16()
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | {"mlp_bias": True})
    )
    return target


def check(path, input, ids, options):
    """Yields each split's relative error."""
    rank, size = dist.get_rank(), dist.get_world_size()
    checkpoint = moe.Checkpoint(path)
    index = checkpoint.moe_layers[0]
    whole = MoE(checkpoint.load(index, **options | {"threads": 1}))
    expected = whole(input, token_ids=ids).float()

    def error(output, rows):
        assert output.shape == expected[rows].shape and output.dtype == input.dtype
        return float((output - expected[rows]).norm() / expected[rows].norm()) if output.numel() else 0.0

    for tp_size in (n for n in (1, 2, 4) if size % n == 0):
        split = AllReduceMoE(checkpoint, index, tp_size=tp_size, **options)
        yield f"all-reduce, tp_size {tp_size}", error(split(input, ids), slice(None))

    split = AllToAllMoE(checkpoint, index, **options)
    # Unequal batches; then one rank alone has tokens; then none has.
    for rows in slice(rank, None, rank + 1), slice(8 * (rank == size - 1)), slice(0):
        batch = input[rows], None if ids is None else ids[rows]
        output = split(*batch)
        assert torch.equal(output, split(*batch))
        yield "all-to-all", error(output, rows)


def check_shares(options):
    """Each rank holds its part and little more, and refuses a backward pass."""
    checkpoint = moe.Checkpoint(folder("ct-int4-group"))
    share = checkpoint.load(0, **options).resident_bytes / dist.get_world_size()
    for split in AllReduceMoE(checkpoint, 0, **options), AllToAllMoE(checkpoint, 0, **options):
        assert split.shard.layer.backend == ("cpu" if options["device"] == "cpu" else "cuda_marlin")
        assert split.shard.layer.resident_bytes < 1.25 * share
        input = example("ct-int4-group", torch.bfloat16, options["device"])[0].requires_grad_()
        with pytest.raises(moe.UnsupportedError, match="no backward pass"):
            (input + split(input)).sum().backward()


def check_traced(device):
    """The all-reduce compiles whole, and on a GPU a graph holds it."""
    split = AllReduceMoE(moe.Checkpoint(folder("ct-int4-group")), 0, device=device)
    input = example("ct-int4-group", torch.bfloat16, device)[0]
    expected = split(input)
    assert torch.equal(torch.compile(split, backend="aot_eager", fullgraph=True)(input), expected)
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = split(input)
        graph.replay()
        assert torch.equal(output, expected)


def main(device, names):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    check_shares({"device": device})
    check_traced(device)
    largest = {}
    with tempfile.TemporaryDirectory() as scratch:
        cases = [(folder(name), name) for name in names] + [(with_latent_bias(Path(scratch)), "nemotron-h-latent")]
        dtypes = [torch.bfloat16] if device == "cuda" else [torch.float32, torch.bfloat16]
        for (path, name), dtype in itertools.product(cases, dtypes):
            options = {"device": device, "dtype": dtype, "keep_inputs": True}
            for split, error in check(path, example(name, dtype, device)[0], token_ids(name, device), options):
                assert error <= TOLERANCES[dtype], (path, dtype, split, error)
                key = f"{split}, {dtype}"
                largest[key] = max(largest.get(key, 0), error)
    errors = torch.tensor(list(largest.values()), device=device)
    dist.all_reduce(errors, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {dist.get_backend()}, {len(cases)} checkpoints")
        print("\n".join(f"{key}: {error:.1e}" for key, error in zip(largest, errors.tolist(), strict=True)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] or list(MANIFEST))
