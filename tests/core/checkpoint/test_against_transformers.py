"""A config means to us what it means to the pinned transformers, and each of its MoE models is read or refused."""

# mypy: allow-untyped-defs

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import moe_runtime
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

FIXTURES = Path(__file__).parents[2] / "fixtures"
sys.path.append(str(FIXTURES))

from fixture import WEIGHTS, load_in_f32, read_json  # noqa: E402
from models import block_parts, run_layer, text_layers  # noqa: E402
from producers import families  # noqa: E402

torch.set_grad_enabled(False)
torch.set_num_threads(1)
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()

# The first fixture of each model type.
FAMILIES = {fixture.model.model_type: fixture for fixture in reversed(families.FIXTURES)}

# The fields that are changed one at a time. All the others are changed together.
ABOUT_THE_BLOCK = re.compile(
    r"expert|moe|mlp|ffn|rout|top_?k|n_group$|dense|sparse|swiglu|act(ivation|$|_fn)|intermediate_size|use_bias"
    r"|^hidden_size|d_model|num_hidden_layers|num_layers|n_layers|layers_block_type"
)

# Keys that some family follows. In each of the others they must change nothing, or be refused.
OTHER_VALUES = {
    "norm_topk_prob": [True, False],
    "routed_scaling_factor": [1.5],
    "num_experts_per_tok": [1, 4],
    "num_local_experts": [3],
    "n_shared_experts": [0],
    "first_k_dense_replace": [0, 1],
    "moe_layer_freq": [2],
    "hidden_act": ["gelu"],
    "swiglu_limit": [0.5],
    "use_routing_bias": [False],
    "use_mixed_mlp_moe": [False],
    "moe_intermediate_size": [8],
}


def text_part(config):
    for key in ("thinker_config", "text_config"):
        config = config.get(key, config)
    return config


def without(text, *keys):
    return {key: value for key, value in text.items() if key not in keys}


def variants(text, aliases):
    """Gives a label, a config, and a key that we may name in refusing it, or None if we must compute it."""
    for key, value in text.items():
        if not ABOUT_THE_BLOCK.search(key):
            continue
        yield f"{key} absent", without(text, key), None
        yield f"{key} null", text | {key: None}, None
        if isinstance(value, bool):
            yield f"{key} flipped", text | {key: not value}, key
        elif isinstance(value, float):
            yield f"{key} changed", text | {key: value / 2 + 0.125}, key
        elif isinstance(value, dict):
            for inner in value:
                yield f"{key}.{inner} absent", text | {key: without(value, inner)}, None
                yield f"{key}.{inner} null", text | {key: value | {inner: None}}, None
        for alias in [a for a, b in aliases.items() if b == key] + [b for a, b in aliases.items() if a == key]:
            yield f"{key} as {alias}", without(text, key) | {alias: value}, None
            yield f"{key} and {alias}", text | {alias: value}, None
            if type(value) is int:
                yield f"{key} against {alias}", text | {key: value + 1, alias: value}, key
    for key, values in OTHER_VALUES.items():
        for value in values:
            if text.get(key) != value:
                yield f"{key} = {value}", text | {key: value}, key


def has_experts(layer):
    blocks = [block for name in block_parts(layer) if (block := getattr(layer, name, None)) is not None]
    return hasattr(layer, "experts") or any(
        re.search(r"experts|router", name) for block in blocks for name, _ in block.named_modules()
    )


class Oracle:
    """transformers' layers with a fixture's weights, under any config."""

    def __init__(self, fixture, folder, tokens):
        network = load_in_f32(fixture.model, folder)
        self.layers, self.index, self.tokens = text_layers(network), fixture.model.layer, tokens
        self.config_class = type(network.config.get_text_config())

    def compute(self, text):
        """The MoE layers and the block's output, or None if transformers cannot load or run that."""
        try:
            config = self.config_class(
                **self.config_class._decode_special_floats(copy.deepcopy(text)), experts_implementation="eager"
            )
            count = min(len(self.layers), config.num_hidden_layers)
            with torch.device("meta"):
                layers = [type(self.layers[i])(config, i) for i in range(count)]
                type(self.layers[-1])(config, config.num_hidden_layers - 1)  # the whole model must be possible
            for name in block_parts(self.layers[self.index]):
                ours, theirs = getattr(self.layers[self.index], name, None), getattr(layers[self.index], name, None)
                if ours is not None or theirs is not None:
                    theirs.load_state_dict(ours.state_dict(), assign=True)
            output = run_layer(layers[self.index].eval(), self.tokens)
        except Exception:
            return None
        return [i for i, layer in enumerate(layers) if has_experts(layer)], output


