"""Judge rows that are not replayed, by the few elements that every row keeps of each module's output.

These elements have drifted since the DiT's input, so they show less than a replay does. They can hold a row back, and
never pass a run alone.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from paritycheck.dump import sites
from paritycheck.dump.schema import SITE_SKETCHES
from paritycheck.dump.site_sketches import site_sketches
from paritycheck.dump.tensor_file import open_file
from paritycheck.dump.tokens import SKETCH_ELEMENTS
from paritycheck.measure.limits import unit_of
from paritycheck.numerics.dtypes import is_float
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.pairing.sites.groups import Group
from paritycheck.replay.readings import SHARED_DRIFT, SHARED_FACTOR, STANDARD_ERRORS, Excess, Reading, Sizes
from paritycheck.replay.script import Script
from paritycheck.result.acceptance import Sensitivity
from paritycheck.run.rows import DumpRow, Pair

# How many times the yardstick's a difference may be: over a tensor, and in its worst element.
SIZE_LIMIT, WORST_LIMIT = 3.0, 6.0
# An element that is small by chance, in a channel that is large, must not decide for a tensor.
_TRIMMED = 1 / 16
# From this many times its limit, a difference is called a fault. Below that it is a doubt.
CLEAR = 1.5
SIZE, GAIN, WORST, DOUBT = range(4)


@dataclass(frozen=True)
class Apart:
    """How far a pair's tensors are apart."""

    # The outputs of modules in the order of execution, and then those of the DiT.
    sites: tuple[str, ...]
    # For each site, as shares of its values: SIZE, GAIN, WORST, and the gain's standard error as DOUBT.
    numbers: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Standout:
    site: str
    # As shares of the values.
    size: float
    limit: float
    reach: float


