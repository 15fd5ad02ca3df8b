"""Within one side: the step that followed each sample's rows, and its place in the schedule."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from operator import attrgetter

import numpy as np

from paritycheck.dump.fingerprints import digest_array, row_keys, sketch
from paritycheck.dump.opened import Event, Stored, Table
from paritycheck.dump.sites import DRAWN, GUIDED, NEXT, OUTPUT, SAMPLE
from paritycheck.model.parts import Part, generated, parts_of
from paritycheck.numerics.dtypes import cast
from paritycheck.numerics.guidance import fit
from paritycheck.run.rows import DumpRow, rows_of
from paritycheck.run.timesteps import level_of

_STEPS_TRIED = 64

RowsByCall = dict[Event, list[DumpRow]]


@dataclass(eq=False, slots=True)
class Step:
    """One sample's step, with the DiT rows that fed it. Consecutive `tap` calls make one step of several parts."""

    parts: list[DumpRow]
    rows: list[DumpRow]
    # For a tapped sampler that rounds its next latent after the step has returned: the dtype that it rounds to.
    rounded_to: str | None = None

    def site(self, site: str) -> Stored | None:
        return next((found for part in reversed(self.parts) if (found := part.site(site)) is not None), None)

    @property
    def sites(self) -> list[str]:
        slots = (slot for part in self.parts for slot in part.event.layout.slots)
        return list(dict.fromkeys(slot.site for slot in slots if slot.role != "argument"))

    @property
    def event(self) -> Event:
        return self.parts[0].event


def tie_steps(events: Sequence[Event], rows: RowsByCall) -> list[Step]:
    steps = []
    for _, own in groupby(events, lambda event: event.folder):
        tied = list(_tie(list(own), rows))
        dtype = _rounding_between(tied)
        for step in tied:
            step.rounded_to = dtype
        steps += tied
    return steps


def _rounding_between(steps: list[Step]) -> str | None:
    """The half precision in which a sampler is seen to go on from the latents that its tapped steps drew."""
    drawing = [step for step in steps if step.event.record.drew and step.site(DRAWN) is None]
    samples = {sample.digest for step in drawing if (sample := step.site(SAMPLE))}
    for drawn in (step.site(NEXT) for step in drawing[:_STEPS_TRIED]):
        if drawn is not None and drawn.digest in samples:
            return None
        if drawn is not None and (values := drawn.load()) is not None:
            for dtype in ("bfloat16", "float16"):
                if digest_array(cast(cast(values, dtype), drawn.dtype)) in samples:
                    return dtype
    return None


def _tie(events: list[Event], rows: RowsByCall) -> Iterator[Step]:
    if all(event.record.kind == "call" for event in events):
        return
    waiting: dict[int, list[DumpRow]] = defaultdict(list)
    used: dict[int, list[DumpRow]] = {}
    recent: list[DumpRow] = []
    tapped: dict[int, Step] = {}
    after_call = False
    key_of = _step_keys(events, rows)
    for event in events:
        record = event.record
        if record.kind == "call":
            if not after_call:
                recent, tapped = [], {}
            recent += rows[event]
            for row in rows[event]:
                waiting[key_of(row)].append(row)
        elif record.kind == "tap":
            yield from _tie_tap(event, recent, tapped)
        else:
            yield from _tie_step(event, waiting, used, recent, key_of)
        after_call = record.kind == "call"


def _step_keys(events: list[Event], rows: RowsByCall) -> Callable[[DumpRow], int]:
    """How a row finds the key of its step's latent. An editing model takes that as a part of its own."""
    steps = [event for event in events if event.record.kind == "step" and SAMPLE in event.table.index]
    shapes = {table.layout.slots[table.index[SAMPLE]].shape for table in {step.table for step in steps}}
    sizes, keys = {*map(math.prod, shapes)}, cache(lambda: {row.key for row in rows_of(steps)})
    parts: dict[Table, list[Part]] = {}
    for table in {event.table for event in events if event in rows and event.layout.slots}:
        if math.prod(whole := table.layout.slots[0].shape) not in sizes:
            parts[table] = [part for shape in shapes for part in parts_of(whole, shape)]

    @cache
    def key_of_part(row: DumpRow) -> int:
        if not parts.get(row.event.table) or (latent := row.latent.load()) is None:
            return row.key
        found = (row_keys(sketch(part.of(latent))[None])[0] for part in parts[row.event.table])
        return next((key for key in found if key in keys()), row.key)

    return key_of_part if any(parts.values()) else attrgetter("key")


