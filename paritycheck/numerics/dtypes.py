"""Dtypes by their torch names, and casts that round as torch does."""

from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

_NUMPY = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
_NUMPY += ["float16", "float32", "float64", "complex64", "complex128"]
_ML = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]

_SHORT = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@cache
def _dtype(name: str) -> np.dtype:
    if name in _NUMPY:
        return np.dtype(name)
    if name not in _ML:
        raise KeyError(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


class _Dtypes(Mapping[str, np.dtype]):
    """ml_dtypes is imported only when a value needs it: since 0.7, that takes longer than most comparisons."""

    def __getitem__(self, name: str) -> np.dtype:
        return _dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_NUMPY + _ML)

    def __len__(self) -> int:
        return len(_NUMPY + _ML)


DTYPES = _Dtypes()


def short(dtype: str) -> str:
    """The name that reports and recipes use."""
    return _SHORT.get(dtype, dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def epsilon(dtype: str) -> float:
    """The distance from 1 to the next value."""
    if dtype in _NUMPY:
        return float(np.finfo(dtype).eps)
    import ml_dtypes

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
