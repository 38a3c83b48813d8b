"""Lets vLLM's wheel, which is built for CUDA, run on a CPU. The tests register it as a platform plugin."""


def platform() -> str:
    return "vllm_on_cpu.platform.Platform"
