"""Starts vLLM's offline engine on a checkpoint, and saves its log-probabilities: logits.py MODEL OUTPUT OPTIONS_JSON

The options are vllm.LLM's. With "other", a second checkpoint, it goes on to sleep, wake and reload.
"""

import json
import os
import sys
from unittest import mock

import torch
from checkpoints import VOCABULARY

STEPS = 8


def log_probabilities(llm, count, length):
    """As [positions, vocabulary]. The tokens are forced, so that two engines see the same."""
    from vllm import SamplingParams

    prompts = torch.randint(VOCABULARY, (count, length), generator=torch.Generator().manual_seed(1)).tolist()
    every = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY if length > STEPS else None}
    forced = {"max_tokens": STEPS, "temperature": 0, "ignore_eos": True, "detokenize": False}
    sampling = [SamplingParams(allowed_token_ids=[prompt[0]], **every, **forced) for prompt in prompts]
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    positions = [
        row for request in requests for row in (request.prompt_logprobs or [])[1:] + request.outputs[0].logprobs
    ]
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in positions])


def main(model, output, options):
    from vllm import LLM

    other = options.pop("other", None)
    sizes = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 512, "max_logprobs": VOCABULARY}
    memory = {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.01, "enable_prefix_caching": False}
    llm = LLM(model, skip_tokenizer_init=True, worker_extension_cls="worker.Extension", **sizes | memory | options)

    def what_ran():
        return llm.collective_rpc("what_ran")[0]

    def decode():
        return log_probabilities(llm, 8, 4)

    def sleep(level):
        # vLLM asserts that the GPU has no less free memory afterwards, but other engines are starting on it.
        with mock.patch("torch.accelerator.get_memory_info", return_value=(0, 0)):
            llm.sleep(level)
        llm.wake_up()

    result = {"prefill": log_probabilities(llm, 2, 100), "decode": decode(), "ran": what_ran()}
    result["alone"] = log_probabilities(llm, 1, 4)
    result["calls while decoding"] = what_ran()["calls"] - result["ran"]["calls"]
    if other:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        result["other"] = decode()
        if options.get("enable_sleep_mode"):
            sleep(1)
            result["other after sleep"] = decode()
            sleep(2)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": model})
        result["reloaded"] = decode()
    torch.save(result, output)


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda call: call()  # that process would import vLLM all over again
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
