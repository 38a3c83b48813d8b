"""LLaDA 2's fixture, held to SGLang's own code for that family, which transformers and vLLM lack.

SGLang builds the model, loads the tensors by their names and runs the block in f32. Attention is left out, and the
plugin takes no part.
"""

# mypy: allow-untyped-defs

import json
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.models import llada2
from sglang_blocks import FIXTURES, MANIFEST, Fixture, error

# Both sides compute in f32, in different orders.
TOLERANCE = 1e-5
# Fields that published configs have and the fixture lacks.
FIELDS = {"vocab_size": 64, "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "use_bias": False}


def scaled(layer, x, choices, config, stock=fused_moe_native.moe_forward_native):
    """SGLang's experts in PyTorch leave out the scaling that its kernels apply."""
    return stock(layer, x, choices, config) * config.routed_scaling_factor


def test_sglang_computes_what_the_fixture_of_llada_2_expects():
    Fixture("granitemoe", load=False)  # it sets up SGLang's context and process groups
    folder = FIXTURES / "llada2"
    # The config class comes with the weights, so one without any defaults stands in.
    config = transformers.PretrainedConfig(**FIELDS, **json.loads((folder / "config.json").read_text()))
    example = load_file(folder / "io.safetensors")
    with (
        mock.patch.object(llada2, "LLaDA2MoeAttention"),
        mock.patch.object(fused_moe_native, "moe_forward_native", scaled),
        torch.no_grad(),
    ):
        model = llada2.LLaDA2MoeModelLM(config)
        block = model.model.layers[MANIFEST["llada2"]["layer"]].mlp
        assert type(block.experts.quant_method) is UnquantizedFusedMoEMethod
        for parameter in block.parameters():
            parameter.fill_(torch.nan)  # so that one which no tensor reaches spoils the result
        model.load_weights(load_file(folder / "model.safetensors").items())
        output = block(example["hidden_states"].clone())
    assert error(output, example["expected"]) <= TOLERANCE
