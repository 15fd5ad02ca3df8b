"""Compare the timesteps of two implementations, which may count time in other units or the other way round."""

from collections.abc import Callable, Sequence

import numpy as np

from paritycheck.dump.opened import Stored
from paritycheck.model.units import Unit, nearest_unit
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import epsilon, same_bits
from paritycheck.pairing.sites.takers import takers_of
from paritycheck.run.rows import Pair

# A model that scales its timestep back rounds it a few times in fp32.
_ROUND_TRIP = 4


def _values(pairs: Sequence[Pair], slots: tuple[int, int]) -> tuple[np.ndarray, np.ndarray] | None:
    found = [[pair[side].event.tensor(pair[side].index, slots[side]).load() for pair in pairs] for side in (0, 1)]
    both = [(a.reshape(-1), b.reshape(-1)) for a, b in zip(*found, strict=True) if a is not None and b is not None]
    if not both or any(a.size != b.size for a, b in both):
        return None
    return np.concatenate([a for a, _ in both]), np.concatenate([b for _, b in both])


def unit_between(pairs: Sequence[Pair], slots: tuple[int, int]) -> tuple[Unit, Unit] | None:
    """What turns the right's timestep into the left's, and what turns it back."""
    return None if (values := _values(pairs, slots)) is None else nearest_unit(*values)


def equal_in_units(ours: Stored, theirs: Stored, units: tuple[Unit, Unit]) -> bool:
    if (left := ours.load()) is None or (right := theirs.load()) is None:
        return False
    ways = (units[0], right, left), (units[1], left, right)
    return any(same_bits(one, target) for unit, source, target in ways for one in unit.of(source, target.dtype.name))


def where_taken(
    pairs: Sequence[Pair], slots: tuple[int, int], renames: Sequence[Callable[[str], str]]
) -> tuple[int, int] | None:
    """The slots at which one module receives the timestep on both sides, if it receives other values there.

    Those have one unit, and they show what each model has done to its own input.
    """
    layouts = [row.event.layout for row in pairs[0]]
    ours, theirs = (
        {renames[side](layouts[side].slots[at].module): at for at in takers_of([p[side] for p in pairs], slots[side])}
        for side in (0, 1)
    )
    if (path := next((path for path in reversed(ours) if path in theirs), None)) is None:
        return None
    values = _values(pairs, taken := (ours[path], theirs[path]))
    return taken if values is not None and relative_distance(*values) > _ROUND_TRIP * epsilon("float32") else None
