"""A CPU platform for vLLM-Omni, which ships none. Only the built-in run's engine process registers it."""

from typing import Any

import psutil
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum


def _always(value: object) -> Any:
    return classmethod(lambda cls, *args, **kwargs: value)


class Platform(OmniPlatform, CpuPlatform):
    _omni_enum = OmniPlatformEnum.OOT

    get_diffusion_attn_backend_cls = _always("paritycheck.paired.engine.omni_cpu_attention.Backend")
    supports_torch_inductor = _always(False)
    get_torch_device = _always(torch.device("cpu"))
    get_device_count = _always(1)
    get_device_version = synchronize = empty_cache = reset_peak_memory_stats = _always(None)
    max_memory_allocated = max_memory_reserved = _always(0)

    @classmethod
    def get_free_memory(cls, device: object = None) -> int:
        return psutil.virtual_memory().available

    @classmethod
    def get_device_memory(cls, device: object = None) -> tuple[int, int]:
        return cls.get_free_memory(), psutil.virtual_memory().total
