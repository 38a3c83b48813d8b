"""Which backends there are, and which of them would run each part of a layer."""

from __future__ import annotations

from dataclasses import dataclass

from . import _native
from ._errors import ArgumentError

# In the order of moe_part_kind.
_KINDS = ("experts", "shared", "router", "latent_in", "latent_out", "linear", "", "sum_norm", "identity_experts")


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    platform: str | None
    path: str | None
    """None if it is not installed."""
    refusal: str | None
    """Why it did not load; None if it did."""


def backends() -> list[Backend]:
    """The plugins that were found, by platform and then by priority."""
    return [
        Backend(name=name, platform=platform, path=path, refusal=refusal)
        for name, platform, path, refusal in _native.backends()
    ]


@dataclass(frozen=True, kw_only=True)
class Part:
    kind: str
    """One of experts, shared, router, latent_in, latent_out, sum_norm, identity_experts and linear."""
    backend: str | None
    """None if all refused."""
    num_experts: int
    """The routed experts of this bank, on this rank."""
    intermediate_size: int
    quantizes_inputs: bool
    verdicts: dict[str, str | None]
    """By priority, each backend and why it refused; None if it accepts."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is settled before any weight is read. Bytes are those of this rank."""

    backend: str | None
    """Of the routed experts, or of a linear op. None with a refusal."""
    refusal: str | None
    """Why the layer cannot run, and what would work; None if it can."""
    stored_bytes: int
    resident_bytes: int
    """The device memory that the layer holds."""
    peak_bytes: int
    """The most that it holds while it is prepared."""
    shared_expert_fused: bool
    parts: tuple[Part, ...]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_native"}


def describe(planned: _native._Planned) -> Plan:
    refusal, stored_bytes, resident_bytes, peak_bytes, fused, listed = planned[1]
    parts = tuple(
        Part(
            kind=_KINDS[kind],
            backend=backend,
            num_experts=experts,
            intermediate_size=width,
            quantizes_inputs=bool(quantizes),
            verdicts=dict(verdicts),
        )
        for kind, backend, experts, width, quantizes, verdicts in listed
    )
    return Plan(
        backend=None if refusal else parts[0].backend,
        refusal=refusal,
        stored_bytes=stored_bytes,
        resident_bytes=resident_bytes,
        peak_bytes=peak_bytes,
        shared_expert_fused=bool(fused),
        parts=parts,
    )


def probed(planned: _native._Planned) -> Plan:
    """A description that keeps the library's plan, by which an expert cache can be sized."""
    plan = describe(planned)
    vars(plan)["_native"] = planned[0]
    return plan


def native_plan(plan: Plan) -> _native.Plan:
    native: _native.Plan | None = getattr(plan, "_native", None)
    if native is None:
        raise ArgumentError("an expert cache's layers must be a number, or results of Layer.probe or Checkpoint.probe")
    return native
