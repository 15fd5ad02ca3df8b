"""Find each row's partner by its inputs. Outputs are never consulted."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from paritycheck.comparator._casts import overlap, relate, relative_distance
from paritycheck.comparator._rows import Row, is_timestep
from paritycheck.dump._dtypes import cast, same_bits, widen
from paritycheck.dump._reader import Stored

# After one scale is fitted, a latent this close differs by rounding alone, down to bf16.
ROUNDING = 2.0**-8
# A latent this close is the same latent after fp8 or added noise. Where several are, the cond decides.
NEAR = 0.2
# How many times further the runner-up must be.
MARGIN = 3.0
# The nearest-neighbour search is linear in the rollout. Once it has failed this often, the dumps are unrelated.
MAX_FAILED_SEARCHES = 2000
_NEIGHBOURS = 16

# Rows with identical inputs, in time order.
Class = list[Row]


@dataclass(frozen=True, slots=True)
class Match:
    """`members` is the partner's class. Without one, `candidates` has a row of each class that could be it."""

    members: Class | None = None
    candidates: tuple[Row, ...] = ()


class Index:
    def __init__(self, rows: Iterable[Row]) -> None:
        classes: dict[tuple, Class] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row.record.time):
            classes[tuple(row.input_digests().items())].append(row)
        self._by_latent: dict[int, list[Class]] = defaultdict(list)
        self._by_key: dict[int, list[int]] = defaultdict(list)
        for inputs, members in classes.items():
            latent = inputs[0][1] if inputs else 0
            if latent not in self._by_latent:
                self._by_key[members[0].key].append(latent)
            self._by_latent[latent].append(members)
        self._directions: dict[int, tuple[list[int], np.ndarray]] = {}
        self._distances: dict[tuple[int, int], float] = {}
        self._failed_searches = 0

    def match(self, row: Row) -> Match:
        inputs = row.input_digests()
        classes = self._with_latent(row, next(iter(inputs.values()), 0))
        if len(classes) <= 1:
            return Match(classes[0] if classes else None)
        theirs = [members[0].input_digests() for members in classes]
        sites = list(inputs)[1:]
        # Equal digests need no values; look for them before anything is loaded.
        exact = [
            i for i, other in enumerate(theirs) if all(other.get(site, inputs[site]) == inputs[site] for site in sites)
        ]
        best = exact or self._nearest_inputs(row, classes, sites)
        shared = {tuple(theirs[i].get(site) for site in inputs) for i in best}
        if len(shared) > 1:
            return Match(candidates=tuple(classes[i][0] for i in best))
        if len(best) == 1:
            return Match(classes[best[0]])
        return Match(sorted((member for i in best for member in classes[i]), key=lambda member: member.record.time))

    def same_inputs(self, row: Row, other: Row) -> bool:
        """Whether the latent and the cond are the other row's, but for casts, scale and padding."""
        # One number a row, such as a timestep or a guidance scale, may be in another unit.
        conds = [slot.site for slot in row.event.layout.slots[1:] if slot.role == "input" and len(slot.shape) > 1]
        conds = [site for site in conds if not is_timestep(site)]
        same_latent = _distances(_direction(other.sketch)[None], _direction(row.sketch))[0] <= ROUNDING
        return same_latent and all(self._distance(row.site(site), other.site(site)) <= ROUNDING for site in conds)

    def _with_latent(self, row: Row, latent: int) -> list[Class]:
        if latent in self._by_latent:
            return self._by_latent[latent]
        size = math.prod(row.latent.shape)
        bucket = [other for other in self._by_key.get(row.key, ()) if self._size(other) == size]
        direction = _direction(row.sketch)
        if bucket:
            distances = _distances(self._stack(bucket), direction)
            if distances.min() <= ROUNDING:
                # Several latents may round to this one; the cond then decides, or the row is ambiguous.
                close = np.flatnonzero(distances <= distances.min() * 1.05 + 1e-7)
                return [members for i in close for members in self._by_latent[bucket[i]]]
        return self._search(row, size, direction)

    def _search(self, row: Row, size: int, direction: np.ndarray) -> list[Class]:
        if self._failed_searches >= MAX_FAILED_SEARCHES:
            return []
        if size not in self._directions:
            latents = [latent for latent in self._by_latent if self._size(latent) == size]
            self._directions[size] = latents, self._stack(latents) if latents else np.empty((0, len(direction)))
        latents, directions = self._directions[size]
        nearest = np.argsort(directions @ -direction)[:_NEIGHBOURS]
        distances = _distances(directions[nearest], direction)
        near = [latents[i] for i in nearest[distances <= min(NEAR, MARGIN * distances.min(initial=NEAR))]]
        if near:
            relations = {latent: relate(row.sketch, self._by_latent[latent][0][0].sketch) for latent in near}
            casts = [latent for latent, relation in relations.items() if relation is not None and relation.exact]
            return [members for latent in casts or near for members in self._by_latent[latent]]
        self._failed_searches += 1
        return []

    def _size(self, latent: int) -> int:
        return math.prod(self._by_latent[latent][0][0].latent.shape)

    def _stack(self, latents: list[int]) -> np.ndarray:
        return np.stack([_direction(self._by_latent[latent][0][0].sketch) for latent in latents])

    def _nearest_inputs(self, row: Row, classes: list[Class], sites: list[str]) -> list[int]:
        """The classes whose cond is clearly nearest, and among those, whose timestep is.

        Each input has a say of its own, so that one which is wrong for every class does not drown the rest.
        """
        best = set(range(len(classes)))
        for group in ([s for s in sites if not is_timestep(s)], [s for s in sites if is_timestep(s)]):
            agreed = set(best)
            for site in group:
                distances = {i: self._distance(row.site(site), classes[i][0].site(site)) for i in best}
                agreed &= {i for i, distance in distances.items() if distance <= MARGIN * min(distances.values())}
            if not agreed:
                break
            best = agreed
        return sorted(best)

    def _distance(self, ours: Stored | None, theirs: Stored | None) -> float:
        if ours is None or theirs is None or ours.digest == theirs.digest:
            return 0.0
        key = ours.digest, theirs.digest
        if key not in self._distances:
            self._distances[key] = _input_distance(ours, theirs)
        return self._distances[key]


def latest_before(members: Class, row: Row) -> Row:
    """Of rollouts with the same inputs, the trainer is replaying the last one that it could have seen."""
    return next((member for member in reversed(members) if member.record.time <= row.record.time), members[0])


def _direction(sketch: np.ndarray) -> np.ndarray:
    finite = np.where(np.isfinite(sketch), sketch, 0).astype(np.float64)
    return (finite / (np.linalg.norm(finite) or 1.0)).astype(np.float32)


def _distances(directions: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return np.linalg.norm(directions - direction, axis=1)


def _input_distance(ours: Stored, theirs: Stored) -> float:
    """0 for a cast, with or without zero padding; 1 where there are no values to go by."""
    left, right = ours.load(), theirs.load()
    if left is None or right is None or left.ndim != right.ndim:
        return 1.0
    ours_shared, theirs_shared, rest = overlap(left, right)
    is_cast = same_bits(cast(theirs_shared, ours.dtype), ours_shared) or same_bits(
        cast(ours_shared, theirs.dtype), theirs_shared
    )
    # One prompt can be the start of another, so what lies beyond the shared part counts a little.
    beyond = 0.01 * np.count_nonzero(widen(rest)) / max(left.size, right.size, 1)
    return beyond + (0.0 if is_cast else min(relative_distance(ours_shared, theirs_shared), 1.0))
