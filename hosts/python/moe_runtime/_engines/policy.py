"""When a layer is taken from an engine, and how the user is told."""

import collections
import hashlib
import logging
import re
from collections.abc import Callable

import torch

from .. import Error, Plan, UnsupportedError, __version__
from .settings import asked_for, forced_backend

# The GPUs on which a whole engine was measured to gain. Their architecture is not enough: an H20 has it too, with a
# seventh of the arithmetic.
_MEASURED_GPUS = re.compile(r"\bH[12]00\b")


class Declined(Exception):
    """The layer stays with the engine. The text says why, and what to do if anything can be done."""


def check_device(device: torch.device) -> None:
    if asked_for():
        return
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
    if not _MEASURED_GPUS.search(name):
        backend = "cpu" if device.type == "cpu" else "hip_mxfp4" if torch.version.hip else "cuda_marlin"
        raise Declined(f"no gain has been measured on {name}; set MOE_BACKEND={backend} to try it")


def accepted(probe: Callable[[], Plan], *, binding: bool = False) -> Plan:
    """The plan, if it is worth running. With `binding`, the refusal of a forced backend is an error."""
    try:
        plan = probe()
        refusal = plan.refusal
    except Error as error:
        refusal = str(error)
    if refusal is not None:
        if binding and forced_backend():
            raise UnsupportedError(f"MOE_BACKEND={forced_backend()} cannot run this model's experts: {refusal}")
        raise Declined(f"{' '.join(refusal.split())} (`moe backends` lists the plugins that are installed)")
    if forced_backend() != "reference" and any(part.backend == "reference" for part in plan.parts):
        raise Declined(
            "only the slow reference backend accepts it (`moe backends` lists the plugins that are installed)"
        )
    return plan


def check_gain(plan: Plan, inputs: str | None) -> None:
    """For a long prompt, an engine's FP8 products are faster than 16-bit ones."""
    if not asked_for() and (inputs or "").startswith("fp8") and not plan.parts[0].quantizes_inputs:
        why = plan.parts[0].verdicts.get("cuda_fp8") or "it is not installed"
        raise Declined(f"cuda_fp8 does not take them ({why}); set MOE_BACKEND={plan.backend} to try that instead")


class Report:
    """What was taken from one model and what was left, for a line of log each."""

    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self._engine, self._logger = engine, logger
        self._taken: dict[str, list[str]] = collections.defaultdict(list)
        self._left: collections.Counter[str] = collections.Counter()

    def took(self, layer: str, what: str) -> None:
        """`what` reads on from a count, as in "48 MoE layers (...)"."""
        self._taken[what].append(layer)

    def left(self, reason: Declined) -> None:
        self._left[str(reason)] += 1

    def digest(self) -> str:
        """Differs wherever the model's traced graph may, for the key of an engine's compile cache."""
        return hashlib.sha256(repr((__version__, sorted(self._taken.items()))).encode()).hexdigest()

    def log(self, *more: str) -> None:
        if self._taken:
            taken = "; ".join([*(f"{len(layers)} {what}" for what, layers in self._taken.items()), *more])
            self._logger.info("moe-runtime %s runs %s", __version__, taken)
        for reason, count in self._left.items():
            self._logger.warning("moe-runtime leaves %d MoE layers to %s: %s", count, self._engine, reason)
