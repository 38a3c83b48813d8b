"""Sets up the environment of every engine that a test starts, before SGLang is imported."""

import atexit
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
GROUP = "sglang.srt.plugins"


def import_only(*models):
    """SGLang would import some 300 modules of sglang.srt.models."""
    files = (Path(importlib.util.find_spec("sglang").origin).parent / "srt/models").glob("*.py")
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(file.stem for file in files if file.stem not in models)


def _set_up():
    site = Path(tempfile.mkdtemp(prefix="moe-sglang-"))
    atexit.register(shutil.rmtree, site)
    points = {"count_runs": "count_runs:install"}
    # The build folder's package has no metadata, which a wheel gets from pyproject.toml.
    if not importlib.metadata.entry_points(group=GROUP, name="moe_runtime"):
        points |= tomllib.loads((HERE.parents[2] / "pyproject.toml").read_text())["project"]["entry-points"][GROUP]
    folder = site / "moe_tests-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: moe_tests\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[{GROUP}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))

    paths = [str(HERE / "on_cpu"), str(site)]
    sys.path += paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), *paths)))
    os.environ.update(MOE_BACKEND="cpu", SGLANG_USE_CPU_ENGINE="1", CUDA_VISIBLE_DEVICES="")
    os.environ.update(SGLANG_CACHE_DIR=str(site / "cache"), SGLANG_CPU_OMP_THREADS_BIND="0|0|0|0")
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1")
    # PyTorch's wheel brings NCCL, which SGLang would then start on a CPU.
    os.environ["SGLANG_NCCL_SO_PATH"] = str(site / "absent")
    # SGLang compiles a few small functions, which takes longer than all the rest of a start.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import_only(
        *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_vl_moe", "mixtral", "granitemoe", "olmoe"),
        *("gpt_oss", "deepseek_v2", "glm4_moe", "glm4_moe_lite", "minimax_m2", "hunyuan", "ernie4", "llama4"),
    )


_set_up()
