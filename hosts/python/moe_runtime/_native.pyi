from typing import NewType

Device = NewType("Device", object)
Checkpoint = NewType("Checkpoint", object)
Layer = NewType("Layer", object)

# device, dtype, quantize, backend, tp, ep, batch_invariant, keep_inputs, int8_inputs
_Options = tuple[Device, int, str | None, str | None, tuple[int, int], tuple[int, int], bool, bool, bool]
# layer, dtype, hidden_size, num_experts, top_k, backend, resident_bytes, the first backend's refusal
_Prepared = tuple[Layer, str, int, int, int, str, int, str | None]

def version() -> str: ...
def backends() -> list[tuple[str, str | None, str | None, str | None]]: ...
def open_device(platform: int, index: int, threads: int, /) -> Device: ...
def open_checkpoint(path: bytes, /) -> tuple[Checkpoint, bytes, str, str, str | None, list[int]]: ...
def load(checkpoint: Checkpoint, layer: int, half: int, options: _Options, /) -> _Prepared: ...
def from_weights(gate: object, up: object, down: object, k: int, function: int, options: _Options, /) -> _Prepared: ...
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
    /,
) -> None: ...
