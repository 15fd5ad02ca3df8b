"""Compare the judged pairs site by site, and add up the outcome."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from paritycheck.dump.opened import Stored
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.distances import combine, measure
from paritycheck.pairing.sites.groups import Group
from paritycheck.pairing.sites.plan import Plan
from paritycheck.progress import Progress
from paritycheck.result import Difference, Site, Tensors
from paritycheck.run.rows import Pair

# About this many of a tensor's values give its site's distance.
_ELEMENTS = 2048
# The pairs whose kept tokens are read for the sites' distances.
_SAMPLED_PAIRS = 4


@dataclass
class _SiteCount:
    example: tuple[Stored, Stored]
    unequal: bool = False
    mixed_dtypes: bool = False
    dtype_mismatches: int = 0
    shape_mismatches: int = 0
    steps: dict[int, list[int]] = field(default_factory=lambda: defaultdict(lambda: [0, 0]))
    difference: Difference | None = None
    distance: float | None = None


class Tally:
    def __init__(self) -> None:
        self._counts: dict[str, _SiteCount] = {}

    def add(self, site: str, tensors: tuple[Stored, Stored], step: int, compared: int, exact: int) -> None:
        """Count tensors of one dtype and shape. `tensors` is an example, and an unequal one if there is any."""
        count = self._counts.setdefault(site, _SiteCount(tensors))
        if exact < compared:
            if not count.unequal:
                count.example, count.unequal = tensors, True
            count.mixed_dtypes |= any(a.dtype != b.dtype for a, b in zip(tensors, count.example, strict=True))
            count.dtype_mismatches += (compared - exact) * (tensors[0].dtype != tensors[1].dtype)
            count.shape_mismatches += (compared - exact) * (tensors[0].shape != tensors[1].shape)
        count.steps[step][0] += compared
        count.steps[step][1] += exact

    def measure(self, site: str, left: np.ndarray, right: np.ndarray) -> None:
        count, difference = self._counts[site], measure(left, right)
        count.difference = difference if count.difference is None else combine(count.difference, difference)
        # A norm costs more than all of the above, and a part of one tensor shows the course of the error.
        if count.distance is None:
            stride = left.size // _ELEMENTS | 1
            self.add_distance(site, left.reshape(-1)[::stride], right.reshape(-1)[::stride])

    def add_distance(self, site: str, left: np.ndarray, right: np.ndarray) -> None:
        if math.isfinite(distance := relative_distance(left, right)):
            self._counts[site].distance = max(distance, self._counts[site].distance or 0.0)

    def sites(self) -> tuple[Site, ...]:
        return tuple(
            Site(
                site=site,
                compared=sum(compared for compared, _ in count.steps.values()),
                bit_exact=sum(exact for _, exact in count.steps.values()),
                dtype_mismatches=count.dtype_mismatches,
                shape_mismatches=count.shape_mismatches,
                dtypes=(count.example[0].dtype, count.example[1].dtype),
                shapes=(count.example[0].shape, count.example[1].shape),
                steps=tuple((step, compared, exact) for step, (compared, exact) in sorted(count.steps.items())),
                difference=count.difference,
                distance=count.distance,
                mixed_dtypes=count.mixed_dtypes,
            )
            for site, count in self._counts.items()
        )


def totals(sites: Sequence[Site]) -> Tensors:
    return Tensors(
        compared=sum(site.compared for site in sites),
        bit_exact=sum(site.bit_exact for site in sites),
        dtype_mismatches=sum(site.dtype_mismatches for site in sites),
        shape_mismatches=sum(site.shape_mismatches for site in sites),
    )


def tally_groups(groups: Sequence[Group], progress: Progress) -> Tally:
    tally = Tally()
    by_plan: dict[Plan, list[Group]] = defaultdict(list)
    for group in groups:
        by_plan[group.plan].append(group)
    for plan, alike in by_plan.items():
        _count(tally, plan, alike)
    unequal = [(group, pair) for group in groups if not group.equal.all() for pair in group.pairs]
    for done, (group, pair) in enumerate(unequal, 1):
        for index in _measurable(group, pair):
            if (values := group.plan.values(pair, index)) is not None and values[0].shape == values[1].shape:
                tally.measure(group.plan.sites[index], *values)
        progress("measuring", done, len(unequal))
    sampled = ((group, pair) for group, pair in unequal if _is_sampled(pair))
    for group, pair in islice(sampled, _SAMPLED_PAIRS):
        for index in np.flatnonzero(~group.equal & group.plan.same_shape & ~group.plan.at_boundary).tolist():
            left, right = (tensor.tokens() for tensor in group.plan.tensors(pair, index))
            if left and right and left.grid == right.grid:
                tally.add_distance(group.plan.sites[index], left.values, right.values)
    return tally


def _is_sampled(pair: Pair) -> bool:
    return all(f"{row.key:016x}" in row.event.folder.sampled_keys for row in pair)


def _count(tally: Tally, plan: Plan, groups: list[Group]) -> None:
    compared: dict[int, int] = defaultdict(int)
    exact: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(plan.sites), np.int64))
    for group in groups:
        for step, count in Counter(pair.step for pair in group.pairs).items():
            compared[step] += count
            exact[step] += count * group.equal
    for index, site in enumerate(plan.sites):
        tensors = plan.tensors(groups[0].pairs[0], index)
        for step, count in compared.items():
            tally.add(site, tensors, step, count, int(exact[step][index]))


def keeps_all_values(pair: Pair) -> bool:
    return pair.left.event.folder.process.values == pair.right.event.folder.process.values == "all"


def _measurable(group: Group, pair: Pair) -> list[int]:
    kept = keeps_all_values(pair) | group.plan.at_boundary
    return np.flatnonzero(~group.equal & group.plan.same_shape & kept).tolist()
