"""An MoE layer: building it from the host's weights, running it and changing it."""

from __future__ import annotations

import array
import operator
import typing
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Final, Literal, TypeVar, Unpack

from . import _native
from ._description import (
    EXPERT_ROLES,
    ROUTER_ROLES,
    Activation,
    Experts,
    Function,
    Matrices,
    Role,
    Router,
    Routing,
    SharedExpert,
    layer_config,
    layer_matrices,
    num_experts,
    router_matrices,
    singles,
)
from ._errors import ArgumentError
from ._matrix import Weights
from ._memory import choose_stream
from ._options import Options, translate
from ._plan import Plan, probed
from ._prepared import ALL, ROUTER, Prepared
from ._slots import SlotArray
from ._tensor import Tensor, to_list

_Output = TypeVar("_Output", bound=Tensor)

# In the order of moe_scale_layout.
ScaleLayout = Literal["by_row", "transposed", "transposed_padded", "packed", "128x4", "8x4"]
_LAYOUTS = {None: -1} | {name: index for index, name in enumerate(typing.get_args(ScaleLayout))}


def _quantized_input(
    codes: Tensor | None, scales: Tensor | None, layout: ScaleLayout | None, global_scale: float | None
) -> tuple[object, ...]:
    if codes is None or scales is None:
        raise ArgumentError("a quantized input needs both input_codes and input_scales")
    if layout not in _LAYOUTS:
        raise ArgumentError(f"input_scale_layout is {layout!r}; it must be one of {', '.join(map(str, _LAYOUTS))}")
    if global_scale == 0:
        raise ArgumentError("input_global_scale is 0; it must be positive")
    return codes, scales, _LAYOUTS[layout], global_scale or 0


