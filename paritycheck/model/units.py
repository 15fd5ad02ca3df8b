"""The units in which models take their timestep."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from paritycheck.numerics.devices import quotients
from paritycheck.numerics.dtypes import cast, is_float, same_bits, short, widen

_HALVES = ("bfloat16", "float16")
_THOUSAND = np.float32(1000)


@dataclass(frozen=True)
class Unit:
    """How one side's timestep follows from the other's, t."""

    words: str
    # From fp32 values, the results that any device gives, in each order of operations.
    readings: Callable[[np.ndarray], list[np.ndarray]]
    # How many times smaller its range is.
    divisor: float = 1.0

    def of(self, values: np.ndarray, dtype: str) -> list[np.ndarray]:
        return [cast(one, dtype) for one in self.readings(cast(values, "float32"))]


def scaled(divisor: float) -> Unit:
    """A program multiplies by 1000, and does not divide by 0.001."""
    words = f"t / {divisor:g}" if divisor > 1 else f"t * {1 / divisor:g}"
    return Unit(words, lambda t: [*quotients(t, divisor)[divisor < 1 :]], divisor)


SAME = Unit("t", lambda t: [t])
_REVERSED = Unit("1000 - t", lambda t: [_THOUSAND - t])
_REVERSED_SHARE = Unit(
    "(1000 - t) / 1000", lambda t: [*quotients(_THOUSAND - t, 1000), *(1 - one for one in quotients(t, 1000))], 1000
)
_FROM_REVERSED_SHARE = Unit("1000 * (1 - t)", lambda t: [(1 - t) * _THOUSAND, _THOUSAND - t * _THOUSAND], 0.001)
_REST = Unit("1 - t", lambda t: [1 - t])
# Each unit with its inverse.
UNITS: tuple[tuple[Unit, Unit], ...] = (
    (SAME, SAME),
    (scaled(1000), scaled(0.001)),
    (scaled(0.001), scaled(1000)),
    (_REVERSED, _REVERSED),
    (_REVERSED_SHARE, _FROM_REVERSED_SHARE),
    (_FROM_REVERSED_SHARE, _REVERSED_SHARE),
    (_REST, _REST),
)


def nearest_unit(left: np.ndarray, right: np.ndarray) -> tuple[Unit, Unit]:
    """The unit that takes the right's timesteps nearest to the left's, with its inverse."""

    def miss(unit: tuple[Unit, Unit]) -> float:
        ours, theirs = widen(left), widen(unit[0].of(right, "float32")[0])
        return float(np.nan_to_num(np.abs(ours - theirs).sum() / (np.abs(ours) + np.abs(theirs)).sum(), nan=0.0))

    with np.errstate(all="ignore"):
        best = min(UNITS, key=miss)
        # Timesteps that are simply wrong are shown as they are.
        return best if miss(best) < 0.25 * miss(UNITS[0]) else UNITS[0]


@np.errstate(all="ignore")
def rounded_on_its_way(rounded: np.ndarray, exact: np.ndarray) -> str | None:
    """How one timestep gives the other's bits, when it is rounded before it is scaled or made a whole number."""
    if rounded.shape != exact.shape or same_bits(rounded, exact):
        return None
    # Given frames or tokens keep a timestep of their own, which no cast has touched.
    differs = widen(rounded) != widen(exact)
    rounded, exact = (rounded[differs], exact[differs]) if differs.any() else (rounded, exact)
    for half in _HALVES:
        for words, result in _rounded(exact, half):
            if same_bits(cast(result, rounded.dtype.name), rounded):
                return f"cast through {short(half)} {words}"
    return None


def _rounded(exact: np.ndarray, half: str) -> Iterator[tuple[str, np.ndarray]]:
    if not is_float(exact.dtype.name) or np.array_equal(exact, np.trunc(widen(exact))):
        # The fraction that was cut off decides which way the cast went.
        for fraction in (0.0, 0.3, 0.5, 0.7, 0.999):
            yield "before it is made a whole number", np.trunc(widen(cast(widen(exact) + fraction, half)))
    # EDM's models take the log of sigma, whose last bit depends on the library.
    log = (np.log(widen(cast(np.exp(4 * widen(exact)), half))) / 4).astype(np.float32)
    for one in (log, np.nextafter(log, np.inf), np.nextafter(log, -np.inf)):
        yield "as sigma, before log(sigma) / 4 is taken", one
    for unit, inverse in UNITS[1:]:
        narrow = cast(inverse.of(exact, "float32")[0], half)
        words = f"as t, before {unit.words} is taken"
        yield from ((words, one) for one in unit.of(narrow, "float32"))
        yield from ((words, one) for one in unit.of(narrow, half))
