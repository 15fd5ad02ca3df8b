"""Find each row's partner by its inputs. Outputs are never consulted."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from paritycheck.dump.fingerprints import SKETCH_SIZE
from paritycheck.dump.opened import Stored
from paritycheck.numerics.casts import overlap, relate, relative_distance
from paritycheck.numerics.dtypes import cast, same_bits, widen
from paritycheck.pairing.shared_ends import SharedEnds
from paritycheck.run.neighbours import MARGIN, Neighbours, direction_of, distances
from paritycheck.run.rows import Class, DumpRow, time_of

# After one scale is fitted, a latent this close differs by rounding alone, down to bf16.
ROUNDING = 2.0**-8
# A search that fails has looked at the whole rollout. Once it has failed this often, the dumps are unrelated.
MAX_FAILED_SEARCHES = 2000


@dataclass(frozen=True, slots=True)
class Match:
    """`members` is the partner's class. Without one, `candidates` has a row of each class that could be it."""

    members: Class | None = None
    candidates: tuple[DumpRow, ...] = ()


class Index:
    def __init__(self, rows: Iterable[DumpRow]) -> None:
        classes: dict[tuple, Class] = defaultdict(Class)
        for row in sorted(rows, key=time_of):
            classes[tuple(row.input_digests().items())].append(row)
        self._by_latent: dict[int, list[Class]] = defaultdict(list)
        self._by_key: dict[int, list[int]] = defaultdict(list)
        for members in classes.values():
            latent = members[0].latent_digest
            if latent not in self._by_latent:
                self._by_key[members[0].key].append(latent)
            self._by_latent[latent].append(members)
        self._by_inputs = dict(classes)
        self.classes = list(classes.values())
        self._merged: dict[tuple[Class, ...], Class] = {}
        self._neighbours: dict[int, tuple[list[int], Neighbours]] = {}
        self._distances: dict[tuple[int, int], float] = {}
        self._failed_searches = 0
        self._ends = SharedEnds([members[0] for members in self.classes])

    def match(self, row: DumpRow) -> Match:
        return self._among(row, self._with_latent(row, row.latent_digest))

    def match_in_part(self, row: DumpRow) -> Match:
        """This reads every latent, so it is only for a row that must have a partner and has none."""
        latents = dict.fromkeys(self._ends.latents_like(row))
        return self._among(row, [members for latent in latents for members in self._by_latent[latent]])

    def _among(self, row: DumpRow, classes: list[Class]) -> Match:
        if len(classes) <= 1:
            return Match(classes[0] if classes else None)
        inputs = row.input_digests()
        if (exact_class := self._by_inputs.get(tuple(inputs.items()))) is not None:
            return Match(exact_class)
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
        # Classes that differ only in inputs which this row lacks are one class to it.
        if (key := tuple(classes[i] for i in best)) not in self._merged:
            self._merged[key] = Class(sorted((member for members in key for member in members), key=time_of))
        return Match(self._merged[key])

    def same_inputs(self, row: DumpRow, other: DumpRow) -> bool:
        """Whether the latent and the cond are the other row's, but for casts, scale and padding."""
        # One number a row, such as a timestep or a guidance scale, may be in another unit.
        conds = [slot.site for slot in row.event.layout.slots[1:] if slot.role == "input" and len(slot.shape) > 1]
        conds = [site for site in conds if not row.view.is_timestep(site)]
        same_latent = distances(direction_of(other.sketch)[None], direction_of(row.sketch))[0] <= ROUNDING
        return same_latent and all(self._distance(row.site(site), other.site(site)) <= ROUNDING for site in conds)

    def _with_latent(self, row: DumpRow, latent: int) -> list[Class]:
        if latent in self._by_latent:
            return self._by_latent[latent]
        size = math.prod(row.latent.shape)
        bucket = [other for other in self._by_key.get(row.key, ()) if self._size(other) == size]
        direction = direction_of(row.sketch)
        if bucket:
            apart = distances(self._stack(bucket), direction)
            if apart.min() <= ROUNDING:
                # Several latents may round to this one; the cond then decides, or the row is ambiguous.
                close = np.flatnonzero(apart <= apart.min() * 1.05 + 1e-7)
                return [members for i in close for members in self._by_latent[bucket[i]]]
        return self._search(row, size, direction)

    def _search(self, row: DumpRow, size: int, direction: np.ndarray) -> list[Class]:
        if self._failed_searches >= MAX_FAILED_SEARCHES:
            return []
        if size not in self._neighbours:
            latents = [latent for latent in self._by_latent if self._size(latent) == size]
            self._neighbours[size] = latents, Neighbours(self._stack(latents))
        latents, neighbours = self._neighbours[size]
        near = [latents[place] for place in neighbours.near(direction)]
        self._failed_searches += not near
        if len(near) > 1:
            relations = {latent: relate(row.sketch, self._by_latent[latent][0][0].sketch) for latent in near}
            near = [latent for latent, relation in relations.items() if relation and relation.exact] or near
        return [members for latent in near for members in self._by_latent[latent]]

    def _size(self, latent: int) -> int:
        return math.prod(self._by_latent[latent][0][0].latent.shape)

    def _stack(self, latents: list[int]) -> np.ndarray:
        directions = [direction_of(self._by_latent[latent][0][0].sketch) for latent in latents]
        return np.array(directions, np.float32).reshape(-1, SKETCH_SIZE)

    def _nearest_inputs(self, row: DumpRow, classes: list[Class], sites: list[str]) -> list[int]:
        """The classes whose cond is clearly nearest, and among those, whose timestep is.

        Each input has a say of its own, so that one which is wrong for every class does not drown the rest.
        """
        best = set(range(len(classes)))
        timesteps = row.view.timesteps
        for group in ([site for site in sites if site not in timesteps], timesteps):
            agreed = set(best)
            for site in group:
                apart = {i: self._distance(row.site(site), classes[i][0].site(site)) for i in best}
                limit = MARGIN * min(apart.values())
                agreed &= {i for i, distance in apart.items() if distance <= limit}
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


def latest_before(members: Class, row: DumpRow) -> DumpRow:
    """Of rollouts with the same inputs, the trainer is replaying the last one that it could have seen."""
    return members[bisect_right(members, time_of(row), lo=1, key=time_of) - 1]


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