class Layer(Prepared):
    """An MoE layer whose weights are packed on a device. Threads may share it.

    It comes from `Checkpoint.load` or `Layer.from_weights`. Only one that is made with `mutable=True` can change. A
    change is made in place, so a captured graph stays right. It comes after the work that is queued on `stream`, which
    is by default PyTorch's current one, and blocks until it is complete. Bad input leaves the layer as it was.
    """

    def __init__(self, planned: _native._Planned, matrices: Matrices, options: Options, /) -> None:
        super().__init__(planned, matrices, options)
        self.hidden_size: Final = planned[3]
        self.num_experts: Final = planned[5]
        self.num_ids: Final = planned[6]
        """The length of the map from id to expert; 0 if there is none."""
        self.top_k: Final = planned[7]
        self.sum_size: Final = planned[9]
        """The width of what `sum` gives; 0 if the layer has no `sum_norm`."""
        self._reload: Callable[[Options], Layer] | None = None
        """Loads it from its checkpoint again, with these options changed."""

    @staticmethod
    def from_weights(
        gate: Experts | None,
        up: Experts,
        down: Experts,
        *,
        top_k: int,
        activation: Activation | Function = "silu",
        tp: tuple[int, int] = (0, 1),
        ep: tuple[int, int] = (0, 1),
        router: Router | None = None,
        routing: Routing | None = None,
        shared: SharedExpert | None = None,
        shared_activation: Activation | Function | None = None,
        latent: tuple[Weights, Weights] | None = None,
        weight_on_input: bool = False,
        input_norm: Tensor | None = None,
        input_norm_epsilon: float | None = None,
        sum_norm: Tensor | None = None,
        sum_norm_epsilon: float | None = None,
        num_identity_experts: int = 0,
        **options: Unpack[Options],
    ) -> Layer:
        """Packs the host's weights, and keeps no reference to them. Each is a Matrix or a plain tensor. Those of the
        routed experts are stacks of [experts, outputs, inputs], or lists.

        An expert is down @ (activation(gate @ x) * (up @ x)), or without a gate down @ activation(up @ x). `latent` is
        the projections into and out of a narrower width for the routed experts. With `weight_on_input`, a routing
        weight multiplies its expert's input rather than its output. `input_norm` is the weight of an RMS norm that the
        layer starts with; the router reads the norm's result without that weight. `sum_norm` is that of one on the
        routed experts' sum at the latent width, or else on the whole output. The ids after the experts' own pick the
        `num_identity_experts`, which return their input.
        """
        matrices = layer_matrices(gate, up, down, router, shared, latent, input_norm, sum_norm)
        config = layer_config(
            matrices,
            top_k,
            activation,
            routing,
            shared_activation,
            weight_on_input,
            input_norm_epsilon,
            sum_norm_epsilon,
            num_identity_experts,
        )
        return Layer(_native.plan_layer(config, translate(options, tp, ep)), matrices, options)

    @staticmethod
    def probe(
        gate: Experts | None,
        up: Experts,
        down: Experts,
        *,
        top_k: int,
        activation: Activation | Function = "silu",
        tp: tuple[int, int] = (0, 1),
        ep: tuple[int, int] = (0, 1),
        router: Router | None = None,
        routing: Routing | None = None,
        shared: SharedExpert | None = None,
        shared_activation: Activation | Function | None = None,
        latent: tuple[Weights, Weights] | None = None,
        weight_on_input: bool = False,
        input_norm: Tensor | None = None,
        input_norm_epsilon: float | None = None,
        sum_norm: Tensor | None = None,
        sum_norm_epsilon: float | None = None,
        num_identity_experts: int = 0,
        **options: Unpack[Options],
    ) -> Plan:
        """What `from_weights` would do. It reads no weight, so `Matrix.empty` and PyTorch's meta tensors serve, and
        `device` may also be an architecture, such as "sm_90"."""
        matrices = layer_matrices(gate, up, down, router, shared, latent, input_norm, sum_norm)
        config = layer_config(
            matrices,
            top_k,
            activation,
            routing,
            shared_activation,
            weight_on_input,
            input_norm_epsilon,
            sum_norm_epsilon,
            num_identity_experts,
        )
        return probed(_native.plan_layer(config, translate(options, tp, ep, probing=True)))

    def run(
        self,
        input: Tensor | None,
        output: _Output,
        *,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        logits: Tensor | None = None,
        stream: int | None = None,
        workspace: Tensor | None = None,
        input_codes: Tensor | None = None,
        input_scales: Tensor | None = None,
        input_scale_layout: ScaleLayout | None = None,
        input_global_scale: float | None = None,
        token_ids: Tensor | None = None,
        sums: Tensor | None = None,
    ) -> _Output:
        """Fills and returns `output`, which may be `input`. Both are contiguous, [..., hidden_size], and never copied.

        Routing comes from `expert_ids` (int32) and `expert_weights` (f32), each [..., top_k]; or from `logits` (f32,
        [..., num_ids or num_experts]); or else from the layer's router. A router with a token table needs
        `token_ids` (int32, one for each token), and one with image tokens tells those by them.

        On a GPU this only queues work. With PyTorch's tensors, it uses PyTorch's current stream and allocator. Others
        run on the default stream or on the handle `stream`, and need a `workspace` of `workspace_bytes`.

        With the option `input_codes`, the routed experts may read `input_codes` and `input_scales` instead, quantized
        as their matrices declare. `input` may then be None if nothing else reads it.

        A layer that is split over ranks and has a `sum_norm` needs `sums`, the total of what `sum` gave on every rank.
        """
        if output is None:
            raise TypeError("output must be a DLPack tensor, not None")
        tensors = input, output, expert_ids, expert_weights, logits, workspace, token_ids
        if input_codes is None and input_scales is None and input_scale_layout is None and input_global_scale is None:
            _native.run(self._native, stream, *tensors, *(() if sums is None else (sums,)))
        elif sums is not None:
            raise ArgumentError("with sums the experts do not run, so nothing would read input_codes")
        else:
            quantized = _quantized_input(input_codes, input_scales, input_scale_layout, input_global_scale)
            _native.run(self._native, stream, *tensors, *quantized)
        return output

    def sum(
        self,
        input: Tensor,
        sums: _Output,
        *,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        logits: Tensor | None = None,
        stream: int | None = None,
        workspace: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> _Output:
        """Runs the layer as far as its `sum_norm`, and fills and returns `sums`, [..., sum_size]."""
        _native.run(self._native, stream, input, None, expert_ids, expert_weights, logits, workspace, token_ids, sums)
        return sums

    def route(
        self,
        input: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        logits: Tensor | None = None,
        stream: int | None = None,
        workspace: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> None:
        """Runs the router alone, and fills `expert_ids` and `expert_weights`. The rest is as for `run`."""
        _native.run(self._native, stream, input, None, expert_ids, expert_weights, logits, workspace, token_ids)

    def set_expert(
        self, index: int, gate: Weights | None, up: Weights, down: Weights, *, stream: int | None = None
    ) -> None:
        """Replaces a routed expert of this rank. A Matrix has the format of the one that it replaces, and a plain
        tensor is rounded to that format."""
        self._require_mutable()
        if not 0 <= operator.index(index) < self.num_experts:
            raise ArgumentError(f"index is {index}; the layer has the experts 0 to {self.num_experts - 1}")
        matrices = singles({Role.GATE: gate, Role.UP: up, Role.DOWN: down})
        self._set(operator.index(index), EXPERT_ROLES, matrices, stream)

    def set_router(
        self,
        weight: Weights | Router | None,
        bias: Tensor | None = None,
        choice_bias: Tensor | None = None,
        *,
        shared_weight: Weights | None = None,
        input_norm: Tensor | None = None,
        stream: int | None = None,
    ) -> None:
        """Replaces the router's weights, the `weight` of a gated shared expert, and the input norm's. Give all that the
        layer has. The first argument is the router's matrix, a whole Router, or None if the layer has no router."""
        self._require_mutable()
        matrices = singles({Role.SHARED_WEIGHT: shared_weight, Role.INPUT_NORM: input_norm})
        if (weight is None or isinstance(weight, Router)) and not (bias is None and choice_bias is None):
            raise ArgumentError("bias and choice_bias go with the router's matrix, and not with a Router or None")
        if weight is not None:
            matrices |= router_matrices(weight if isinstance(weight, Router) else Router(weight, bias, choice_bias))
        self._set(ROUTER, ROUTER_ROLES, matrices, stream)

    def set_weights(
        self,
        gate: Experts | None,
        up: Experts,
        down: Experts,
        *,
        router: Router | None = None,
        shared: SharedExpert | None = None,
        latent: tuple[Weights, Weights] | None = None,
        input_norm: Tensor | None = None,
        sum_norm: Tensor | None = None,
        stream: int | None = None,
    ) -> None:
        """Replaces every matrix. Give all that the layer has."""
        self._require_mutable()
        matrices = layer_matrices(gate, up, down, router, shared, latent, input_norm, sum_norm)
        if (given := num_experts(matrices[Role.UP])) != self.num_experts:
            raise ArgumentError(f"up has {given} experts, but the layer has {self.num_experts}")
        self._set(ALL, Role, matrices, stream)

    def set_expert_map(self, map: Iterable[int] | Tensor, *, stream: int | None = None) -> None:
        """map[id] is the expert that an id picks, or -1 to skip it. It has `num_ids` integers, on any device."""
        self._require_mutable()
        if not self.num_ids:
            raise ArgumentError("the layer has no map, since it was made with num_ids=0")
        if isinstance(map, Set):
            raise TypeError("map is a set, which has no order; it must be a sequence, a mapping or a tensor")
        if isinstance(map, Mapping) and map.keys() != set(range(self.num_ids)):
            raise ArgumentError(f"map's keys must be the ids 0 to {self.num_ids - 1}")
        experts = [map[id] for id in range(self.num_ids)] if isinstance(map, Mapping) else list(to_list(map))
        if len(experts) != self.num_ids:
            raise ArgumentError(f"map has {len(experts)} ids, but the layer's num_ids is {self.num_ids}")
        for id, expert in enumerate(experts):
            if isinstance(expert, bool) or not hasattr(expert, "__index__") or not -1 <= expert < self.num_experts:
                raise ArgumentError(f"map[{id}] is {expert!r}; it must be an integer from -1 to {self.num_experts - 1}")
        _native.set_expert_map(self._native, array.array("i", experts), choose_stream(self.device, stream))

    def slot_arrays(self, part: int = 0) -> list[SlotArray]:
        """The arrays that hold the packed experts of `plan.parts[part]`. Its routed experts are their first rows."""
        self._require_mutable()
        if self.expert_cache:
            raise ArgumentError("a layer with an expert cache has no slots of its own; use set_expert")
        if not 0 <= part < len(self.plan.parts):
            raise ArgumentError(f"part is {part}; the layer has the parts 0 to {len(self.plan.parts) - 1}")
        arrays = _native.slot_shapes(self._native, part)
        return [SlotArray(self._native, part, index, *each) for index, each in enumerate(arrays)]

    def __repr__(self) -> str:
        return self._show("hidden_size", "num_experts", "top_k")
