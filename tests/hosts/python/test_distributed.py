"""Real processes under torchrun, which talk over the loopback interface. ranks.py has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# Shared experts fused, apart and gated; groups, blocks and activation order; biases; fewer experts than ranks.
NAMES = ["deepseek-v3", "ct-int4-kimi-k2.5", "ct-int4-actorder", "fp8-block", "fp8-tensor", "gpt-oss-mxfp4", "llama4"]
NAMES += ["gemma4", "deepseek-v4-by-token"]  # an input norm, and token ids
NAMES += ["kimi-k3", "axk1", "longcat"]  # a norm on the latent sum and on the output, and identity experts


def torchrun(ranks, device):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", str(Path(__file__).with_name("ranks.py")), device, *NAMES]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_on_gloo_agree_with_one_process(ranks):
    assert f"{ranks} ranks on gloo, {len(NAMES) + 1} checkpoints" in torchrun(ranks, "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
def test_ranks_on_nccl_agree_with_one_process():
    ranks = min(torch.cuda.device_count(), 4)
    assert f"{ranks} ranks on nccl" in torchrun(ranks, "cuda")
