"""Runs fixtures over four ranks on the CPU, split in each of vLLM's ways. It forks, so that vLLM is imported once."""

import multiprocessing.connection
import sys
import tempfile
from pathlib import Path
from typing import Any

import checkpoints
import moe_runtime
import torch
from blocks import TOLERANCE, Fixture, error
from safetensors.torch import save_file
from vllm import distributed

RANKS = 4
UNEVEN = {"ct-int4": 768, "gptq": 768, "awq": 768, "fp8-block": 768, "ct-nvfp4": 96, "gpt-oss-mxfp4": 320}


def check(what, fixture, output, expected, parts):
    assert fixture.block.runs == 1, what
    assert parts in fixture.runner.routed_experts.quant_method.describe(), what
    assert error(output, expected) <= TOLERANCE, (what, error(output, expected))
    if torch.distributed.get_rank() == 0:
        print(f"passed: {what}", flush=True)


def write_uneven(folder):
    """Models whose groups four ranks cannot share evenly. The library's own reader gives the expected output."""
    for name, width in UNEVEN.items():
        checkpoints.write(name, folder / name, width=width, shared_width=512)
        x = torch.randn(8, checkpoints.HIDDEN).bfloat16().float()
        layer = moe_runtime.Checkpoint(folder / name).load(0, dtype="f32", threads=1)
        save_file({"hidden_states": x, "expected": layer.run(x, torch.empty_like(x))}, folder / name / "io.safetensors")


def tensor_parallel(team, folder):
    # The last has one group, which leaves three ranks nothing.
    for name in "mixtral", "deepseek-v3", "gpt-oss", "ct-int4-channel", "ct-int4-group":
        fixture = Fixture(name, tensor_parallel_size=RANKS, **team)
        check(f"{name} by tensor", fixture, fixture.run(), fixture.expected, "(router")
    for name, width in UNEVEN.items():
        fixture = Fixture(folder / name, tensor_parallel_size=RANKS, **team)
        assert fixture.runner.moe_config.intermediate_size_per_partition * RANKS != width
        check(f"{name} in uneven shares", fixture, fixture.run(), fixture.expected, "MoE layers")


def expert_parallel(team):
    for name in "deepseek-v3", "gpt-oss-mxfp4", "ct-int4-group":
        fixture = Fixture(name, tensor_parallel_size=RANKS, enable_expert_parallel=True, **team)
        assert -1 in fixture.block.experts.expert_map
        check(f"{name} by expert", fixture, fixture.run(), fixture.expected, "(router")


def data_parallel(team):
    """Each rank has its own two tokens."""
    rank = team["rank"]
    for by_expert, balanced in (False, False), (True, False), (True, True):
        changes = {"data_parallel_size": RANKS, "data_parallel_rank": rank, "data_parallel_index": rank}
        changes |= {"world_size": 1, "is_moe_model": True, "enable_expert_parallel": by_expert, "enable_eplb": balanced}
        fixture = Fixture("ct-int4-group", config_changes={"parallel_config": changes}, **team)
        # vLLM's own mapping runs only on a GPU.
        router, recorded = fixture.runner.router, []
        router._validate_eplb_state = lambda: None
        router._apply_eplb_mapping = lambda ids, recorded=recorded: recorded.append(len(ids)) or ids
        output = fixture.run(fixture.input.chunk(RANKS)[rank], num_tokens_across_dp=torch.full((RANKS,), 2))
        assert recorded == [2] and (fixture.runner.eplb_state is not None) == balanced
        what = f"data parallel, by {'expert' if by_expert else 'tensor'}{', balanced' * balanced}"
        check(what, fixture, output, fixture.expected.chunk(RANKS)[rank], "(experts")


def context_parallel(team):
    """Each rank has a part of one prompt."""
    for by_expert in True, False:  # the first sets up the ranks' groups, with all that it needs
        changes = {"prefill_context_parallel_size": RANKS, "world_size": RANKS, "enable_expert_parallel": by_expert}
        fixture = Fixture("ct-int4-group", config_changes={"parallel_config": changes}, **team)
        output = fixture.run(fixture.input.chunk(RANKS)[team["rank"]])
        what = f"context parallel, by {'expert' if by_expert else 'tensor'}"
        check(what, fixture, output, fixture.expected.chunk(RANKS)[team["rank"]], "(experts")


def sequence_parallel(team):
    """Two data-parallel pairs, with three tokens and five, which each pair splits between its ranks."""
    rank = team["rank"] // 2
    changes = {"data_parallel_size": 2, "data_parallel_rank": rank, "data_parallel_index": rank, "world_size": 2}
    changes |= {"is_moe_model": True, "enable_expert_parallel": True, "all2all_backend": "allgather_reducescatter"}
    fixture = Fixture("deepseek-v3", tensor_parallel_size=2, config_changes={"parallel_config": changes}, **team)
    assert fixture.runner.moe_config.is_sequence_parallel
    own = slice(3, 8) if rank else slice(3)
    output = fixture.run(fixture.input[own], num_tokens_across_dp=torch.tensor([3, 5]))
    check("sequence parallel", fixture, output, fixture.expected[own], "(experts")


def run(rank, folder):
    team = {"rank": rank, "ranks": RANKS, "store": folder / "store"}
    # The first fixture makes the ranks meet, so the others do not read these before they are written.
    if rank == 0:
        write_uneven(folder)
    tensor_parallel(team, folder)
    expert_parallel(team)
    for split in data_parallel, sequence_parallel, context_parallel:
        distributed.destroy_model_parallel()
        split(team)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run, args=(rank, Path(folder)), daemon=True) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        # The others would wait for ever for a rank that has failed.
        running: dict[Any, Any] = {process.sentinel: process for process in ranks}
        while running:
            process = running.pop(multiprocessing.connection.wait(list(running))[0])
            process.join()
            if process.exitcode:
                sys.exit(1)
