"""The build backend: scikit-build-core, with what the CUDA plugins need from PyPI when they are to be built.

They are built if MOE_PLUGINS names them. If it names no plugin, they are built where there is an NVIDIA driver or an
nvcc. An nvcc that is installed already is preferred, as it suits the driver.
"""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]]

# The same releases as ./dev setup installs.
NVCC = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
]
CUTLASS = "nvidia-cutlass==4.2.0.0"
OLDEST_NVCC = 12, 4
PLUGINS_SETTING = "cmake.define.MOE_PLUGINS"


def _named_plugins(settings: Settings | None) -> list[str]:
    """None are named if the build is to take whatever it can. "all" makes a missing toolchain an error instead."""
    setting = (settings or {}).get(PLUGINS_SETTING, os.environ.get("MOE_PLUGINS", ""))
    names = setting if isinstance(setting, list) else [name for name in setting.split(";") if name]
    if names != ["all"]:
        return names
    return sorted({path.parent.name for path in Path("plugins").glob("*/CMakeLists.txt")} - {"common"})


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _installed_nvcc() -> str | None:
    """CUDACXX is the user's own choice, so it is not judged here."""
    if os.environ.get("CUDACXX"):
        return os.environ["CUDACXX"]
    for folders in None, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"):
        if nvcc := shutil.which("nvcc", path=folders):
            text = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
            release = re.search(r"release (\d+)\.(\d+)", text)
            if release and (int(release[1]), int(release[2])) >= OLDEST_NVCC:
                return nvcc
    return None


def cuda_requirements(settings: Settings | None) -> list[str]:
    named, nvcc = _named_plugins(settings), _installed_nvcc()
    wanted = any(name.startswith(("cuda_", "cutlass_")) for name in named) if named else nvcc or _has_driver()
    if not wanted:
        return []
    return ([] if nvcc else NVCC) + ([CUTLASS] if not named or "cutlass_fp4" in named else [])


def _installed_path(requirement: str, path: str) -> Path | None:
    """A requirement may be missing, as under --no-build-isolation. CMake then says what it leaves out."""
    try:
        found = Path(str(importlib.metadata.distribution(requirement.partition("==")[0]).locate_file(path)))
    except importlib.metadata.PackageNotFoundError:
        return None
    return found if found.exists() else None


def _complete_toolkit(home: Path) -> None:
    """The wheels lack two links that nvcc and CMake expect of a toolkit."""
    for link, target in (home / "lib64", "lib"), (home / "lib" / "libcudart.so", "libcudart.so.13"):
        if not link.exists():
            link.symlink_to(target)


def set_up(settings: Settings | None) -> Settings:
    """Shows CMake the way to the requirements, by the environment and by the settings that it returns."""
    required, ours = cuda_requirements(settings), dict(settings or {})
    ours[PLUGINS_SETTING] = ";".join(_named_plugins(settings))
    if NVCC[0] in required and (home := _installed_path(NVCC[0], "nvidia/cu13")):
        _complete_toolkit(home)
        os.environ["CUDACXX"] = str(home / "bin" / "nvcc")
    elif nvcc := _installed_nvcc():
        os.environ["CUDACXX"] = nvcc
    if CUTLASS in required and (include := _installed_path(CUTLASS, "cutlass_library/source/include")):
        ours.setdefault("cmake.define.MOE_CUTLASS_INCLUDE", str(include))
    return ours


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *cuda_requirements(config_settings)]


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *cuda_requirements(config_settings)]


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return str(build.build_wheel(wheel_directory, set_up(config_settings), metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return str(build.build_editable(wheel_directory, set_up(config_settings), metadata_directory))
