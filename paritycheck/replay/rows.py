"""Replay some of the unequal rows, and hold all the others against them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from paritycheck.dump import sites
from paritycheck.dump.opened import Dump, Table
from paritycheck.dump.tokens import ITEM_SIZES
from paritycheck.errors import InputError
from paritycheck.measure.limits import unit_of
from paritycheck.measure.modules.views import View
from paritycheck.pairing.sites.groups import Group
from paritycheck.progress import Progress
from paritycheck.replay import sketches
from paritycheck.replay.doubts import EVERY_VALUE, Doubt, NotReplayable, thinned
from paritycheck.replay.readings import Reading
from paritycheck.replay.script import Script, ValuesMissing, script_of
from paritycheck.replay.sketches import Apart, Standout, Yardstick
from paritycheck.replay.weights import Weights
from paritycheck.result.acceptance import ROUNDING, Sensitivity
from paritycheck.run.rows import Pair
from paritycheck.words import counted

if TYPE_CHECKING:
    from paritycheck.replay.forward.replayer import Replayer

# Of the rows that kept tokens, this many are replayed, and more where some ran other modules or weights.
REPLAYED = 4
# The most rows that are replayed because they stand out.
SECOND_LOOKS = 8


@dataclass(frozen=True)
class Means:
    """What the user gave the replay."""

    kinds: Collection[str]
    model: str | None
    weights: Weights
    device: str | None
    dumps: tuple[Dump, ...]


@dataclass
class Replays:
    readings: list[Reading] = field(default_factory=list)
    rows: int = 0
    # Unequal rows that were only held against the replayed ones, and the faults that would show in them.
    without_values: int = 0
    sensitivity: Sensitivity | None = None
    # The largest difference in the DiT's output that such a row may have, as a share of its values.
    envelope: float = 0.0
    # The coarsest dtype that a replayed row computed in.
    dtype: str | None = None
    doubts: list[Doubt] = field(default_factory=list)
    # Doubts about rows that were not replayed. A fault that is found would explain them.
    of_other_rows: list[Doubt] = field(default_factory=list)


@dataclass(eq=False)
class _Row:
    group: Group
    pair: Pair
    # How many pairs have its very bits.
    count: int = 0

    @cached_property
    def kept(self) -> tuple[bool, bool]:
        """Whether both sides have all its values, and whether they have at least some tokens at every site."""
        plan, whole = self.group.plan, True
        inner = np.flatnonzero(~self.group.equal & ~plan.at_boundary & plan.same_shape).tolist()
        for tensor in (tensor for index in inner[::-1] for tensor in plan.tensors(self.pair, index)):
            if not tensor.kept:
                whole = False
                if tensor.dtype in ITEM_SIZES and not tensor.has_tokens:
                    return False, False
        return whole and all(row.event.folder.process.values != "boundary" for row in self.pair), True

    @property
    def route(self) -> tuple[int, int]:
        return _route_of(self.pair.left.event.table), _route_of(self.pair.right.event.table)

    @cached_property
    def is_sketched(self) -> bool:
        return all(map(sketches.has_sketches, self.pair))

    def apart(self) -> Apart:
        return sketches.apart(self.group, self.pair)


def replay_rows(groups: Sequence[Group], unlike: Collection[str], means: Means, progress: Progress) -> Replays:
    rows = _distinct(groups)
    judge = _Judge(unlike, means, progress)
    replays = judge.replays
    try:
        for row in _chosen(rows):
            judge.replay(row)
        others = [row for row in rows if row not in judge.replayed]
        replays.of_other_rows = [*judge.hold(others)] if judge.replayed else [_nothing_kept(rows)]
    except NotReplayable as error:
        replays.doubts.append(error.doubt)
        return replays
    replays.rows = sum(row.count for row in judge.replayed)
    replays.without_values = sum(row.count for row in rows) - replays.rows
    return replays


def _nothing_kept(rows: Sequence[_Row]) -> Doubt:
    recorded = [one.event for row in rows for one in row.pair.recorded]
    if any("sp" in event.layout.parallel for event in recorded):
        cause = "A sequence-parallel engine keeps no tokens by default, so nothing could be replayed"
        return Doubt(cause, {"--values": ["sample"]})
    text = "No row that differs has its values on both sides, so nothing could be replayed"
    is_default = any(event.folder.process.values == "boundary" for event in recorded)
    return Doubt(text, {"--values": ["sample"]} if is_default else EVERY_VALUE)


def _chosen(rows: Sequence[_Row]) -> Iterator[_Row]:
    """Every row that has all its values. Of those with tokens, one of each kind, and some from early to late steps."""
    yield from (row for row in rows if row.kept[0])
    with_tokens = [row for row in rows if row.kept == (False, True)]
    kinds = {(row.route, *(one.record.weights for one in row.pair)): row for row in reversed(with_tokens)}
    chosen = [*kinds.values()]
    steps = Counter(row.pair.step for row in chosen)
    while len(chosen) < min(REPLAYED, len(with_tokens)):
        rest = (row for row in with_tokens if row not in chosen)
        chosen.append(max(rest, key=lambda row: (min(abs(row.pair.step - s) for s in steps), -steps[row.pair.step])))
        steps[chosen[-1].pair.step] += 1
    yield from sorted(chosen, key=lambda row: row.pair.step)


class _Judge:
    def __init__(self, unlike: Collection[str], means: Means, progress: Progress) -> None:
        self._unlike, self._means, self._progress = unlike, means, progress
        self.replays = Replays()
        self.replayed: set[_Row] = set()
        self._yardstick = Yardstick()

    @cached_property
    def _replayer(self) -> "Replayer":
        if find_spec("torch") is None:
            raise InputError(
                "--accept runs the trainer's model again, which needs torch and the model's library. "
                "Install them with: pip install torch diffusers"
            )
        from paritycheck.replay.forward.replayer import Replayer

        return Replayer(self._means.model, self._means.weights, self._means.device)

    def _script(self, row: _Row) -> Script:
        if not (row.group.plan.same_shape | row.group.equal)[row.group.plan.at_boundary].all():
            raise NotReplayable(
                "the DiT's inputs have other shapes on the two sides, "
                "so its modules cannot be replayed side by side. Give both the same shapes"
            )
        return script_of(View(row.group, row.pair), self._unlike, self._means.kinds, self._means.weights)

    def replay(self, row: _Row) -> bool:
        script, replays = self._script(row), self.replays
        try:
            replays.readings += self._replayer.replay(
                script, partial(self._progress, f"replaying row {len(self.replayed) + 1}")
            )
        except ValuesMissing:
            return False
        self.replayed.add(row)
        replays.dtype = max(replays.dtype or script.dtype, script.dtype, key=unit_of)
        return True

    def hold(self, others: Sequence[_Row]) -> Iterator[Doubt]:
        """The other rows must have run the same modules as a replayed row, and differ as little at each of them."""
        if not others:
            return
        routes = {row.route for row in self.replayed}
        if strange := [row for row in others if row.route not in routes]:
            yield Doubt(
                f"{counted(len(strange), 'row')} without values, first at step {strange[0].pair.step}, "
                "ran other modules or settings than any row that was replayed",
                EVERY_VALUE,
            )
        bare = sum(not row.is_sketched for row in others)
        if bare and any(row.is_sketched for row in (*self.replayed, *others)):
            yield thinned(f"The budget left {counted(bare, 'row')} with digests alone", self._means.dumps)
            others = [row for row in others if row.is_sketched]
        for row in self.replayed:
            self._yardstick.add(row.apart())
        unit = unit_of(self.replays.dtype or "float32")
        standing = self._standing_out(others, unit)
        for _ in range(SECOND_LOOKS):
            if not standing or not self._look_again(next(iter(standing)), unit):
                break
            standing = self._standing_out([*standing][1:], unit)
        self.replays.sensitivity, self.replays.envelope = self._yardstick.sensitivity(unit)
        if standing:
            row, out = next(iter(standing.items()))
            yield Doubt(
                f"In {counted(len(standing), 'row')} without values, the two sides differ by more than the replayed "
                f"rows show to be rounding: at step {row.pair.step}, by {out.size:.3g} of its values at {out.site}, "
                f"where {out.limit:.3g} is allowed",
                EVERY_VALUE,
            )

    def _standing_out(self, rows: Sequence[_Row], unit: float) -> dict[_Row, Standout]:
        """The farthest first."""
        found = {}
        for done, row in enumerate(rows, 1):
            if out := self._yardstick.standout(row.apart(), unit):
                found[row] = out
            self._progress("checking the other rows", done, len(rows))
        return dict(sorted(found.items(), key=lambda item: -item[1].reach))

    def _look_again(self, row: _Row, unit: float) -> bool:
        """Whether a replay shows that a row which stands out only magnifies rounding more. The yardstick then grows."""
        before = len(self.replays.readings)
        if row.kept[1] and self.replay(row) and any(one.sizes.excess for one in self.replays.readings[before:]):
            return False
        script = self._script(row)
        try:
            replayed = self._replayer.sketch(script)
        except ValuesMissing:
            return False
        own = sketches.apart(row.group, row.pair)
        out = self._yardstick.standout(own, unit, sketches.plain_drift(own, replayed))
        if out is None:
            self._yardstick.add(own)
        # An accepted cause can make a difference that a replay with nothing forced does not have.
        elif set(self._means.kinds) == {ROUNDING}:
            self.replays.readings += filter(None, [sketches.fault_at(out, script, row.group, replayed)])
        return out is None


def _distinct(groups: Sequence[Group]) -> list[_Row]:
    """The pairs that differ inside the DiT, earliest first."""
    found: dict[tuple, _Row] = {}
    for group in groups:
        if not all(equal or sites.is_input(site) for site, equal in zip(group.plan.sites, group.equal, strict=True)):
            for pair in group.pairs:
                key = (id(group), *(hash(row.event.digests[row.index].tobytes()) for row in pair))
                found.setdefault(key, _Row(group, pair)).count += 1
    return sorted(found.values(), key=lambda row: row.pair.step)


@lru_cache(maxsize=256)
def _route_of(table: Table) -> int:
    """What a call ran, whatever its sizes were. Whole numbers among settings are often counters."""
    layout = table.layout
    outputs = {(slot.site, slot.dtype) for slot in layout.slots if slot.role == "output"}
    settings = [
        (module.path, module.cls, *(item for item in module.settings.items() if type(item[1]) is not int))
        for module in layout.modules
    ]
    return hash((frozenset(outputs), *settings))
