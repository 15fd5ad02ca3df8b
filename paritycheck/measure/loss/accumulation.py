"""What happened to a gradient between the backward passes that made it and the optimizer's step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from paritycheck.dump.loss import Accumulation
from paritycheck.measure.limits import rounding_level
from paritycheck.numerics.dtypes import widen
from paritycheck.run.jobs import JobUpdate

Fate = Literal[
    # The optimizer was given the sum of the passes, times one positive factor or with its largest elements cut off.
    "summed",
    # Before a later pass, what the earlier ones had made was cleared, multiplied, or changed in another way.
    "cleared",
    "rescaled",
    "changed",
    # The first pass added to the gradient of the update before.
    "carried",
    # After the last pass it was zeroed, had its sign turned, got a factor for each weight, or became something else.
    "zeroed",
    "turned",
    "uneven",
    "other",
]
# A factor below this is a clip's, and one above it may be the rounding of a gradient in half precision.
_BITES = 0.99
# The least distance that counts. Clipping and unscaling round each element a few times.
_FLOOR = 1e-3


@dataclass(frozen=True)
class Followed:
    update: int
    seen: Accumulation
    fate: Fate
    # By which the sum was multiplied, where it is this rank's own.
    factor: float | None = None


def _factor(target: np.ndarray, source: np.ndarray, level: float) -> float | None:
    if not source.any():
        return None
    factor = float(np.vdot(target, source) / np.vdot(source, source))
    return factor if np.linalg.norm(target - factor * source) <= level * np.linalg.norm(target) else None


def _factor_below_a_cut(given: np.ndarray, source: np.ndarray, level: float) -> float | None:
    """Also where elements were clipped by value, which leaves many at the largest magnitude."""
    if (factor := _factor(given, source, level)) is not None:
        return factor
    cut = np.abs(given) == np.abs(given).max()
    factor = _factor(given[~cut], source[~cut], level)
    if (np.sign(given[cut]) != np.sign(source[cut])).any() or (factor is None and source[~cut].any()):
        return None
    if factor is None:
        return _factor(given, source, math.inf)
    return factor if (factor * np.abs(source[cut]) >= (1 - level) * np.abs(given[cut])).all() else None


def _arrays(seen: Accumulation) -> np.ndarray:
    return widen(np.frombuffer(seen.elements, "<f4")).reshape(4, len(seen.groups), -1)


def _followed(number: int, seen: Accumulation, others: Sequence[Accumulation]) -> Followed | None:
    own = _arrays(seen)
    (made, left, carried, given), level = own, max(_FLOOR, rounding_level(seen.dtype))
    if not (made.any() and np.isfinite(own).all()):
        return None
    if not given.any():
        return Followed(number, seen, "zeroed")
    # A weight whose gradient is dropped is frozen, and `untrained-weights` tells whether it always is.
    kept = given.any(1)
    # Ranks may add their gradients up by hand, after the backward pass.
    ranks = [own, sum((_arrays(other) for other in others), own)] if others else [own]

    # Each parameter group may be clipped on its own.
    groups = [kept & np.equal(seen.groups, group) for group in set(np.array(seen.groups)[kept])]

    def factor_of(index: int) -> float | None:
        """The least of the groups' factors."""
        for arrays in ranks:
            found = [_factor_below_a_cut(given[group], arrays[index][group], level) for group in groups]
            if None not in found:
                return min(factor for factor in found if factor is not None)
        return None

    if (factor := factor_of(0)) is not None:
        return Followed(number, seen, "summed" if factor > 0 else "turned", _factor(given[kept], made[kept], level))
    if factor_of(1) is not None:
        causes: dict[Fate, object] = {"cleared": seen.cleared, "rescaled": seen.rescaled, "carried": carried.any()}
        return Followed(number, seen, next((fate for fate, shown in causes.items() if shown), "changed"))
    factors = [_factor(*both, level) for both in zip(given[kept], left[kept], strict=True)]
    if any(factor is not None and factor < 0 for factor in factors):
        return Followed(number, seen, "turned")
    return Followed(number, seen, "other" if None in factors else "uneven")


def followed(update: JobUpdate) -> Iterator[Followed]:
    """One for each step of each rank whose gradient was followed."""
    for rank, steps in sorted(update.steps.items()):
        for index, step in enumerate(steps):
            if (seen := step.accumulation) is None:
                continue
            theirs = (own[index].accumulation for other, own in update.steps.items() if other != rank and own[index:])
            others = [a for a in theirs if a and (a.groups, len(a.elements)) == (seen.groups, len(seen.elements))]
            if found := _followed(update.number, seen, others):
                yield found


def clip_factor(update: JobUpdate, may_be_scaled: bool) -> float | None:
    """What clipping multiplied the gradient by: 1 where it did not bite. None where that is not known."""
    if (first := next(followed(update), None)) is None:
        return None
    if first.seen.clips:
        factor = math.prod(clip.factor for clip in first.seen.clips)
    elif first.factor is None or first.factor <= 0 or may_be_scaled:
        return None
    else:
        # FSDP1 and many programs clip in their own way. A whole divisor is an average's.
        divisor = 1 / first.factor
        factor = 1.0 if abs(divisor - round(divisor)) < 1e-4 * divisor else first.factor
    return None if factor <= 0 else factor if factor < _BITES else 1.0
