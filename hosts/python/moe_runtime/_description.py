"""What a host says of a layer that it builds from its own weights, and the config that follows from that."""

from __future__ import annotations

import copy
import enum
import operator
import typing
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ._arrays import Array, Given
from ._errors import ArgumentError
from ._format import BF16, F16, FLOATS, INT32, INT64, UNPACKED, Format
from ._matrix import Weights, stored_of
from ._stored import Stored
from ._tensor import Tensor

# In the order of moe_function and moe_scoring.
Function = Literal["silu", "gelu", "gelu_tanh", "relu2", "situ"]
Scoring = Literal["softmax", "sigmoid", "sparsemixer", "sqrt_softplus"]

Experts = Weights | Sequence[Weights]
"""A stack, or a matrix for each expert."""

# The flags of moe/config.h.
LAYER_BIAS, _WEIGHT_ON_INPUT, _NORMALIZE_INPUT, _NORMALIZE_SUM = 1, 2, 1 << 11, 1 << 12
_UNGATED, _LIMIT_AFTER = 1, 2
_NORMALIZE, _LOGIT_BIAS, _CHOICE_BIAS, _INPUT_SCALES, _EXPERT_SCALES, _CHOOSE_BY_LOGIT = 1, 2, 4, 8, 16, 32
_SHARED_GATED, _SHARED_BIAS = 1, 2
_LATENT_BIAS = 1


def _index_in(name: str, value: str, literal: Any) -> int:
    choices = typing.get_args(literal)
    if value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return choices.index(value)


def count(name: str, value: int) -> int:
    """Refuses what would wrap around in 32 bits. The library has the real limits."""
    if not 0 <= operator.index(value) < 2**31:
        raise ArgumentError(f"{name} is {value}, which is out of range")
    return operator.index(value)


