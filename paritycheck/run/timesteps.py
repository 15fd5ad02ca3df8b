"""What only a series of calls shows of a model's timestep: which input it is, and which way it runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from paritycheck.dump.opened import Dump, Event, Folder, Table
from paritycheck.run.neighbours import direction_of
from paritycheck.run.rows import DumpRow, rows_of, timesteps_of

# One step keeps more of a latent than this, and unrelated latents agree less.
CORRELATED = 0.15
_STEPS_LOOKED_AT = 64
_upward: WeakKeyDictionary[Folder, bool] = WeakKeyDictionary()


def level_of(row: DumpRow) -> float | None:
    """The timestep as a number that falls along a trajectory. Of tokens' own timesteps, the noisiest counts."""
    if (values := timesteps_of(row)) is None:
        return None
    if (folder := row.event.folder) not in _upward:
        rises = [after > before for before, after in _steps_in_time(folder)]
        _upward[folder] = sum(rises) > 2 * (len(rises) - sum(rises))
    return -float(values.min()) if _upward[folder] else float(values.max())


def _sampling(folder: Folder) -> Iterator[DumpRow]:
    """The first row of each step, which may take several calls."""
    calls = (event for event in folder.events if event.record.kind == "call" and not event.record.grad)
    rows = (row for call in calls for row in rows_of([call])[:1])
    return islice((next(alike) for _, alike in groupby(rows, DumpRow.timestep)), _STEPS_LOOKED_AT)


def _steps_in_time(folder: Folder) -> list[tuple[float, float]]:
    """The timesteps before and after each step to a new latent.

    A trainer may replay latents, or noise them afresh, in any order. So the steps between latents that it never trains
    count, and failing those, the steps that drew noise.
    """
    with_grad = (event for event in folder.events if event.record.kind == "call" and event.record.grad)
    trained = {row.key for row in rows_of(with_grad)}
    seen: set[int] = set()
    untrained, drawn, rows = [], [], list(_sampling(folder))
    times = sorted({float(values.mean()) for row in rows if (values := timesteps_of(row)) is not None})
    # From one trajectory's end to the next one's start is no step, though the two latents can be alike.
    ends = {times[0], times[-1]} if len(times) > 2 else None
    for row, later in pairwise(rows):
        seen.add(row.latent_digest)
        if later.latent_digest not in seen and direction_of(row.sketch) @ direction_of(later.sketch) > CORRELATED:
            before, after = timesteps_of(row), timesteps_of(later)
            if before is not None and after is not None and not np.array_equal(before, after):
                step = float(before.mean()), float(after.mean())
                if {*step} == ends:
                    continue
                untrained += [step] * trained.isdisjoint((row.key, later.key))
                drawn += [step] * later.record.drew_before
    return untrained or drawn


def settle_timesteps(dumps: Sequence[Dump]) -> None:
    """Of several inputs that could be the timestep, it is the one that changes from call to call."""
    calls = [
        event
        for dump in dumps
        for folder in dump.folders
        for event in folder.events
        if event.table.view.open_role == "timestep" and len(event.digests)
    ]
    for candidates in {call.table.view.candidates for call in calls}:
        own = [call for call in calls if call.table.view.candidates == candidates]
        changes = _changes([call for call in own if not call.record.grad] or own, candidates)
        (site, most), (_, following) = changes.most_common(2)
        if most > 2 * following:
            tables = {table: _with_timestep(table, site) for table in {call.table for call in own}}
            for call in own:
                call.table = tables[call.table]


def _changes(calls: Sequence[Event], candidates: Sequence[str]) -> Counter[str]:
    changes = Counter(dict.fromkeys(candidates, 0))
    for call, later in pairwise(calls):
        for site in candidates:
            before, after = call.site(0, site), later.site(0, site)
            changes[site] += before is not None and after is not None and before.digest != after.digest
    return changes


def _with_timestep(table: Table, site: str) -> Table:
    return Table.of(replace(table.layout, view=table.view.with_timestep(site)))
