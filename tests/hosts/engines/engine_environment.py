"""Sets up the environment of every engine that a test starts, before vLLM is imported."""

import atexit
import importlib.metadata
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
ON_GPU = Path("/dev/nvidiactl").exists()


def _declare(site, name, entry_points):
    folder = site / f"{name}-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    groups = (
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()) for group, points in entry_points.items()
    )
    (folder / "entry_points.txt").write_text("".join(groups))


def _set_up():
    site = Path(tempfile.mkdtemp(prefix="moe-engines-"))
    atexit.register(shutil.rmtree, site)
    # The build folder's package has no metadata, which a wheel gets from pyproject.toml.
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="moe_runtime"):
        project = tomllib.loads((HERE.parents[2] / "pyproject.toml").read_text())["project"]
        _declare(site, "moe_runtime", project["entry-points"])
    if not ON_GPU:
        points = {
            "vllm.platform_plugins": "vllm_on_cpu:platform",
            "vllm.general_plugins": "vllm_on_cpu.kernels:install",
        }
        _declare(site, "vllm_on_cpu", {group: {"on_cpu": point} for group, point in points.items()})
        os.environ.update(MOE_BACKEND="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_CACHE_ROOT=str(site / "cache"))
        # Even in eager mode vLLM compiles a few small functions, which takes longer than all the rest of a start.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(HERE), str(site))))
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")


_set_up()
