"""GGUF files, and blocks that a host holds."""

import os
import shutil

import moe_runtime as moe
import pytest
import torch
from moe_runtime import Matrix
from moe_runtime.torch import MoE
from safetensors.torch import load_file
from support import FIXTURES, assert_close

FIRST_PART = "types-00001-of-00003.gguf"


def test_a_split_set_runs_and_is_read_again_for_another_type(tmp_path):
    folder = shutil.copytree(FIXTURES / "gguf", tmp_path / "model")
    example = load_file(folder / "io.safetensors")
    checkpoint = moe.Checkpoint(folder / FIRST_PART)
    assert (checkpoint.model_type, checkpoint.quant_method, checkpoint.moe_layers[0]) == ("qwen3moe", "gguf", 1)
    block = MoE(checkpoint.load(1, dtype="f16", backend="reference")).float()
    assert_close(block(example["hidden_states"]), example["expected_1"])

    os.utime(folder / "types-00003-of-00003.gguf", (0, 0))
    with pytest.raises(moe.FileError, match=r"00003-of-00003\.gguf has changed"):
        block.half()


def test_blocks_are_viewed_as_the_gguf_package_holds_them():
    codes, scales = torch.randint(-128, 128, (2, 5, 3, 32), dtype=torch.int8), torch.rand(2, 5, 3, 1).half()
    blocks = torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1).flatten(-2)
    stack = Matrix.gguf(blocks, "Q8_0", scale=[2, 3])
    assert stack.shape == (2, 5, 96)
    linear = moe.Linear.from_weights(stack[1], dtype="f32", backend="reference")
    assert_close(linear.run(torch.eye(96), torch.empty(96, 5)).T, 3 * (codes * scales.float()).flatten(-2)[1])

    with pytest.raises(moe.ArgumentError, match="rows of 102 bytes, but Q4_K needs whole blocks of 144"):
        Matrix.gguf(blocks, "Q4_K")
    with pytest.raises(moe.ArgumentError, match="not one of GGUF's block types"):
        Matrix.gguf(blocks, "bf16")
    with pytest.raises(moe.ArgumentError, match="not contiguous along its columns"):
        moe.Linear.from_weights(Matrix.gguf(blocks[0].T.contiguous().T, "Q8_0"), dtype="f32")
