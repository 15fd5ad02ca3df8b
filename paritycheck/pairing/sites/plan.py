"""Decide which site on the left is which on the right. One plan serves every pair of the same two layouts."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np

from paritycheck.dump.opened import Stored, Table
from paritycheck.dump.schema import Layout, Slot
from paritycheck.dump.sites import (
    OUTPUT,
    in_module,
    input_name,
    is_input,
)
from paritycheck.model.units import SAME, Unit, scaled
from paritycheck.numerics.dtypes import cast, is_float, same_bits
from paritycheck.pairing.implementations import differ, families_on
from paritycheck.pairing.sites.mixed import mixed_sites
from paritycheck.pairing.sites.tables import cut_on_one_side, equal_as_wholes, takes_no_rows
from paritycheck.pairing.sites.timesteps import equal_in_units, unit_between, where_taken
from paritycheck.pairing.sites.unknown_family import discover_renames, untrusted_sites
from paritycheck.run.rows import Pair

JUDGED_ROLES = ("input", "output")
_SAMPLED_PAIRS = 32

# Turns a recorded module path into the one that reports use.
Rename = Callable[[str], str]


@dataclass(frozen=True, eq=False)
class Plan:
    sites: list[str]
    # For each site, its slot on the left and on the right.
    slots: np.ndarray
    same_dtype: np.ndarray
    same_shape: np.ndarray
    # Which sites are the DiT's own inputs and outputs.
    at_boundary: np.ndarray
    renames: tuple[Rename, Rename]
    # Both sides run one DiT class.
    same_class: bool
    # For a site's index, another pair of slots that may stand for it: rows of a flattened batch, or a whole table.
    alternatives: dict[int, tuple[int, int]] = field(default_factory=dict)
    # For a site's index, what turns the right's value into the left's, and what turns it back.
    units: dict[int, tuple[Unit, Unit]] = field(default_factory=dict)
    # For a timestep that is compared as a module receives it: that module, and the slots of the model's own input.
    taken: dict[int, tuple[str, tuple[int, int]]] = field(default_factory=dict)
    # The indices of the outputs whose sign was turned round, which takes their values.
    negated: tuple[int, ...] = ()
    # The indices of the sites that a module made from nothing with rows, or that are the DiT's two-dimensional inputs.
    tables: tuple[int, ...] = ()
    one_sided: tuple[list[str], list[str]] = ([], [])
    incomparable: list[str] = field(default_factory=list)
    # It is for off-policy rows, where an update explains every other difference.
    inputs_only: bool = False

    def tensors(self, pair: Pair, index: int) -> tuple[Stored, Stored]:
        ours, theirs = _tensors(pair, *self.slots[index].tolist())
        is_flattened = self.same_shape[index] and ours.shape != theirs.shape and not self.at_boundary[index]
        return ours, replace(theirs, shape=ours.shape) if is_flattened else theirs

    def given(self, pair: Pair, index: int) -> tuple[Stored, Stored]:
        """An input as the models were given it."""
        return _tensors(pair, *self.taken[index][1]) if index in self.taken else self.tensors(pair, index)

    def values(self, pair: Pair, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Both sides' values in the left's unit, where both were kept."""
        ours, theirs = self.tensors(pair, index)
        if (left := ours.load()) is None or (right := theirs.load()) is None:
            return None
        if index in self.units and left.size and right.size:
            readings = self.units[index][0].of(right, right.dtype.name if is_float(right.dtype.name) else "float32")
            right = next((one for one in readings if same_bits(cast(one, left.dtype.name), left)), readings[0])
        return left, right

    def equal(self, pair: Pair) -> np.ndarray:
        """For each site, whether the pair is bit-exact there."""
        left, right = pair.left, pair.right
        ours, theirs, comparable = _columns(self, left.event.table, right.event.table)
        equal = left.event.digests[left.index][ours] == right.event.digests[right.index][theirs]
        equal &= comparable
        for index, slots in self.alternatives.items():
            one, other = _tensors(pair, *slots)
            equal[index] |= (one.digest, one.dtype) == (other.digest, other.dtype)
        for index, units in self.units.items():
            equal[index] = comparable[index] and equal_in_units(*self.tensors(pair, index), units)
        for index in (index for index in self.negated if comparable[index] and not equal[index]):
            # Where the budget left out its values, the last module's output speaks for it.
            if not self.tensors(pair, index)[1].kept:
                equal[index] = equal[~self.at_boundary][-1:].any()
        for index in (index for index in self.tables if comparable[index] and not equal[index]):
            # An input may also be equal as a whole since it was not shuffled with its rows. That moves the output.
            harmless = not self.at_boundary[index] or OUTPUT not in self.sites or equal[self.sites.index(OUTPUT)]
            equal[index] = harmless and equal_as_wholes(pair, *self.slots[index].tolist())
        return equal


