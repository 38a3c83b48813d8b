"""An MoE layer inside an engine, whose weights arrive a module at a time, and may arrive again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .. import Activation, ExpertCache, Layer, Matrix, Options, Plan, Router, Routing, SharedExpert, UnsupportedError
from ..torch import MoE

Piece = Literal["gate_up", "down", "shared_gate_up", "shared_down"]
Pieces = dict[Piece, Matrix]


@dataclass(frozen=True, kw_only=True)
class Experts:
    """What the routed experts compute. The engine has sharded them, so they are described as a layer of one rank."""

    top_k: int
    activation: Activation
    gated: bool = True
    interleaved: bool = False
    """The rows of gate and up alternate."""
    weight_on_input: bool = False
    expert_map: Sequence[int] | None = None
    """For each id, its expert on this rank or -1. None if they are all here, which is faster."""


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """What is taken besides the experts. The small tensors stay the engine's, and are read when they are needed."""

    routing: Routing
    router: Callable[[], tuple[Tensor, Tensor | None, Tensor | None]]
    """Its weight, its bias and its choice bias."""
    shared: bool = False
    shared_weight: Callable[[], Tensor | None] = lambda: None


class Block:
    def __init__(self, name: str, experts: Experts, options: Options) -> None:
        self.name, self.experts = name, experts
        self.fusion: Fusion | None = None
        """It may be set until the first piece is offered."""
        self.cache: ExpertCache | None = None
        """So may this."""
        self.layer: Layer | None = None
        self.runs = 0
        """Calls from Python: a graph counts when it is captured."""
        self._options: Options = {**options, "mutable": True, "num_ids": len(experts.expert_map or ())}
        self._pending: Pieces = {}

    def probe(self, pieces: Pieces, fusion: Fusion | None = None) -> Plan:
        return Layer.probe(**self._weights(pieces, fusion), **self._settings(fusion))

    def offer(self, pieces: Pieces) -> None:
        """Keeps the pieces until all are here, and then packs them: in place, if there is a layer already."""
        self._pending |= pieces
        if len(self._pending) < (4 if self.fusion and self.fusion.shared else 2):
            return
        pieces, self._pending = self._pending, {}
        if self.layer is None:
            weights, settings = self._weights(pieces, self.fusion), self._settings(self.fusion)
            self.layer = Layer.from_weights(**weights, **settings, expert_cache=self.cache)
            self._module = MoE(self.layer)
        else:
            self.layer.set_weights(**self._weights(pieces, self.fusion, reloading=True))
        # Sleep may have discarded the map with the weights.
        if self.experts.expert_map is not None:
            self.layer.set_expert_map(self.experts.expert_map)

    def finish_reload(self) -> None:
        """To be called when a reload has delivered all that it will, and the engine's tensors are back in place."""
        if self.layer is None:
            return
        pieces, self._pending = self._pending, {}
        if pieces.keys() - {"gate_up", "down"}:
            raise UnsupportedError(
                f"{self.name}: the shared expert is packed with the routed experts, and a reload must bring all of them"
            )
        if pieces:
            gate, up = self._split(pieces["gate_up"])
            for e in range(up.shape[0]):
                self.layer.set_expert(e, None if gate is None else gate[e], up[e], pieces["down"][e])
        if self.fusion:
            self.layer.set_router(*self.fusion.router(), shared_weight=self.fusion.shared_weight())

    def run(self, input: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        self.runs += 1
        return self._module.forward(input, ids, weights)

    def slots(self) -> list[Tensor]:
        """The packed routed experts as live arrays of [experts, bytes], whose rows a load balancer may move."""
        assert self.layer is not None
        count = self.layer.plan.parts[0].num_experts
        return [torch.from_dlpack(array)[:count] for array in self.layer.slot_arrays()]

    def _split(self, gate_up: Matrix) -> tuple[Matrix | None, Matrix]:
        return gate_up.split(interleaved=self.experts.interleaved) if self.experts.gated else (None, gate_up)

    def _weights(self, pieces: Pieces, fusion: Fusion | None, *, reloading: bool = False) -> dict[str, Any]:
        # In the midst of a reload the engine's own tensors may be anywhere. finish_reload replaces these zeros.
        def settled(tensor: Any) -> Any:
            return (
                torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
                if reloading and tensor is not None
                else tensor
            )

        gate, up = self._split(pieces["gate_up"])
        weights: dict[str, Any] = {"gate": gate, "up": up, "down": pieces["down"]}
        if fusion:
            weights["router"] = Router(*map(settled, fusion.router()))
        if fusion and fusion.shared:
            gate, up = pieces["shared_gate_up"].split()
            weights["shared"] = SharedExpert(gate, up, pieces["shared_down"], settled(fusion.shared_weight()))
        return weights

    def _settings(self, fusion: Fusion | None) -> dict[str, Any]:
        experts = self.experts
        settings = {
            "top_k": experts.top_k,
            "activation": experts.activation,
            "weight_on_input": experts.weight_on_input,
        }
        return {**settings, **({"routing": fusion.routing} if fusion else {}), **self._options}
