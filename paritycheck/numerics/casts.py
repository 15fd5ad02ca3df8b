"""Does one tensor equal a cast, a chain of casts, a truncation or a rescaling of another?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations, product
from typing import Literal

import numpy as np

from paritycheck.numerics.devices import quotients
from paritycheck.numerics.dtypes import cast, epsilon, is_float, same_bits, short, widen

_NARROW = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
# With fewer elements than this, some scale always fits, so only a round one is believed.
_ENOUGH_TO_FIT = 8


@dataclass(frozen=True)
class Relation:
    kind: Literal["dtype alone", "value rounded", "truncated", "rescaled"]
    # What is done to the source to get the other tensor, as in "casting it to bf16".
    how: str
    # 0 when the left tensor is the source, 1 when the right is.
    source: int = 1
    # Doing it gives the other tensor's bits.
    exact: bool = True

    def sentence(self, who: tuple[str, str]) -> str:
        if self.kind == "dtype alone":
            return "The values are equal; the dtype alone differs."
        if self.kind == "value rounded" and not self.exact:
            return "The values agree to within rounding, as two casts of one value would."
        outcome = "bits" if self.exact else "values, to within rounding"
        return (
            f"{self.kind.capitalize()}: the {who[self.source]}'s value, "
            f"{self.how}, gives the {who[1 - self.source]}'s {outcome}."
        )


@np.errstate(all="ignore")
def relate(left: np.ndarray, right: np.ndarray) -> Relation | None:
    """The simplest operation that turns one tensor into the other."""
    if left.size != right.size or same_bits(left, right) or "c" in (left.dtype.kind, right.dtype.kind):
        return None
    left, right = left.reshape(-1), right.reshape(-1)
    if same_bits(widen(left), widen(right)):
        return Relation("dtype alone", "") if left.dtype != right.dtype else None
    directions = ((1, right, left), (0, left, right))
    for attempts in (_roundings, _rescalings):
        for source, values, target in directions:
            # Most attempts fail on the first few elements, which spares a pass over a large weight.
            for kind, how, result in attempts(values, target):
                if all(same_bits(cast(result(values[:n]), target.dtype.name), target[:n]) for n in (256, None)):
                    return Relation(kind, how, source)
    return _approximate(left, right)


def _roundings(values: np.ndarray, target: np.ndarray) -> Iterator[tuple]:
    if not is_float(values.dtype.name):
        return
    if is_float(target.dtype.name):
        yield "value rounded", f"cast to {short(target.dtype.name)}", lambda x: x
        for dtype in _NARROW:
            yield "value rounded", f"cast through {short(dtype)}", lambda x, d=dtype: cast(x, d)
        for first, second in permutations(_NARROW[:2]):
            how = f"cast through {short(first)} and then {short(second)}"
            yield "value rounded", how, lambda x, a=first, b=second: cast(cast(x, a), b)
    yield "truncated", "cut to a whole number", lambda x: np.trunc(widen(x))
    yield "value rounded", "rounded to a whole number", lambda x: np.rint(widen(x))
    for name, bits in (("bf16", 16), ("TF32", 13)):
        yield "truncated", f"cut to {name} without rounding", lambda x, b=bits: _cut(x, b)


def _cut(values: np.ndarray, bits: int) -> np.ndarray:
    return (cast(values, "float32").view(np.uint32) >> bits << bits).view(np.float32)


def _rescalings(values: np.ndarray, target: np.ndarray) -> Iterator[tuple]:
    def single(x: np.ndarray) -> np.ndarray:
        return cast(x, "float32")

    thousand = np.float32(1000)
    # Each division is tried as the CPU does it, and as CUDA does.
    divisions = list(product(("float32", *_NARROW[:2]), (0, 1)))
    for dtype, way in divisions:
        how = f"divided by 1000, held in {short(dtype)} and multiplied back"
        yield "value rounded", how, lambda x, d=dtype, w=way: single(cast(quotients(x, 1000)[w], d)) * thousand
    for way in (0, 1):
        how = "multiplied by 1000 and divided back"
        yield "value rounded", how, lambda x, w=way: quotients(single(x) * thousand, 1000)[w]
    scale = fit_scale(target, values)
    for factor in round_numbers(scale, values.size):
        for dtype in ("float32", *_NARROW[:2]):
            yield "rescaled", f"times {factor:g}", lambda x, f=factor, d=dtype: single(cast(x, d)) * np.float32(f)
    for divisor in round_numbers(1 / scale if scale else math.nan, values.size):
        for dtype, way in divisions:
            how = f"divided by {divisor:g}"
            yield "rescaled", how, lambda x, f=divisor, d=dtype, w=way: quotients(cast(x, d), f)[w]


def round_numbers(value: float, size: int = _ENOUGH_TO_FIT) -> list[float]:
    """What a person may have typed for a fitted value, the shortest first."""
    if not math.isfinite(value) or not 1e-30 < abs(value) < 1e30:
        return []
    digits = range(1, 8 if size >= _ENOUGH_TO_FIT else 2)
    numbers = dict.fromkeys(float(f"{value:.{count}g}") for count in digits)
    if size >= _ENOUGH_TO_FIT:
        # Rounding in the data can put the fit's last digit off.
        for count in (4, 5):
            unit = 10.0 ** (math.floor(math.log10(abs(value))) - count + 1)
            numbers |= dict.fromkeys(float(f"{value + off * unit:.{count}g}") for off in (-1, 1, -2, 2))
    return [number for number in numbers if number != 1 and abs(number / value - 1) < 0.01]


def _approximate(left: np.ndarray, right: np.ndarray) -> Relation | None:
    dtypes = [dtype for dtype in (left.dtype.name, right.dtype.name) if is_float(dtype)]
    if not dtypes:
        return None
    tolerance = max(map(epsilon, dtypes))
    if left.dtype != right.dtype and relative_distance(left, right) <= tolerance:
        return Relation("value rounded", "", exact=False)
    scale = fit_scale(left, right)
    fits = left.size >= _ENOUGH_TO_FIT and relative_distance(left, scale * widen(right)) <= 2 * tolerance
    if fits and scale != 0 and abs(scale - 1) > 4 * tolerance:
        return Relation("rescaled", f"times {scale:.5g}", exact=False)
    return None


def fit_scale(target: np.ndarray, values: np.ndarray) -> float:
    """The least-squares s in target = s * values; NaN where there is none."""
    a, b = widen(target).reshape(-1), widen(values).reshape(-1)
    with np.errstate(all="ignore"):
        return float(np.real(np.vdot(b, a) / np.vdot(b, b)))


def least_squares(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The weight of each column in the target; NaN where either is not finite."""
    if not (np.isfinite(columns).all() and np.isfinite(target).all()):
        return np.full(columns.shape[1], np.nan)
    return np.linalg.lstsq(columns, target, rcond=None)[0]


def relative_distance(left: np.ndarray, right: np.ndarray) -> float:
    """The norm of the difference over the larger norm; infinite where a NaN is in the way."""
    a, b = widen(left).reshape(-1), widen(right).reshape(-1)
    with np.errstate(all="ignore"):
        distance = float(np.linalg.norm(a - b) / (max(np.linalg.norm(a), np.linalg.norm(b)) or 1.0))
    return distance if math.isfinite(distance) else math.inf


def overlap(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leading part that two tensors of one rank share, from each, and the flat rest of the larger."""
    shared = tuple(slice(min(a, b)) for a, b in zip(left.shape, right.shape, strict=True))
    larger = left if left.size >= right.size else right
    outside = np.ones(larger.shape, bool)
    outside[shared] = False
    return left[shared], right[shared], larger[outside]
