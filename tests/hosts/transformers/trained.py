"""Holds a trained model to transformers' own greedy tokens and perplexity, and reports each quantized format's.

It downloads 2.7 GB and takes minutes on a CPU, so ./dev test leaves it out. The text is "Execution model" from the
Python Language Reference, by the Python Software Foundation, as the running Python's pydoc holds it.
"""

import argparse
import multiprocessing
import re
from pathlib import Path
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
MEMORY_TOKENS = 128


def perplexity(model: Any, text: torch.Tensor) -> float:
    return float(model(text, labels=text, use_cache=False).loss.exp())


def peak_bytes(is_ours: bool) -> int:
    """The most resident memory of a process that loads the model as it is stored, and uses every expert."""
    model = from_pretrained(MODEL) if is_ours else transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    with torch.no_grad():
        model(torch.arange(1000, 1000 + MEMORY_TOKENS)[None], use_cache=False)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def compare_memory() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        theirs, ours = pool.map(peak_bytes, [False, True], chunksize=1)
    print(f"peak resident memory: transformers {theirs / 1e9:.2f} GB, from_pretrained {ours / 1e9:.2f} GB")
    assert ours <= 1.1 * theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", default=FORMATS)
    parser.add_argument("--memory", action="store_true", help="compare peak resident memory instead")
    options = parser.parse_args()
    if options.memory:
        compare_memory()
        return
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
    for name in options.formats:
        report(name, from_pretrained(MODEL, dtype=torch.float32, quantize=name), generates=False)
    for result, tokens in results:
        assert tokens == expected_tokens and abs(result / expected - 1) < 1e-4


if __name__ == "__main__":
    with torch.no_grad():
        main()
