from collections.abc import Callable
from typing import Any, NewType

from typing_extensions import Buffer

Device = NewType("Device", object)
Checkpoint = NewType("Checkpoint", object)
Plan = NewType("Plan", object)
Cache = NewType("Cache", object)
Layer = NewType("Layer", object)

# device, dtype, quantize, backend, tp, ep, flags, num_ids, max_tokens
_Options = tuple[Device, int, str | None, str | None, tuple[int, int], tuple[int, int], int, int, int]
# kind, backend, num_experts, intermediate_size, quantizes_inputs, verdicts
_Part = tuple[int, str | None, int, int, int, list[tuple[str, str | None]]]
# refusal, stored_bytes, resident_bytes, peak_bytes, shared_expert_fused, parts
_Info = tuple[str | None, int, int, int, int, list[_Part]]
# plan, info, dtype, input_size, output_size, num_experts, num_ids, top_k, a bit for each role that it has, sum_size
_Planned = tuple[Plan, _Info, str, int, int, int, int, int, int, int]
# The fields of a C struct, in the order in which the extension reads them.
_Fields = tuple[Any, ...]
_Stacks = dict[int, list[_Fields]]

def version() -> str: ...
def backends() -> list[tuple[str, str | None, str | None, str | None]]: ...
def open_device(
    platform: int, index: int, target: str | None, threads: int, log: Callable[[int, str], None], /
) -> Device: ...
def open_checkpoint(
    path: bytes, variant: str | None, config: str | None, /
) -> tuple[Checkpoint, bytes, str, str, str | None, list[int]]: ...
def format_from_name(name: str, /) -> tuple[int, int, int, int, int]: ...
def block_size(type: int, /) -> tuple[int, int]: ...
def describe_format(format: tuple[int, ...], /) -> str: ...

# owner, address, device, dtype, shape, strides in bytes, read-only
def view(
    name: str, tensor: object, stream: int, /
) -> tuple[object, int, str, str, tuple[int, ...], tuple[int, ...], bool]: ...
def plan_checkpoint(
    checkpoint: Checkpoint, layer: int, half: int, with_weights: bool, options: _Options, /
) -> _Planned: ...
def plan_layer(config: _Fields, options: _Options, /) -> _Planned: ...
def plan_linear(config: _Fields, options: _Options, /) -> _Planned: ...

# a Cache; or if it only estimates, the fields of moe_cache_info
def make_cache(size: str, plans: tuple[Plan, ...], reserve_bytes: int, flags: int, estimates: bool, /) -> Any: ...
def cache_info(cache: Cache, /) -> list[int]: ...
def prepare(
    plan: Plan,
    stacks: _Stacks,  # empty for a checkpoint's plan
    stream: int,
    progress: Callable[[int, int], object] | None,
    allocate: Callable[[int], int] | None,
    release: Callable[[int], None] | None,
    cache: Cache | None,
    /,
) -> Layer: ...
def set_matrices(
    layer: Layer, which: int, stacks: _Stacks, stream: int, allocate: Callable[[int], int] | None, /
) -> None: ...
def set_expert_map(layer: Layer, map: Buffer, stream: int, /) -> None: ...

# the shape and the DLPack device of each array
def slot_shapes(layer: Layer, part: int, /) -> list[tuple[tuple[int, int], tuple[int, int]]]: ...
def export_slots(layer: Layer, part: int, index: int, versioned: bool, /) -> object: ...
def workspace_bytes(layer: Layer, tokens: int, /) -> int: ...
def run(
    layer: Layer,
    stream: int | None,
    input: object,
    output: object,  # None runs the router alone, into the next two
    expert_ids: object,
    expert_weights: object,
    logits: object,
    workspace: object,
    token_ids: object,
    /,
    *more: object,  # nothing; or the sums, which are written if there is no output; or the codes, the scales,
    # their layout and the global scale
) -> None: ...
