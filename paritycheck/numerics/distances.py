"""The size of the difference between two tensors of one shape."""

import math
from functools import reduce

import numpy as np

from paritycheck.numerics.dtypes import cast, epsilon, is_float, widen
from paritycheck.result import Difference, HeatMap

# The distance of a NaN or an infinity from a number.
INFINITE_ULPS = 2**63 - 1
ULP_EDGES = (1, 2, 4, 16, 256)
# Elements at a time, which bounds the float64 temporaries.
BLOCK = 1 << 20
HEAT_MAP_SIZE = (48, 96)

_EDGES = np.array(ULP_EDGES, np.uint64)
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def measure(left: np.ndarray, right: np.ndarray) -> Difference:
    """With two dtypes, `max_ulps` is 0 exactly when the coarser tensor is a cast of the finer."""
    flat_left, flat_right = left.reshape(-1), right.reshape(-1)
    tally = RunningDifference(left.shape)
    for start in range(0, left.size, BLOCK):
        tally.add(flat_left[start : start + BLOCK], flat_right[start : start + BLOCK])
    return tally.difference()


class RunningDifference:
    """One tensor's difference, gathered from consecutive flat blocks."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.seen = self.count = self.max_ulps = 0
        self.max_abs = self.total = self.scale = 0.0
        self.ulps = np.zeros(len(ULP_EDGES) + 1, np.int64)
        self.first: int | None = None

    def add(self, left: np.ndarray, right: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            self.scale = max(self.scale, _largest(right))
            places = _unequal(left, right).nonzero()[0]
            if len(places):
                gaps, ulps = _distances(left[places], right[places])
                self.first = self.seen + int(places[0]) if self.first is None else self.first
                self.count += len(places)
                self.max_abs = max(self.max_abs, float(gaps.max()))
                self.total += float(gaps.sum())
                self.max_ulps = max(self.max_ulps, min(int(ulps.max()), INFINITE_ULPS))
                self.ulps += np.bincount(_EDGES.searchsorted(ulps), minlength=len(self.ulps))
        self.seen += len(left)

    def difference(self) -> Difference:
        return Difference(
            tensors=1,
            elements=self.seen,
            count=self.count,
            max_abs=self.max_abs,
            mean_abs=self.total / max(self.seen, 1),
            max_rel=self.max_abs / self.scale if self.scale else (math.inf if self.max_abs else 0.0),
            max_ulps=self.max_ulps,
            ulps=tuple(self.ulps.tolist()),
            first_index=None if self.first is None else tuple(map(int, np.unravel_index(self.first, self.shape))),
        )


def combine(a: Difference, b: Difference) -> Difference:
    elements = a.elements + b.elements
    return Difference(
        tensors=a.tensors + b.tensors,
        elements=elements,
        count=a.count + b.count,
        max_abs=max(a.max_abs, b.max_abs),
        mean_abs=(a.mean_abs * a.elements + b.mean_abs * b.elements) / max(elements, 1),
        max_rel=max(a.max_rel, b.max_rel),
        max_ulps=max(a.max_ulps, b.max_ulps),
        ulps=tuple(map(sum, zip(a.ulps, b.ulps, strict=True))) if a.ulps and b.ulps else a.ulps or b.ulps,
        first_index=b.first_index if a.first_index is None else a.first_index,
    )


def heat_map(site: str, left: np.ndarray, right: np.ndarray) -> HeatMap:
    """The last dimension runs across, and all the others down."""
    if not left.size:
        return HeatMap(site=site, shape=left.shape, cells=())
    width = next((size for size in reversed(left.shape) if size > 1), 1)
    height = left.size // width
    rows, columns = min(height, HEAT_MAP_SIZE[0]), min(width, HEAT_MAP_SIZE[1])
    cells = np.zeros(rows * columns)
    flat_left, flat_right = left.reshape(-1), right.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, left.size, BLOCK):
            a, b = flat_left[start : start + BLOCK], flat_right[start : start + BLOCK]
            places = _unequal(a, b).nonzero()[0]
            down, across = np.divmod(places + start, width)
            targets = down * rows // height * columns + across * columns // width
            np.maximum.at(cells, targets, _distances(a[places], b[places])[0])
    return HeatMap(site=site, shape=left.shape, cells=tuple(map(tuple, cells.reshape(rows, columns).tolist())))


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(_UNSIGNED[values.itemsize])


def _is_complex(left: np.ndarray, right: np.ndarray) -> bool:
    return "c" in (left.dtype.kind, right.dtype.kind)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def _parts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (values.real, values.imag) if values.dtype.kind == "c" else (values, np.zeros(values.shape, np.float32))


def _unequal(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if _is_complex(left, right):
        return reduce(np.logical_or, map(_unequal, _parts(left), _parts(right)))
    if left.dtype == right.dtype:
        return _bits(left) != _bits(right)
    if _is_whole(left) and _is_whole(right):
        return left != right
    a, b = widen(left), widen(right)
    return (_bits(a) != _bits(b)) & ~(np.isnan(a) & np.isnan(b))


def _largest(values: np.ndarray) -> float:
    """The largest finite magnitude."""
    if values.itemsize == 2 and not _is_whole(values):
        # numpy has no fast half-precision arithmetic, but magnitudes order as their bits do.
        bits = _bits(values)
        top = max(int(bits.max()) & 0x7FFF, int(bits.view(np.int16).max()) & 0x7FFF)
        if math.isfinite(largest := float(np.uint16(top).view(values.dtype))):
            return largest
    elif values.dtype == np.float32 and math.isfinite(largest := max(float(values.max()), -float(values.min()))):
        return largest
    sizes = np.abs(widen(values))
    return float(sizes.max(initial=0.0, where=np.isfinite(sizes)))


def _distances(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Absolute differences as float64, and ULPs as uint64."""
    if _is_complex(left, right):
        real, imaginary = map(_distances, _parts(left), _parts(right))
        return np.hypot(real[0], imaginary[0]), np.maximum(real[1], imaginary[1])
    if _is_whole(left) and _is_whole(right):
        # float64 cannot tell neighbouring 64-bit integers apart.
        a, b = left.astype(np.uint64), right.astype(np.uint64)
        steps = np.where(left > right, a - b, b - a)
        return steps.astype(np.float64), steps
    a, b = left.astype(np.float64), right.astype(np.float64)
    gaps = np.abs(a - b)
    if left.dtype != right.dtype:
        coarser = max(filter(is_float, (left.dtype.name, right.dtype.name)), key=epsilon)
        left, right = cast(left, coarser), cast(right, coarser)
    ulps = _ulps(left, right)
    if not math.isfinite(gaps.sum()):
        alike = (a == b) | (np.isnan(a) & np.isnan(b))
        apart = ~alike & ~(np.isfinite(a) & np.isfinite(b))
        gaps[alike], gaps[apart], ulps[apart] = 0.0, np.inf, INFINITE_ULPS
        ulps[alike] = np.minimum(ulps[alike], 1)
    return gaps, ulps


def _ulps(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Steps between floats of one dtype. The two zeros count as one step apart, since their bits differ."""
    a, b = _bits(left).astype(np.uint64), _bits(right).astype(np.uint64)
    steps = np.maximum(a, b) - np.minimum(a, b)
    sign = np.uint64(1 << (8 * left.itemsize - 1))
    crossing = (a ^ b) >= sign
    if crossing.any() and left.dtype.name != "float8_e8m0fnu":
        steps[crossing] = np.maximum((a[crossing] & ~sign) + (b[crossing] & ~sign), 1)
    return steps
