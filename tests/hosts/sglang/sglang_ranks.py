"""Runs fixtures over two ranks, split by tensor and by expert. It forks, so that SGLang is imported once."""

import multiprocessing.connection
import runpy

import moe_runtime
import torch
from safetensors.torch import save_file
from sglang_blocks import TOLERANCE, Fixture, error
from sglang_environment import HERE

RANKS = 2
# Widths whose groups two ranks cannot share evenly. The last is one group, which leaves a rank nothing.
UNEVEN = [("ct-int4", 384), ("gptq", 384), ("awq", 384), ("fp8-block", 384), ("modelopt-nvfp4", 48)]
UNEVEN += [("gpt-oss-mxfp4", 96), ("gptq", 128)]
_checkpoints = runpy.run_path(str(HERE.parent / "engines/checkpoints.py"))


def _write(folder):
    """The library's own reader of checkpoints gives the expected output."""
    for name, width in UNEVEN:
        path = folder / f"{name}-{width}"
        _checkpoints["write"](name, path, width=width)
        x = torch.randn(8, _checkpoints["HIDDEN"]).bfloat16().float()
        layer = moe_runtime.Checkpoint(path).load(0, dtype="f32", threads=1)
        save_file({"hidden_states": x, "expected": layer.run(x, torch.empty_like(x))}, path / "io.safetensors")


def _check(name, fixture):
    output = fixture.run()
    # In most families the decoder layer sums over the ranks, and not the block.
    if not (getattr(fixture.module, "reduce_results", False) or fixture.layer.reduce_results):
        torch.distributed.all_reduce(output)
    assert fixture.block.runs == 1 and len(fixture.log) == (torch.distributed.get_rank() == 0), name
    assert error(output, fixture.expected) <= TOLERANCE, (name, error(output, fixture.expected))


def _run(rank, folder):
    team = {"rank": rank, "tp_size": RANKS, "store": folder / "store"}
    # The first fixture makes the ranks meet, so the other does not read these before they are written.
    if rank == 0:
        _write(folder)
    for name in "mixtral", "deepseek-v3", "gpt-oss", "ct-int4-channel", "ct-fp8-channel":
        _check(name, Fixture(name, **team))
    for name, width in UNEVEN:
        fixture = Fixture(folder / f"{name}-{width}", **team)
        assert fixture.block.layer.plan.parts[0].intermediate_size * RANKS != width, name
        _check(name, fixture)
    for name in "gpt-oss-mxfp4-96", "ct-int4-384":
        # We route in the first case. In the second SGLang does, and maps the ids.
        for records in False, True:
            fixture = Fixture(folder / name, ep_size=RANKS, settings={"enable_return_routed_experts": records}, **team)
            assert fixture.layer.num_local_experts * RANKS == fixture.layer.num_experts
            assert (fixture.block.fusion is None) == records
            fixture.update(fixture.weights)
            _check(name, fixture)
    fixture = Fixture("gptq-desc-act", load=False, **team)
    assert fixture.block is None and (rank or "activation order under tensor parallelism" in fixture.log[0])


def exit_codes(folder):
    assert not torch.distributed.is_initialized(), "the ranks cannot be forked from a process that is a rank itself"
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_run, args=(rank, folder), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    # The other would wait for ever for a rank that has failed.
    while any(process.is_alive() for process in ranks) and not any(process.exitcode for process in ranks):
        multiprocessing.connection.wait([process.sentinel for process in ranks if process.is_alive()], timeout=1)
    for process in ranks:
        process.kill()
        process.join()
    return [process.exitcode for process in ranks]
