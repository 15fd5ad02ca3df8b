"""What rounding can do. Every limit on a difference that may be rounding is a multiple of these."""

import numpy as np

from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import epsilon, is_float

# A long fp32 sum errs by this many roundings, depending on its order. In half precision, sums are kept in fp32.
FP32_SUMS = 32


def roundoff(dtype: str) -> float:
    """The largest relative error of one rounding. Models and steps are computed in fp32 at best."""
    return max(epsilon(dtype), epsilon("float32")) / 2 if is_float(dtype) else 0.0


def unit_of(dtype: str) -> float:
    """The relative error of one operator, such as a matrix product."""
    return epsilon(dtype) / 2 * (FP32_SUMS if dtype == "float32" else 1)


def rounding_level(*dtypes: str | None) -> float:
    """The largest relative distance between two implementations of a module.

    Each side rounds about twice. In fp32 it is the sums that drift, and a module may hold ten of them in a row.
    """
    levels = [4 * roundoff(dtype) for dtype in dtypes if dtype and is_float(dtype)]
    return max(10 * unit_of("float32"), *levels) if levels else 0.0


def within_rounding(left: np.ndarray, right: np.ndarray, *dtypes: str | None) -> bool:
    level = rounding_level(left.dtype.name, right.dtype.name, *dtypes)
    return left.shape == right.shape and relative_distance(left, right) <= level
