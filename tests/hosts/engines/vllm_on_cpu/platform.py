"""vLLM's CPU platform, without the library of kernels that only its CPU build has."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """On x86, vLLM 0.36 insists on a Triton for CPUs."""
        return CpuArchEnum.OTHER

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_on_cpu.communicator.Communicator"