@dataclass(frozen=True)
class Activation:
    """function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), or function(min(up, limit)) with no gate.

    `alpha` makes silu v * sigmoid(alpha * v). gpt-oss has Activation("silu", 1.702, 7, 1). With `limit_after`, the
    limit is on silu's result rather than on the gate. situ is cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap),
    where cap(v, c) is c * tanh(v / c), or v if c is None.
    """

    function: Function = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    _: KW_ONLY
    limit_after: bool = False
    gate_cap: float | None = None
    up_cap: float | None = None


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits become experts and weights. The fields are those of moe_router, in moe/config.h."""

    scoring: Scoring = "softmax"
    normalize: bool = False
    scaling: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    norm_epsilon: float = 0.0
    norm_min: float = 0.0
    jitter: float = 0.0
    logit_scaling: float = 1.0
    first_image_token: int = 0
    num_image_tokens: int = 0
    logit_cap: float = 0.0
    choose_by_logit: bool = False


@dataclass(frozen=True, eq=False)
class Router:
    """A router's weights. `bias` is added to the logits; `choice_bias` to the scores, but only to choose by.

    `input_scales` multiplies the router's input, and `expert_scales` the routing weights. A `token_table` of
    [vocabulary, top_k], in int32 or int64, gives each token its experts. Image tokens choose by `image_bias`.
    """

    weight: Weights
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    _: KW_ONLY
    input_scales: Tensor | None = None
    expert_scales: Tensor | None = None
    token_table: Tensor | None = None
    image_bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """An expert that every token picks. With a `weight` of [hidden_size], it counts sigmoid(weight @ x) times."""

    gate: Weights | None
    up: Weights
    down: Weights
    weight: Weights | None = None


class Role(enum.IntEnum):
    """moe_role."""

    GATE = 0
    UP = 1
    DOWN = 2
    SHARED_GATE = 3
    SHARED_UP = 4
    SHARED_DOWN = 5
    SHARED_WEIGHT = 6
    ROUTER = 7
    CHOICE_BIAS = 8
    LATENT_IN = 9
    LATENT_OUT = 10
    LINEAR = 11
    INPUT_SCALES = 12
    EXPERT_SCALES = 13
    INPUT_NORM = 14
    IMAGE_BIAS = 15
    TOKEN_TABLE = 16
    SUM_NORM = 17

    @property
    def label(self) -> str:
        return "weight" if self is Role.LINEAR else self.name.lower()


EXPERT_ROLES = (Role.GATE, Role.UP, Role.DOWN)
_VECTORS = Role.SHARED_WEIGHT, Role.CHOICE_BIAS, Role.INPUT_SCALES, Role.EXPERT_SCALES, Role.INPUT_NORM, Role.IMAGE_BIAS
ROUTER_ROLES = (Role.ROUTER, Role.TOKEN_TABLE, *_VECTORS)

Matrices = dict[Role, list[Stored]]
"""A role has one matrix or one stack, or else a matrix for each expert."""


# ---- Matrices by role ----


def _single(name: str, weights: Weights, vector: bool = False) -> Stored:
    stored = stored_of(name, weights, vector)
    if len(stored.shape) != 2:
        raise ArgumentError(f"{name} must be one matrix, [outputs, inputs], but has shape {list(stored.shape)}")
    return stored


def singles(given: dict[Role, Weights | None]) -> Matrices:
    return {
        role: [_single(role.label, one, role in (*_VECTORS, Role.SUM_NORM))]
        for role, one in given.items()
        if one is not None
    }


def _token_table(tensor: Tensor) -> Stored:
    given = Given.of("token_table", tensor)
    given.require_type(("int32", "int64"))
    if len(given.shape) != 2:
        raise ArgumentError(f"token_table must be [vocabulary, top_k], but has shape {list(given.shape)}")
    codes = Array(given, INT32 if given.dtype == "int32" else INT64, UNPACKED, (None, 0, 1))
    return Stored(None, given.shape[0], given.shape[1], Format(0), codes)


def router_matrices(router: Router) -> Matrices:
    matrices = singles({Role.CHOICE_BIAS: router.choice_bias, Role.IMAGE_BIAS: router.image_bias})
    matrices |= singles({Role.INPUT_SCALES: router.input_scales, Role.EXPERT_SCALES: router.expert_scales})
    if router.token_table is not None:
        matrices[Role.TOKEN_TABLE] = [_token_table(router.token_table)]
    stored = _single("router", router.weight)
    if router.bias is not None:
        if stored.bias or stored.experts or stored.half is not None:
            raise ArgumentError("the router's Matrix is a part of another or has a bias: give the bias there alone")
        stored = copy.copy(stored)
        stored.add_bias(router.bias)
    return matrices | {Role.ROUTER: [stored]}


def _experts(name: str, experts: Experts) -> list[Stored]:
    if isinstance(experts, Sequence):
        if not experts:
            raise ArgumentError(f"{name} has no experts")
        return [_single(f"{name}[{index}]", one) for index, one in enumerate(experts)]
    stored = stored_of(name, experts)
    if len(stored.shape) != 3:
        raise ArgumentError(f"{name} must be [experts, outputs, inputs], but has shape {list(stored.shape)}")
    return [stored]


def num_experts(matrices: list[Stored]) -> int:
    shape = matrices[0].shape
    return shape[0] if len(shape) == 3 else len(matrices)


def layer_matrices(
    gate: Experts | None,
    up: Experts,
    down: Experts,
    router: Router | None,
    shared: SharedExpert | None,
    latent: tuple[Weights, Weights] | None,
    input_norm: Tensor | None,
    sum_norm: Tensor | None,
) -> Matrices:
    matrices = {Role.UP: _experts("up", up), Role.DOWN: _experts("down", down)}
    if gate is not None:
        matrices[Role.GATE] = _experts("gate", gate)
    experts = num_experts(matrices[Role.UP])
    for role, given in matrices.items():
        if num_experts(given) != experts:
            raise ArgumentError(f"{role.label} has {num_experts(given)} experts, but up has {experts}")
    if router is not None:
        if not isinstance(router, Router):
            raise TypeError(f"router must be a Router, not {type(router).__name__}")
        matrices |= router_matrices(router)
    if shared is not None:
        if not isinstance(shared, SharedExpert):
            raise TypeError(f"shared must be a SharedExpert, not {type(shared).__name__}")
        matrices[Role.SHARED_UP] = [_single("shared_up", shared.up)]
        matrices[Role.SHARED_DOWN] = [_single("shared_down", shared.down)]
        matrices |= singles({Role.SHARED_GATE: shared.gate, Role.SHARED_WEIGHT: shared.weight})
    if latent is not None:
        narrowing, widening = latent
        matrices[Role.LATENT_IN] = [_single("latent_in", narrowing)]
        matrices[Role.LATENT_OUT] = [_single("latent_out", widening)]
    return matrices | singles({Role.INPUT_NORM: input_norm, Role.SUM_NORM: sum_norm})


# ---- Configs, as plan.c reads them. There, 0 means a field's default, so a caller's own 0 is refused. ----


def default_dtype(format: Format) -> int:
    if format.element in FLOATS.values():
        return format.element
    return F16 if format.scale_type == F16 else BF16


def _activation(given: Activation | Function, gated: bool) -> tuple[Any, ...]:
    activation = given if isinstance(given, Activation) else Activation(given)
    if activation.alpha == 0 or activation.limit == 0:
        raise ArgumentError("an activation's alpha and limit must be positive; a limit of None means no clamps")
    function = _index_in("activation", activation.function, Function)
    caps = activation.gate_cap, activation.up_cap
    if 0 in caps:
        raise ArgumentError("an activation's gate_cap and up_cap must be positive; None means no cap")
    flags = (0 if gated else _UNGATED) | (_LIMIT_AFTER if activation.limit_after else 0)
    return function, flags, activation.alpha, activation.limit or 0, activation.up_offset, *(cap or 0 for cap in caps)


def _has_bias(matrices: Matrices, *roles: Role) -> bool:
    return any(matrices[role][0].bias for role in roles if role in matrices)


def _formats(matrices: Matrices, gate: Role, up: Role, down: Role) -> list[tuple[Format, ...]]:
    """One if the experts are alike, or else one for each."""
    columns = [matrices.get(gate, matrices[up]), matrices[up], matrices[down]]
    rows = [tuple(column[i % len(column)].format for column in columns) for i in range(max(map(len, columns)))]
    return rows if len(set(rows)) > 1 else rows[:1]


def _router(matrices: Matrices, routing: Routing | None) -> tuple[Any, ...] | None:
    if Role.ROUTER not in matrices:
        if routing is not None:
            raise ArgumentError("routing is given, but there is no router")
        return None
    routing = routing or Routing()
    if routing.scaling == 0 or routing.logit_scaling == 0:
        raise ArgumentError(f"the routing's {'scaling' if routing.scaling == 0 else 'logit_scaling'} is 0")
    if (Role.IMAGE_BIAS in matrices) != (routing.num_image_tokens != 0):
        raise ArgumentError("the router's image_bias and the routing's num_image_tokens must be given together")
    return (
        _index_in("scoring", routing.scoring, Scoring),
        (_NORMALIZE if routing.normalize else 0)
        | (_LOGIT_BIAS if _has_bias(matrices, Role.ROUTER) else 0)
        | (_CHOICE_BIAS if Role.CHOICE_BIAS in matrices else 0)
        | (_INPUT_SCALES if Role.INPUT_SCALES in matrices else 0)
        | (_EXPERT_SCALES if Role.EXPERT_SCALES in matrices else 0)
        | (_CHOOSE_BY_LOGIT if routing.choose_by_logit else 0),
        count("num_groups", routing.num_groups),
        count("top_groups", routing.top_groups),
        count("group_top", routing.group_top),
        routing.scaling,
        routing.norm_epsilon,
        routing.norm_min,
        routing.jitter,
        matrices[Role.ROUTER][0].format,
        routing.logit_scaling,
        matrices[Role.TOKEN_TABLE][0].rows if Role.TOKEN_TABLE in matrices else 0,
        count("first_image_token", routing.first_image_token),
        count("num_image_tokens", routing.num_image_tokens),
        routing.logit_cap,
    )


def _shared(matrices: Matrices, activation: Activation | Function) -> tuple[Any, ...] | None:
    if Role.SHARED_UP not in matrices:
        return None
    roles = Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN
    return (
        (_SHARED_GATED if Role.SHARED_WEIGHT in matrices else 0) | (_SHARED_BIAS if _has_bias(matrices, *roles) else 0),
        matrices[Role.SHARED_UP][0].rows,
        _activation(activation, Role.SHARED_GATE in matrices),
        _formats(matrices, *roles)[0],
    )


def _latent(matrices: Matrices) -> tuple[Any, ...] | None:
    if Role.LATENT_IN not in matrices:
        return None
    narrowing, widening = matrices[Role.LATENT_IN][0], matrices[Role.LATENT_OUT][0]
    return _LATENT_BIAS if narrowing.bias or widening.bias else 0, narrowing.rows, narrowing.format, widening.format


def layer_config(
    matrices: Matrices,
    top_k: int,
    activation: Activation | Function,
    routing: Routing | None,
    shared_activation: Activation | Function | None,
    weight_on_input: bool,
    input_norm_epsilon: float | None,
    sum_norm_epsilon: float | None,
    num_identity_experts: int,
) -> tuple[Any, ...]:
    up = matrices[Role.UP][0]
    if shared_activation is not None and Role.SHARED_UP not in matrices:
        raise ArgumentError("shared_activation is given, but there is no shared expert")
    for role, epsilon in (Role.INPUT_NORM, input_norm_epsilon), (Role.SUM_NORM, sum_norm_epsilon):
        if (role in matrices) != (epsilon is not None):
            raise ArgumentError(f"{role.label} and {role.label}_epsilon must be given together")
    return (
        (LAYER_BIAS if _has_bias(matrices, *EXPERT_ROLES) else 0)
        | (_WEIGHT_ON_INPUT if weight_on_input else 0)
        | (_NORMALIZE_INPUT if Role.INPUT_NORM in matrices else 0)
        | (_NORMALIZE_SUM if Role.SUM_NORM in matrices else 0),
        default_dtype(up.format),
        matrices[Role.LATENT_IN][0].cols if Role.LATENT_IN in matrices else up.cols,
        up.rows,
        num_experts(matrices[Role.UP]),
        count("top_k", top_k),
        _activation(activation, Role.GATE in matrices),
        _formats(matrices, *EXPERT_ROLES),
        _router(matrices, routing),
        _shared(matrices, shared_activation or activation),
        _latent(matrices),
        input_norm_epsilon or 0,
        sum_norm_epsilon or 0,
        count("num_identity_experts", num_identity_experts),
    )
