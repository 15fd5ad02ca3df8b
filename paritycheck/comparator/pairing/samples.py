"""Within one side: the rows that are one sample's CFG branches, and the step that followed them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from paritycheck.comparator.pairing.rows import DumpRow, rows_of, timestep_of
from paritycheck.dump.reader import Event, Stored
from paritycheck.dump.sites import is_timestep

RowsByCall = dict[Event, list[DumpRow]]


@dataclass(eq=False, slots=True)
class Step:
    """One sample's step, with the DiT rows that fed it. Consecutive `tap` calls make one step of several parts."""

    parts: list[DumpRow]
    rows: list[DumpRow]

    def site(self, site: str) -> Stored | None:
        return next((found for part in reversed(self.parts) if (found := part.site(site)) is not None), None)

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys(slot.site for part in self.parts for slot in part.event.layout.slots))

    @property
    def event(self) -> Event:
        return self.parts[0].event


def branch_groups(events: Sequence[Event], rows: RowsByCall) -> dict[DumpRow, list[DumpRow]]:
    """For each row of a sampler, every row that it ran for that sample at that step."""
    groups: dict[tuple, list[DumpRow]] = defaultdict(list)
    for calls, step in _visits(events, rows):
        first = calls[0]
        record = first.record
        scope: tuple = (first,)
        if "cfg" in first.layout.parallel:
            scope = (first.folder.path.parent, first.folder.process.job, record.request, record.step)
        samples = step.record.batch if step is not None else _sample_count(calls, rows)
        for call in calls:
            for row in rows[call]:
                groups[scope, row.key, row.position % max(samples, 1)].append(row)
    return {row: group for group in groups.values() for row in group}


def _visits(events: Sequence[Event], rows: RowsByCall) -> Iterator[tuple[list[Event], Event | None]]:
    """Runs of calls on the same latents, each with the step that ended it."""
    calls: list[Event] = []
    identity = None
    for event in events:
        record = event.record
        if record.kind == "call":
            this = event.folder, record.request, record.step, {row.latent.digest for row in rows[event]}
            if calls and this != identity:
                yield calls, None
                calls = []
            calls.append(event)
            identity = this
        elif record.kind == "step" and calls:
            yield calls, event
            calls = []
    if calls:
        yield calls, None


def _sample_count(calls: list[Event], rows: RowsByCall) -> int:
    batch = calls[0].record.batch
    return batch // 2 if len(calls) == 1 and is_joint(batch, rows[calls[0]]) else batch


def is_joint(batch: int, rows: Sequence[DumpRow]) -> bool:
    """A call whose halves have the same latents holds both CFG branches."""
    keys = {row.position: row.key for row in rows}
    return batch % 2 == 0 and all(keys.get((place + batch // 2) % batch) == key for place, key in keys.items())


def tie_steps(events: Sequence[Event], rows: RowsByCall) -> list[Step]:
    return [step for _, own in groupby(events, lambda event: event.folder) for step in _tie(list(own), rows)]


def _tie(events: list[Event], rows: RowsByCall) -> Iterator[Step]:
    if all(event.record.kind == "call" for event in events):
        return
    waiting: dict[int, list[DumpRow]] = defaultdict(list)
    used: dict[int, list[DumpRow]] = {}
    recent: list[DumpRow] = []
    tapped: dict[int, Step] = {}
    after_call = False
    for event in events:
        record = event.record
        if record.kind == "call":
            if not after_call:
                recent, tapped = [], {}
            recent += rows[event]
            for row in rows[event]:
                waiting[row.key].append(row)
        elif record.kind == "tap":
            yield from _tie_tap(event, recent, tapped)
        else:
            steps = [Step([row], _fed_by(row, waiting, used, recent)) for row in rows_of([event])]
            for step in steps:
                for key in {row.key for row in step.rows}:
                    waiting[key] = [row for row in waiting[key] if row not in step.rows]
                    used[key] = step.rows
            yield from steps
        after_call = record.kind == "call"


def _fed_by(
    step: DumpRow, waiting: dict[int, list[DumpRow]], used: dict[int, list[DumpRow]], recent: list[DumpRow]
) -> list[DumpRow]:
    def alike(candidates: list[DumpRow]) -> list[DumpRow]:
        return [row for row in candidates if row.record.grad == step.record.grad]

    unused = waiting.get(step.key, [])
    # Rows from before the last update that no step took, such as a reference pass, fed nothing that is still alive.
    unused = [row for row in unused if row.record.optimizer_steps == unused[-1].record.optimizer_steps]
    candidates = alike(unused) or unused or alike(used.get(step.key, []))
    # A step on another latent than the DiT's is a fault; tie it by position, so that it is judged.
    return _in_position(candidates, step) or candidates or _in_position(alike(recent), step)


def _in_position(candidates: list[DumpRow], step: DumpRow) -> list[DumpRow]:
    batch = step.record.batch
    return [row for row in candidates if row.record.batch % batch == 0 and row.position % batch == step.position]


def _tie_tap(event: Event, recent: list[DumpRow], tapped: dict[int, Step]) -> Iterator[Step]:
    if not recent:
        return
    with_grad = [row for row in recent if row.record.grad]
    last = (with_grad if event.record.grad and with_grad else recent)[-1]
    kind = last.record.instance, last.record.adapters, last.record.grad
    calls = [row for row in recent if (row.record.instance, row.record.adapters, row.record.grad) == kind]
    for row in rows_of([event]):
        fed_by = _in_position(calls, row)
        step = tapped.get(row.position)
        if step is not None and step.rows == fed_by:
            step.parts.append(row)
        else:
            tapped[row.position] = Step([row], fed_by)
            yield tapped[row.position]


def step_indices(rows: Sequence[DumpRow]) -> dict[DumpRow, int]:
    """The engine's step index, or else the timestep's place among those seen, from the highest."""
    indices = {row: row.record.step for row in rows if row.record.step is not None}
    alike: dict[tuple, list[DumpRow]] = defaultdict(list)
    for row in rows:
        if row not in indices:
            alike[tuple(digest for site, digest in row.input_digests().items() if is_timestep(site))].append(row)
    timesteps = [timestep_of(group[0]) or 0.0 for group in alike.values()]
    places = {value: place for place, value in enumerate(sorted(set(timesteps), reverse=True))}
    for group, timestep in zip(alike.values(), timesteps, strict=True):
        indices |= dict.fromkeys(group, places[timestep])
    return indices
