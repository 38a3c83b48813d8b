"""Holds a trained model to transformers' own greedy tokens and perplexity, and reports each quantized format's.

It downloads 2.7 GB and takes minutes on a CPU, so ./dev test leaves it out. The text is "Execution model" from the
Python Language Reference, by the Python Software Foundation, as the running Python's pydoc holds it.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from moe_runtime.torch import MoE
from moe_runtime.transformers import from_pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = ["int8-channel", "fp8-block", "mxfp8", "int4-g32", "int4-g128", "int4-channel", "nvfp4", "mxfp4"]
QUESTION = "Why is the sky blue? Answer in detail."
TEXT_TOKENS = 768
NEW_TOKENS = 48


def perplexity(model: Any, text: torch.Tensor) -> float:
    return float(model(text, labels=text, use_cache=False).loss.exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", default=FORMATS)
    formats = parser.parse_args().formats
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt").input_ids[:, :TEXT_TOKENS]
    assert text.shape[1] == TEXT_TOKENS
    # The template's own system message holds today's date.
    chat = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def report(name: str, model: Any, generates: bool = True) -> tuple[float, list[int]]:
        layers = [module.layer for module in model.modules() if isinstance(module, MoE)]
        held = f", {sum(x.resident_bytes for x in layers) / 2**20:.0f} MiB on {layers[0].backend}" if layers else ""
        result = perplexity(model, text)
        print(f"{name}: perplexity {result:.5f}{held}", flush=True)
        if not generates:
            return result, []
        tokens = model.generate(**prompt, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        print(f"    {tokenizer.decode(tokens[0, -NEW_TOKENS:])!r}", flush=True)
        return result, tokens[0].tolist()

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected, expected_tokens = report("transformers", model)
    model.set_experts_implementation("moe_runtime")
    results = [report("ExpertsInterface", model)]
    del model
    results.append(report("from_pretrained", from_pretrained(MODEL, dtype=torch.float32)))
    for name in formats:
        report(name, from_pretrained(MODEL, dtype=torch.float32, quantize=name), generates=False)
    for result, tokens in results:
        assert tokens == expected_tokens and abs(result / expected - 1) < 1e-4


if __name__ == "__main__":
    with torch.no_grad():
        main()
