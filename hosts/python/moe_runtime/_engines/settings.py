"""What a plugin checks in every process of an engine, and so without importing PyTorch."""

import importlib.metadata
import logging
import os
from collections.abc import Sequence

from .. import UnsupportedError


def cache_size() -> str:
    """Empty if no expert cache is asked for."""
    return os.environ.get("MOE_EXPERT_CACHE", "")


def forced_backend() -> str:
    return os.environ.get("MOE_BACKEND", "")


def asked_for() -> bool:
    """Whether the user wants us even where no gain has been measured."""
    return bool(forced_backend() or cache_size())


def cache_refusal(why: object) -> UnsupportedError:
    """A model may not fit without its cache, so the layers are never left to the engine instead."""
    return UnsupportedError(f"moe-runtime cannot follow MOE_EXPERT_CACHE={cache_size()}: {why}")


def knows_release(engine: str, releases: Sequence[str], logger: logging.Logger) -> bool:
    version = importlib.metadata.version(engine.lower())
    if ".".join(version.split(".")[:2]) in releases:
        return True
    why = f"it knows {engine} {' and '.join(releases)}, and this is {version}"
    why += "; upgrade moe-runtime, or install a release that it knows"
    if cache_size():
        raise cache_refusal(why)
    logger.warning("moe-runtime leaves MoE layers to %s: %s", engine, why)
    return False
