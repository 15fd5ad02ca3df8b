"""Where a GPU's arithmetic is not the CPU's, for the code that works out again what a run did."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from paritycheck.numerics.dtypes import cast, epsilon

Product = Literal["matmul", "convolution"]


def quotients(values: np.ndarray, divisor: float) -> tuple[np.ndarray, np.ndarray]:
    """A tensor over a Python number, in fp32: as the CPU divides, and as CUDA does, by the rounded reciprocal."""
    single = cast(values, "float32")
    return single / np.float32(divisor), single * np.float32(1 / divisor)


def reduced_products(*flags: Mapping[str, object]) -> dict[Product, str]:
    """The fp32 products whose operands these calls let a kernel round, each with a dtype of that precision.

    Capture records the TF32 switches on CUDA alone, and `fp32_matmul` on the CPU alone.
    """
    found: dict[Product, str] = {}
    for one in flags:
        has_tf32 = one.get("NVIDIA_TF32_OVERRIDE") != "0"
        # TF32 has the mantissa of fp16.
        if has_tf32 and one.get("tf32_conv"):
            found["convolution"] = "float16"
        if (has_tf32 and one.get("tf32_matmul")) or one.get("fp32_matmul", "ieee") != "ieee":
            dtype = "bfloat16" if one.get("fp32_matmul") == "bf16" else "float16"
            found["matmul"] = max(dtype, found.get("matmul", dtype), key=epsilon)
    return found