def _tie_step(
    event: Event,
    waiting: dict[int, list[DumpRow]],
    used: dict[int, list[DumpRow]],
    recent: list[DumpRow],
    key_of: Callable[[DumpRow], int],
) -> list[Step]:
    def alike(rows: list[DumpRow]) -> list[DumpRow]:
        return [row for row in rows if row.record.grad == event.record.grad]

    batch, rows = event.record.batch, rows_of([event])
    pools: dict[int, list[DumpRow]] = {}
    for key in {row.key for row in rows}:
        # Rows from before the last update that no step took, such as a reference pass, fed nothing that is still alive.
        unused = waiting[key] = [
            row for row in waiting[key] if row.record.optimizer_steps == waiting[key][-1].record.optimizer_steps
        ]
        pools[key] = alike(unused) or unused or alike(used.get(key, []))
    placed = {key: _by_position(pool, batch) for key, pool in pools.items()}
    # A step on another latent than the DiT's is a fault; tie it by position, so that it is judged.
    others = _by_position(alike(recent), batch)
    steps = [
        Step([row], _one_pass(row, placed[row.key].get(row.position) or pools[row.key] or others.get(row.position, [])))
        for row in rows
    ]
    taken: dict[int, dict[DumpRow, None]] = defaultdict(dict)
    for row in (row for step in steps for row in step.rows):
        taken[key_of(row)][row] = None
    for key, own in taken.items():
        waiting[key], used[key] = [row for row in waiting[key] if row not in own], list(own)
    return steps


def _by_position(rows: list[DumpRow], batch: int) -> dict[int, list[DumpRow]]:
    placed: dict[int, list[DumpRow]] = defaultdict(list)
    for row in rows:
        if batch and row.record.batch % batch == 0:
            placed[row.position % batch].append(row)
    return placed


def _pass_of(row: DumpRow) -> tuple:
    record = row.record
    return record.instance, record.adapters, record.grad, record.weights, record.label


def _one_pass(step: DumpRow, rows: list[DumpRow]) -> list[DumpRow]:
    """Where the policy and a reference both ran on a step's latent, the rows whose outputs it was given."""
    passes: dict[tuple, list[DumpRow]] = defaultdict(list)
    for row in rows:
        passes[_pass_of(row)].append(row)
    if len(passes) < 2 or (guided := step.values(GUIDED)) is None:
        return rows

    def misfit(own: list[DumpRow]) -> float:
        if not (outputs := generated([row.values(OUTPUT) for row in own], guided.shape, guided)):
            return math.inf
        return float(np.nan_to_num(fit(guided, outputs).left_over, nan=math.inf))

    return min(reversed(passes.values()), key=misfit)


def _tie_tap(event: Event, recent: list[DumpRow], tapped: dict[int, Step]) -> Iterator[Step]:
    if not recent:
        return
    with_grad = [row for row in recent if row.record.grad]
    last = (with_grad if event.record.grad and with_grad else recent)[-1]
    placed = _by_position([row for row in recent if _pass_of(row) == _pass_of(last)], event.record.batch)
    for row in rows_of([event]):
        fed_by = placed.get(row.position, [])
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
            alike[row.timestep()].append(row)
    timesteps = [level_of(group[0]) or 0.0 for group in alike.values()]
    places = {value: place for place, value in enumerate(sorted(set(timesteps), reverse=True))}
    for group, timestep in zip(alike.values(), timesteps, strict=True):
        indices |= dict.fromkeys(group, places[timestep])
    return indices