@np.errstate(all="ignore")
def distances(left: np.ndarray, right: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of two matrices with a tensor's elements in each line, of which `counts` are distinct."""
    ordinary = (np.abs(left) < 1e18) & (np.abs(right) < 1e18)
    # Masks hold a dtype's lowest value, which is another in each dtype.
    alike = (np.isnan(left) & np.isnan(right)) | ((left * right > 0) & (np.minimum(np.abs(left), np.abs(right)) > 6e4))
    broken = (~ordinary & ~alike).any(1)
    left, right = np.where(ordinary, left, 0), np.where(ordinary, right, 0)
    squares = np.maximum(np.square(left), np.square(right))
    mean = squares.mean(1, keepdims=True)
    # Behind an activation most elements are near zero, and their errors are those of larger inputs.
    usual = np.quantile(squares, 0.75, axis=1, keepdims=True, method="lower")
    scale = np.sqrt((squares + np.where(usual > 0, usual, mean)) / 2) + 1e-30
    errors, values = (right - left) / scale, left / scale
    top = np.quantile(np.abs(errors), 1 - _TRIMMED, axis=1, keepdims=True, method="lower")
    errors, weight = errors.clip(-top, top), np.square(values).sum(1) + 1e-30
    gain = (errors * values).sum(1) / weight
    rest = np.square((errors - gain[:, None] * values) * values).sum(1)
    worst = (np.abs(right - left) / (np.sqrt((squares + mean) / 2) + 1e-30)).max(1)
    doubt = np.sqrt(rest * left.shape[1] / counts) / weight
    return np.stack([np.sqrt(np.square(errors).mean(1)), gain, np.where(broken, np.inf, worst), doubt], axis=1)


def limits(yardstick: np.ndarray, numbers: np.ndarray, units: np.ndarray | float) -> np.ndarray:
    """What SIZE, GAIN and WORST may be at each site, where rounding alone is known to give the `yardstick`."""
    size = np.maximum(yardstick[:, SIZE], units)
    gain = (
        np.abs(yardstick[:, GAIN]) + SHARED_FACTOR * units + SHARED_DRIFT * size + STANDARD_ERRORS * numbers[:, DOUBT]
    )
    return np.stack([SIZE_LIMIT * size, gain, WORST_LIMIT * np.maximum(yardstick[:, WORST], 2 * size)], axis=1)


def sketches_at(group: Group, pair: Pair, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each side's sketches of these sites of the plan, and whether both have one."""
    found = []
    for side, row in enumerate(pair):
        wanted = row.event.digests[row.index][row.event.table.columns[group.plan.slots[indices, side]]]
        found.append(_sketches(row, pair.recorded[side], wanted))
    return found[0][0], found[1][0], found[0][1] & found[1][1]


def _sketches(row: DumpRow, recorded: DumpRow, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """They are looked up by digest, so a sharded row has those of the tensors that its first rank held whole."""
    source = row.event.grid[0][0] if isinstance(row.event, Assembled) else row.event
    digests, values = site_sketches(source, recorded.index if source is not row.event else row.index)
    if not len(digests):
        return np.zeros((len(wanted), SKETCH_ELEMENTS)), np.zeros(len(wanted), bool)
    order = np.argsort(digests)
    places = order[np.searchsorted(digests, wanted, sorter=order).clip(max=len(digests) - 1)]
    return values[places], digests[places] == wanted


def has_sketches(row: DumpRow) -> bool:
    source = row.event.grid[0][0] if isinstance(row.event, Assembled) else row.event
    return SITE_SKETCHES in open_file(source.path).items


def sketched_sites(group: Group) -> np.ndarray:
    return np.flatnonzero(~group.plan.at_boundary & group.plan.same_shape)


def counts_at(group: Group, pair: Pair, indices: Sequence[int]) -> np.ndarray:
    slots = pair.left.event.layout.slots
    sizes = [math.prod(slots[slot].shape) for slot in group.plan.slots[indices, 0].tolist()]
    return np.clip(sizes, 1, SKETCH_ELEMENTS)


def apart(group: Group, pair: Pair) -> Apart:
    plan, inner = group.plan, sketched_sites(group)
    left, right, known = sketches_at(group, pair, inner.tolist())
    names = [plan.sites[index] for index in inner[known].tolist()]
    numbers = [distances(left[known], right[known], counts_at(group, pair, inner[known].tolist()))]
    for index in np.flatnonzero(plan.at_boundary).tolist():
        if sites.is_output(plan.sites[index]):
            whole = _whole_output(group, pair, index)
            # The budget may have left out the output's values, and the sketches before it then speak for it.
            if whole is not None or not known.any():
                names.append(plan.sites[index])
                numbers.append(np.array([[np.inf, 0, np.inf, 0]]) if whole is None else whole)
    return Apart(tuple(names), np.concatenate(numbers))


def _whole_output(group: Group, pair: Pair, index: int) -> np.ndarray | None:
    if group.equal[index]:
        return np.zeros((1, 4))
    values = group.plan.values(pair, index) if group.plan.same_shape[index] else None
    if values is None or not values[0].size or not is_float(values[0].dtype.name):
        return None
    left, right = (one.reshape(1, -1).astype(np.float64) for one in values)
    return distances(left, right, np.array([left.size]))


class Yardstick:
    """The largest distances at each site, among the rows whose differences are shown to be rounding."""

    def __init__(self) -> None:
        self._most: dict[str, np.ndarray] = {}
        self._tables: dict[tuple[str, ...], np.ndarray] = {}
        # The highest share of a limit that any row has reached.
        self.nearest = 0.0

    def add(self, shown: Apart) -> None:
        self._tables.clear()
        for site, numbers in zip(shown.sites, np.nan_to_num(np.abs(shown.numbers), posinf=0), strict=True):
            self._most[site] = np.maximum(self._most.get(site, 0), numbers)

    def at(self, names: tuple[str, ...]) -> np.ndarray:
        if names not in self._tables:
            self._tables[names] = np.array([self._most.get(site, np.zeros(4)) for site in names]).reshape(-1, 4)
        return self._tables[names]

    def standout(self, row: Apart, unit: float, own: np.ndarray | float = 0.0) -> Standout | None:
        """The first site beyond its limits. `own` is what rounding is known to do to this very row."""
        allowed = limits(np.maximum(self.at(row.sites), own), row.numbers, unit)
        with np.errstate(invalid="ignore"):
            shares = np.nan_to_num(np.abs(row.numbers[:, :DOUBT]) / allowed, nan=np.inf)
        self.nearest = max(self.nearest, float(shares.max(initial=0)))
        if not (beyond := np.flatnonzero(shares.max(1) > 1)).size:
            return None
        # A site that is only just beyond by chance must not take the blame from a fault that follows it.
        first = next((at for at in beyond if shares[at].max() > CLEAR), beyond[0])
        test = int(shares[first].argmax())
        size, reach = float(abs(row.numbers[first, test])), float(shares[first, test])
        return Standout(site=row.sites[first], size=size, limit=float(allowed[first, test]), reach=reach)

    def sensitivity(self, unit: float) -> tuple[Sensitivity | None, float]:
        """The error in a module's scale that would stand out, and the difference in the DiT's output that would."""
        names = tuple(self._most)
        allowed = limits(self.at(names), self.at(names), unit)
        seen = {site: float(min(one[SIZE], one[GAIN])) for site, one in zip(names, allowed, strict=True)}
        at_output = [float(one[SIZE]) for site, one in zip(names, allowed, strict=True) if sites.is_output(site)]
        if all(map(sites.is_output, names)):
            return None, max(at_output, default=0.0)
        worst = max(seen, key=seen.__getitem__)
        found = Sensitivity(typical=median(seen.values()), worst=seen[worst], worst_site=worst)
        return found, max(at_output, default=0.0)


def _between(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return distances(left[None], right[None], np.array([left.size]))[0]


def plain_drift(row: Apart, replayed: Mapping[str, np.ndarray]) -> np.ndarray:
    """At each of the row's sites, how far a plain forward has drifted from an exact one."""
    found = [_between(*replayed[site][1:]) if site in replayed else np.zeros(4) for site in row.sites]
    return np.nan_to_num(np.abs(found), posinf=0)


def fault_at(out: Standout, script: Script, group: Group, replayed: Mapping[str, np.ndarray]) -> Reading | None:
    """Where a row clearly stands out, and one side alone has left the exact forward."""
    if out.reach <= CLEAR or out.site not in replayed:
        return None
    view, index = script.view, group.plan.sites.index(out.site)
    if sites.is_output(out.site):
        captured = group.plan.values(view.pair, index)
    else:
        captured = sketches_at(group, view.pair, [index])[:2]
    if captured is None:
        return None
    errors = [_between(replayed[out.site][side], captured[side].reshape(-1).astype(np.float64)) for side in (0, 1)]
    side = int(errors[1][WORST] >= errors[0][WORST])
    own, other = errors[side], errors[1 - side]
    test = SIZE if own[SIZE] > 2 * other[SIZE] else WORST
    if not own[test] > 2 * other[test]:
        return None
    gain = float(own[GAIN]) if test == SIZE and abs(own[GAIN]) > own[SIZE] * 0.75 else None
    ratio = float(own[test] / max(other[test], unit_of(script.dtype) / 4))
    excess = Excess(test="size", side=side, size=float(own[test]), gain=gain, ratio=ratio)
    owner = next(path for path, unit in view.units.items() if index in unit.outputs)
    sizes = Sizes(excess=excess if np.isfinite(own[WORST]) else Excess(test="finite", side=side))
    return Reading(site=out.site, owner=owner, kind=view.units[owner].left.class_name, sizes=sizes, step=view.pair.step)