def compute(folder, config, text, index, tokens):
    config = copy.deepcopy(config)
    text_part(config).clear()
    text_part(config).update(text)
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = moe_runtime.Checkpoint(folder)
    layer = checkpoint.load(index, dtype="f32", backend="reference")
    return [i for i in checkpoint.moe_layers if i <= index], layer.run(tokens, torch.empty_like(tokens))


def is_close(actual, expected):
    return (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_field_absent_null_aliased_and_changed(model_type, tmp_path):
    fixture = FAMILIES[model_type]
    source = FIXTURES / "checkpoints" / fixture.name
    (tmp_path / WEIGHTS).symlink_to(source / WEIGHTS)
    config, example = read_json(source / "config.json"), load_file(source / "io.safetensors")
    text, index, tokens = text_part(config), fixture.model.layer, example["hidden_states"].clone()
    oracle = Oracle(fixture, source, tokens)
    assert is_close(oracle.compute(text)[1], example["expected"])

    others = [key for key in text if not ABOUT_THE_BLOCK.search(key) and not key.endswith(("model_type", "dtype"))]
    for changed in (without(text, *others), text | dict.fromkeys(others)):
        assert is_close(compute(tmp_path, config, changed, index, tokens)[1], example["expected"])

    faults, compared = [], 0
    for label, changed, may_refuse in variants(text, oracle.config_class.attribute_map):
        expected = oracle.compute(changed)
        if expected is None:
            continue
        try:
            layers, output = compute(tmp_path, config, changed, index, tokens)
        except moe_runtime.Error as error:
            # With too few experts in the groups that are kept, transformers picks among equal scores of minus infinity.
            if "groups cannot supply" not in str(error) and (may_refuse is None or may_refuse not in str(error)):
                faults.append(f"{label}: {error}")
            continue
        compared += 1
        if layers != expected[0] or not is_close(output, expected[1]):
            faults.append(f"{label}: another result, with MoE layers {layers} for {expected[0]}")
    assert not faults, "\n".join(faults)
    assert compared >= 10


def inspect(folder, config):
    (folder / "config.json").write_text(json.dumps(config, default=str))
    done = subprocess.run([os.environ["MOE_COMMAND"], "inspect", folder], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_defaults_are_transformers(model_type, tmp_path):
    """Fixtures are too small for the default sizes, so those are compared without weights."""
    text = text_part(read_json(FIXTURES / "checkpoints" / FAMILIES[model_type].name / "config.json"))
    bare = {"model_type": text["model_type"]}
    full = transformers.AutoConfig.for_model(text["model_type"]).to_dict()
    for key in ("num_experts_per_tok", "n_routed_experts", "num_experts", "top_k_experts", "moe_intermediate_size"):
        if full.get(key, 0) is None:
            bare[key] = full[key] = 4
    if "enable_moe_block" in full:
        bare["enable_moe_block"] = full["enable_moe_block"] = True
    described = inspect(tmp_path, full)
    assert "MoE weights in all" in described
    assert inspect(tmp_path, bare) == described


def test_each_moe_model_is_read_or_refused_for_a_reason(tmp_path):
    models = Path(transformers.__file__).parent / "models"
    sign = re.compile(r"^class \w*(Experts|SparseMoe\w*|MoE|Moe|MOE|MoeBlock|MoeMLP|SparseMLP|Top[kK]Router)\(", re.M)
    modules = {file.parent.name for file in models.glob("*/modeling_*.py") if sign.search(file.read_text())}
    assert len(modules) >= 60
    with_fixture = {entry["model_type"] for entry in read_json(FIXTURES / "manifest.json").values()}
    with_fixture |= {
        text_part(read_json(file)).get("model_type") for file in FIXTURES.glob("checkpoints/*/config.json")
    }
    unaccounted = []
    for module in sorted(modules):
        types = [name for name in CONFIG_MAPPING_NAMES if model_type_to_module_name(name) == module]
        if with_fixture.isdisjoint(types):
            answer = inspect(tmp_path, {"model_type": min(types, key=len), "enable_moe_block": True, "is_moe": True})
            if not re.search(r"this family of MoE models is not supported: \w+", answer):
                unaccounted.append(f"{module}: {answer}")
    assert not unaccounted, "\n".join(unaccounted)
