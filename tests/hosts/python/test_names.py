"""The names that a release has published, which every later one keeps."""

import inspect
import pkgutil

import moe_runtime as moe
import pytest

OPTIONS = "device dtype quantize backend threads batch_invariant keep_inputs int8_inputs"
OPTIONS += " quantize_inputs input_codes keep_shared_apart max_tokens mutable num_ids allocator progress"
OTHERS = "Error ArgumentError UnsupportedError OutOfMemoryError FileError FormatError DeviceError __version__"
OTHERS += " Activation Format Linear Matrix Part Plan Router Routing SharedExpert SlotArray"
PARAMETERS = {
    ":backends": "",
    ":Backend": "name platform path refusal",
    ":Checkpoint": "path variant config",
    ":Checkpoint.load": "self layer tp ep",
    ":Layer.from_weights": "gate up down top_k activation tp ep",
    ":Layer.run": "self input output expert_ids expert_weights logits stream workspace",
    ":Layer.route": "self input expert_ids expert_weights logits stream workspace",
    ":Layer.set_expert": "self index gate up down",
    ":Layer.set_expert_map": "self map",
    ":Layer.workspace_bytes": "self tokens",
    ".torch:MoE": "layer",
    ".torch:MoE.forward": "self input expert_ids expert_weights logits",
    ".transformers:from_pretrained": "name",
    ".distributed:AllReduceMoE": "checkpoint layer tp_size group",
    ".distributed:AllToAllMoE": "checkpoint layer group",
}


def test_options_and_exceptions():
    assert moe.Options.__optional_keys__ >= set(OPTIONS.split())
    assert vars(moe).keys() >= set(OTHERS.split())


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_are_added_only_at_the_end(name):
    kept = PARAMETERS[name].split()
    today = list(inspect.signature(pkgutil.resolve_name("moe_runtime" + name)).parameters)
    assert today[: len(kept)] == kept
