"""Dtypes by their torch names, and casts that round as torch does."""

import ml_dtypes
import numpy as np

_NUMPY = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
_NUMPY += ["float16", "float32", "float64", "complex64", "complex128"]
_ML = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _NUMPY}
DTYPES |= {name: np.dtype(getattr(ml_dtypes, name)) for name in _ML}

_SHORT = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def short(dtype: str) -> str:
    """The name that reports and recipes use."""
    return _SHORT.get(dtype, dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def epsilon(dtype: str) -> float:
    """The distance from 1 to the next value."""
    return float(ml_dtypes.finfo(DTYPES[dtype]).eps)


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """Round to nearest even. Like torch, reach the narrow types through float32."""
    target = DTYPES[dtype]
    with np.errstate(all="ignore"):
        if is_float(dtype) and target.itemsize < 4:
            values = values.astype(np.float32)
        return values.astype(target)


def widen(values: np.ndarray) -> np.ndarray:
    """Values in a type that is safe to reduce in."""
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def same_bits(left: np.ndarray, right: np.ndarray) -> bool:
    return left.dtype == right.dtype and left.shape == right.shape and left.tobytes() == right.tobytes()
