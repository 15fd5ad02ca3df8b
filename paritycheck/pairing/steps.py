"""Pair the two sides' steps, through the rows that fed them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from paritycheck.dump.fingerprints import row_keys, sketch
from paritycheck.dump.sites import (
    DRAWN,
    NEXT,
    SIGMA,
    SIGMA_NEXT,
    SIGMAS,
    STD,
)
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import cast, same_bits
from paritycheck.pairing.samples import Step
from paritycheck.run.rows import DumpRow, Pair

# A step whose next latent no sample has is at fault, and is held against the nearest of this many.
_MOST_SEARCHED = 64


@dataclass(eq=False)
class StepPair:
    left: Step
    right: Step
    # The pairs of the DiT rows that fed it.
    pairs: list[Pair]
    # No other step of the rollout has these rows' inputs, or the next latent tells it from those that do.
    certain: bool = True
    compared: list[str] = field(default_factory=list)
    unequal: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.pairs[0].step

    def values(self, site: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Both sides' values as they are judged: flat, in one convention, and of the sigmas only those in use."""
        if site == SIGMAS:
            return self._sigmas()
        left, right = values_of(self.left, site), values_of(self.right, site)
        if left is None or right is None:
            return None
        if site == STD and (sigmas := self.sigmas) is not None and not same_bits(left, right):
            # Trainers return the std with or without sqrt(-dt); take whichever reading is nearer.
            with np.errstate(invalid="ignore"):
                root = np.sqrt(np.float32(sigmas[0] - sigmas[1]))
            # Not every library rounds a square root correctly.
            roots = root, np.nextafter(root, np.float32(0)), np.nextafter(root, np.float32(np.inf))
            readings = [(left, right), *((left * one, right) for one in roots)]
            return min(readings, key=lambda both: relative_distance(*both))
        if (
            site == NEXT
            and self.right.site(DRAWN) is None
            and not (self.left.event.record.drew or same_bits(left, right))
        ):
            # A tapped sampler rounds its next latent after the step has returned, to store it or for its DiT.
            dtype = self.right.rounded_to or self.pairs[0].right.latent.dtype
            return left, cast(cast(right, dtype), right.dtype.name)
        return left, right

    @property
    def sigmas(self) -> np.ndarray | None:
        """The rollout's sigma and next sigma."""
        return used_sigmas(self.right)

    def _sigmas(self) -> tuple[np.ndarray, np.ndarray] | None:
        left, right = used_sigmas(self.left), used_sigmas(self.right)
        table, index = values_of(self.left, SIGMAS), self.right.event.record.step
        theirs = self.right.site(SIGMAS)
        if left is None and table is not None and index is not None and theirs and theirs.shape == table.shape:
            left = table[index : index + 2]
        return None if left is None or right is None else (left, right)


def values_of(step: Step, site: str) -> np.ndarray | None:
    tensor = step.site(site)
    values = None if tensor is None else tensor.load()
    return None if values is None else values.reshape(-1)


def used_sigmas(step: Step) -> np.ndarray | None:
    sigma, following = values_of(step, SIGMA), values_of(step, SIGMA_NEXT)
    return None if sigma is None or following is None else np.concatenate([sigma[:1], following[:1]])


def steps_by_row(steps: Sequence[Step]) -> dict[DumpRow, list[Step]]:
    by_row: dict[DumpRow, list[Step]] = defaultdict(list)
    for step in steps:
        for row in step.rows:
            by_row[row].append(step)
    return by_row


def _next_marks(step: Step) -> Iterator[int]:
    """The next latent's digest, and then its signs, which survive rounding."""
    if (latent := step.site(NEXT)) is not None:
        yield latent.digest
        if (values := latent.load()) is not None:
            yield row_keys(sketch(values)[None])[0]


class _Candidates:
    """The steps of one class of rows. Samples that share their noise part ways at the next latent."""

    def __init__(self, members: list[DumpRow], by_row: dict[DumpRow, list[Step]], kind: str) -> None:
        steps = dict.fromkeys(step for member in members for step in by_row.get(member, ()))
        # A function's record and hand-placed taps each go with their own kind, where both sides have one.
        self.steps = [step for step in steps if step.event.record.kind == kind] or list(steps)

    @cached_property
    def _by_next(self) -> dict[int, list[Step]]:
        found: dict[int, list[Step]] = defaultdict(list)
        for step in self.steps:
            for mark in _next_marks(step):
                found[mark].append(step)
        return found

    def with_next_of(self, step: Step) -> list[Step]:
        return next(filter(None, map(self._by_next.get, _next_marks(step))), [])


def pair_steps(ours: Sequence[Step], theirs: Sequence[Step], pairs: Sequence[Pair]) -> list[StepPair]:
    """Pair each left step whose rows are all judged, through those rows' partners."""
    pair_of = {pair.recorded[0]: pair for pair in pairs}
    by_row = steps_by_row(theirs)
    members_of = cache(lambda members: set(members))
    candidates_of = cache(lambda members, kind: _Candidates(members, by_row, kind))
    result = []
    for step in ours:
        if not step.rows or not all(row in pair_of for row in step.rows):
            continue
        own = [pair_of[row] for row in step.rows]
        # The smallest class is the most particular: many samples may share a negative branch.
        keys = sorted((pair.members for pair in own), key=len)
        if candidates := next((one for key in keys if (one := candidates_of(key, step.event.record.kind)).steps), None):
            members = [*map(members_of, keys)]
            exact = candidates.steps if len(candidates.steps) == 1 else candidates.with_next_of(step)
            partner = _nearest(step, own, members, exact or candidates.steps, by_row)
            fed = [pair for pair in own if not members_of(pair.members).isdisjoint(partner.rows)]
            # Under CFG parallelism the other branch ran on another rank.
            parallel = "cfg" in partner.rows[0].event.layout.parallel
            result.append(StepPair(step, partner, own if parallel else fed, certain=bool(exact)))
    return result


def _nearest(
    step: Step, own: list[Pair], members: list[set[DumpRow]], steps: list[Step], by_row: dict[DumpRow, list[Step]]
) -> Step:
    if len(steps) == 1:
        return steps[0]

    def remoteness(other: Step) -> tuple:
        distance = 0.0
        ours, theirs = step.site(NEXT), other.site(NEXT)
        if ours is not None and theirs is not None and ours.digest != theirs.digest:
            left, right = ours.load(), theirs.load()
            distance = (
                1.0 if left is None or right is None or left.size != right.size else relative_distance(left, right)
            )
        # Where the cond differs, so does the sample, however near its next latent is.
        covered = all(any(row in rows for rows in members) for row in other.rows)
        chosen = sum(pair.recorded[1] in other.rows for pair in own)
        time = other.event.record.time
        return not covered, distance, -chosen, time > step.event.record.time, -time

    kind = steps[0].event.record.kind
    partners = [other for pair in own for other in by_row.get(pair.recorded[1], ()) if other.event.record.kind == kind]
    return min([*partners, *steps[-_MOST_SEARCHED:]], key=remoteness)
