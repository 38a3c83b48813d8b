"""Prints greedy tokens from vLLM's offline engine, and what ran on each rank: generate.py MODEL OPTIONS_JSON"""

import json
import sys

# The tokens are not a chat, whose template would hold today's date.
PROMPTS = ["Why is the sky blue? Answer in detail.\n", "def fibonacci(n):"]
NEW_TOKENS = 32
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 128 << 20,
    "worker_extension_cls": "worker.Extension",
}

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    llm = LLM(sys.argv[1], **OPTIONS | json.loads(sys.argv[2]))
    requests = llm.generate(PROMPTS, SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True))
    result = {
        "tokens": [list(request.outputs[0].token_ids) for request in requests],
        "text": requests[0].outputs[0].text,
    }
    print("\nresult:", json.dumps(result | {"ranks": llm.collective_rpc("what_ran")}), flush=True)
