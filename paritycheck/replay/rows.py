"""Replay the unequal rows that have values, and hold the others against them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from paritycheck.dump import sites
from paritycheck.dump.reader import Table
from paritycheck.errors import InputError
from paritycheck.measure.limits import unit_of
from paritycheck.measure.modules.views import View
from paritycheck.numerics.casts import relative_distance
from paritycheck.pairing.sites.groups import Group
from paritycheck.progress import Progress
from paritycheck.replay.readings import Reading
from paritycheck.replay.script import NotReplayable, ValuesMissing, script_of
from paritycheck.run.rows import Pair

if TYPE_CHECKING:
    from paritycheck.replay.forward.forced import Replayer

# How many times the replayed rows' largest output difference a row without values may show.
ENVELOPE = 3.0


@dataclass
class Replays:
    readings: list[Reading] = field(default_factory=list)
    rows: int = 0
    # Unequal rows that have only digests inside the DiT.
    without_values: int = 0
    # The largest difference in the DiT's output that such a row may have, as a share of its norm.
    envelope: float = 0.0
    # The coarsest dtype that a replayed row computed in.
    dtype: str | None = None
    doubts: list[str] = field(default_factory=list)


def replay_rows(
    groups: Sequence[Group],
    unlike: Collection[str],
    kinds: Collection[str],
    model: str | None,
    capture: str,
    progress: Progress,
) -> Replays:
    replays, replayer = Replays(), None
    rows = _distinct(groups)
    candidates = [(group, pair) for group, pair, _ in rows if _may_have_values(group, pair)]
    replayed: set[Pair] = set()
    for number, (group, pair) in enumerate(candidates):
        if not group.plan.same_shape[group.plan.at_boundary].all():
            replays.doubts.append(
                "The DiT's inputs have other shapes on the two sides, "
                "so its modules cannot be replayed side by side. Give both the same shapes"
            )
            return replays
        replayer = replayer or _replayer(model)
        script = script_of(View(group, pair), unlike, kinds)
        task = f"replaying row {number + 1} of {len(candidates)}"
        try:
            replays.readings += replayer.replay(script, partial(progress, task))
        except ValuesMissing:
            continue
        except NotReplayable as error:
            replays.doubts.append(f"The differences could not be replayed: {error}")
            return replays
        replayed.add(pair)
        replays.dtype = max(replays.dtype or script.dtype, script.dtype, key=unit_of)
    replays.rows = sum(count for _, pair, count in rows if pair in replayed)
    replays.without_values = sum(count for _, _, count in rows) - replays.rows
    if replays.dtype is None:
        replays.doubts.append(
            "No row that differs has its values and weights on both sides, so nothing could be replayed. "
            f"Capture them with: {capture.replace('--values all', '--values sample')}"
        )
    elif replays.without_values:
        replays.doubts += [
            f"{doubt}. Capture them with: {capture}" for doubt in _unlike_the_replayed(rows, replayed, replays)
        ]
    return replays


def _replayer(model: str | None) -> "Replayer":
    if find_spec("torch") is None:
        raise InputError(
            "--accept runs the trainer's model again, which needs torch and the model's library. "
            "Install them with: pip install torch diffusers"
        )
    from paritycheck.replay.forward.forced import Replayer

    return Replayer(model)


def _distinct(groups: Sequence[Group]) -> list[tuple[Group, Pair, int]]:
    """The pairs that differ inside the DiT, earliest first, each with how many have its very bits."""
    found: dict[tuple, list] = {}
    for group in groups:
        if not all(equal or sites.is_input(site) for site, equal in zip(group.plan.sites, group.equal, strict=True)):
            for pair in group.pairs:
                key = (id(group), *(hash(row.event.digests[row.index].tobytes()) for row in pair))
                found.setdefault(key, [group, pair, 0])[2] += 1
    return sorted(((group, pair, count) for group, pair, count in found.values()), key=lambda row: row[1].step)


def _may_have_values(group: Group, pair: Pair) -> bool:
    inner = np.flatnonzero(~group.equal & ~group.plan.at_boundary & group.plan.same_shape).tolist()
    kept = all(row.event.folder.process.values != "boundary" for row in pair)
    return kept and all(tensor.kept for index in inner[::-1] for tensor in group.plan.tensors(pair, index))


def _unlike_the_replayed(
    rows: Sequence[tuple[Group, Pair, int]], replayed: Collection[Pair], replays: Replays
) -> list[str]:
    """Rows without values must have run the same modules as a replayed row, and their outputs differ as little."""
    assert replays.dtype is not None
    routes = {_route(pair) for pair in replayed}
    distances = {pair: _output_distance(group, pair) for group, pair, _ in rows}
    replays.envelope = ENVELOPE * max(unit_of(replays.dtype), *(distances[pair] for pair in replayed))
    others = [pair for _, pair, _ in rows if pair not in replayed]
    doubts = []
    if strange := [pair for pair in others if _route(pair) not in routes]:
        doubts.append(
            f"{len(strange)} rows without values, first at step {strange[0].step}, "
            "ran other modules or settings than any row that was replayed"
        )
    if far := [pair for pair in others if not distances[pair] <= replays.envelope]:
        doubts.append(
            f"In {len(far)} rows without values, first at step {far[0].step}, the DiT's output differs by up to "
            f"{max(distances[pair] for pair in far):.2g} of its norm, "
            f"where the replayed rows allow {replays.envelope:.2g}"
        )
    return doubts


def _output_distance(group: Group, pair: Pair) -> float:
    distance = 0.0
    for index in np.flatnonzero(group.plan.at_boundary & ~group.equal).tolist():
        if sites.is_output(group.plan.sites[index]):
            values = group.plan.values(pair, index) if group.plan.same_shape[index] else None
            distance = max(
                distance, np.inf if values is None else np.nan_to_num(relative_distance(*values), nan=np.inf)
            )
    return distance


def _route(pair: Pair) -> tuple[int, int]:
    return _route_of(pair.left.event.table), _route_of(pair.right.event.table)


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
