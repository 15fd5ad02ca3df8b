"""Dtypes by the names that recipes use. torch is imported on use, so a policy can be checked where there is none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paritycheck.errors import InputError

if TYPE_CHECKING:
    import torch

TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def torch_dtype(dtype: str | torch.dtype) -> torch.dtype:
    import torch

    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in TORCH_NAMES:
        raise InputError(f"{dtype!r} is not a known dtype. Choose one of {', '.join(TORCH_NAMES)}.")
    return getattr(torch, TORCH_NAMES[dtype])