@lru_cache(maxsize=2)
def _columns(plan: Plan, left: Table, right: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each side's, and whether a site can be equal at all. A plan's pairs are compared one after the other."""
    return left.columns[plan.slots[:, 0]], right.columns[plan.slots[:, 1]], plan.same_dtype & plan.same_shape


def _tensors(pair: Pair, left: int, right: int) -> tuple[Stored, Stored]:
    return pair.left.event.tensor(pair.left.index, left), pair.right.event.tensor(pair.right.index, right)


def family_renames(left: Layout, right: Layout) -> tuple[Rename, Rename]:
    families = families_on(left, right) if differ(left, right) else None
    return (_renaming(families[0].renames), _renaming(families[1].renames)) if families else (str, str)


def _renaming(rules: Sequence[tuple[str, str]]) -> Rename:
    def rename(path: str) -> str:
        for pattern, replacement in rules:
            path = re.sub(pattern, replacement, path)
        return path

    return rename if rules else str


def site_name(slot: Slot, rename: Rename) -> str:
    return in_module(slot.site, slot.module, rename(slot.module))


def sample_of(pairs: Sequence[Pair]) -> Sequence[Pair]:
    return pairs[:: -(-len(pairs) // _SAMPLED_PAIRS)]


def make_plan(pairs: Sequence[Pair], inputs_only: bool = False, skipped: Collection[str] = ()) -> Plan:
    """The plan for pairs that share their two layouts. One for the inputs only leaves out those that are `skipped`."""
    left, right = pairs[0].left.event.layout, pairs[0].right.event.layout
    families, two_implementations = families_on(left, right), differ(left, right)
    renames = family_renames(left, right)
    sample, view = sample_of(pairs), pairs[0].left.view
    if two_implementations and families is None and not inputs_only:
        found = discover_renames(sample)
        renames = str, lambda path: found.get(path, path)
    ours, theirs = _slots_by_site(left, renames[0]), _slots_by_site(right, renames[1])
    if inputs_only:
        # An update may also have changed an input that is trained. The latent and the timestep never are.
        learned = {site for pair in pairs for site in pair.left.record.learned if not view.is_timestep(site)}
        learned = learned - {left.slots[0].site} | {*skipped}
        ours, theirs = ({s: at for s, at in own.items() if is_input(s) and s not in learned} for own in (ours, theirs))
    shared = [site for site in ours if site in theirs]
    options = {site: _slot_pairs(left, ours[site], right, theirs[site], two_implementations) for site in shared}
    left_out: set[str] = set()
    if two_implementations and families is None:
        left_out = untrusted_sites(sample, {site: slots[0] for site, slots in options.items()})
    elif two_implementations and families is not None:
        # A site of one side alone can be named too, such as a mask that the engine's DiT takes and ignores.
        names = {site: (site, site) for site in theirs}
        names |= {site: (site, renames[0](left.slots[slots[0]].module)) for site, slots in ours.items()}
        patterns = families[0].incomparable + families[1].incomparable
        left_out = {s for s in names if any(fnmatchcase(n, p) or n == p for n in names[s] for p in patterns)}
    rowless = takes_no_rows(left)
    tables = set()
    for site in shared:
        a, b = left.slots[options[site][0][0]], right.slots[options[site][0][1]]
        if a.module in rowless or (a.role == "input" and len(a.shape) == 2):
            tables.add(site)
            left_out |= {site} if cut_on_one_side(pairs[0], a, b) else set()
    left_out |= mixed_sites(pairs, options)
    sites = [site for site in shared if site not in left_out]
    units: dict[int, tuple[Unit, Unit]] = {}
    taken: dict[int, tuple[str, tuple[int, int]]] = {}
    for index, site in enumerate(sites if two_implementations else ()):
        if families is None and view.is_timestep(site):
            if not inputs_only and (slots := where_taken(sample, options[site][0], renames)):
                taken[index], options[site] = (renames[0](left.slots[slots[0]].module), options[site][0]), [slots]
            elif (unit := unit_between(sample, options[site][0])) and unit[0] is not SAME:
                units[index] = unit
        elif families is not None and is_input(site):
            scales = [family.input_scales.get(input_name(site), 1.0) for family in families]
            if scales[0] != scales[1]:
                units[index] = scaled(scales[1] / scales[0]), scaled(scales[0] / scales[1])
    chosen = [(left.slots[options[site][0][0]], right.slots[options[site][0][1]]) for site in sites]
    return Plan(
        sites=sites,
        slots=np.array([options[site][0] for site in sites], dtype=np.intp).reshape(-1, 2),
        same_dtype=np.array([a.dtype == b.dtype for a, b in chosen], dtype=bool),
        same_shape=np.array([_fits(a, b, two_implementations) for a, b in chosen], dtype=bool),
        at_boundary=np.array([not a.module or index in taken for index, (a, _) in enumerate(chosen)], dtype=bool),
        renames=renames,
        same_class=left.model == right.model,
        alternatives={index: options[site][1] for index, site in enumerate(sites) if len(options[site]) > 1},
        units=units,
        taken=taken,
        negated=tuple(index for index, site in enumerate(sites) if site in pairs[0].right.view.negated),
        tables=tuple(index for index, site in enumerate(sites) if site in tables and chosen[index][0].split),
        one_sided=(
            [site for site in ours if site not in theirs and site not in left_out],
            [site for site in theirs if site not in ours and site not in left_out],
        ),
        incomparable=[site for site in ours | theirs if site in left_out],
        inputs_only=inputs_only,
    )


def _slots_by_site(layout: Layout, rename: Rename) -> dict[str, list[int]]:
    slots: dict[str, list[int]] = defaultdict(list)
    for index, slot in enumerate(layout.slots):
        if slot.role in JUDGED_ROLES:
            slots[site_name(slot, rename)].append(index)
    return slots


def _fits(ours: Slot, theirs: Slot, two_implementations: bool) -> bool:
    """Inside the DiT, another implementation may hold the same elements with dimensions flattened."""
    if not ours.module and 0 in (*ours.shape, *theirs.shape) and len(ours.shape) == len(theirs.shape):
        # Rows of several lengths have 0 for that axis, and their digests tell the rest.
        return all(a == b or not a * b for a, b in zip(ours.shape, theirs.shape, strict=True))
    flattened = two_implementations and bool(ours.module) and len(ours.shape) != len(theirs.shape)
    return ours.shape == theirs.shape or (flattened and math.prod(ours.shape) == math.prod(theirs.shape))


def _slot_pairs(
    left: Layout, ours: list[int], right: Layout, theirs: list[int], two_implementations: bool
) -> list[tuple[int, int]]:
    """The pairs of slots whose shapes fit; failing that, one pair, to be reported as a shape mismatch."""
    fitting = [(a, b) for a in ours for b in theirs if _fits(left.slots[a], right.slots[b], two_implementations)]
    return fitting or [(ours[-1], theirs[-1])]
