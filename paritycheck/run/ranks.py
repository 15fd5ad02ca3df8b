"""Find the calls that several ranks made together, and let one event stand for each."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from paritycheck.dump.fingerprints import as_bytes, sketch
from paritycheck.dump.opened import Dump, Event, Folder, Stored, Table
from paritycheck.dump.schema import Slot
from paritycheck.dump.sites import (
    OUTPUT,
    is_input,
)
from paritycheck.run.joining import concatenate


@dataclass(eq=False, slots=True)
class Sharded(Event):
    """The first rank's event with its boundary made whole. `grid` has all ranks', by sequence and then tensor rank."""

    grid: list[list[Event]]
    # For a step: the sites at which ranks that should agree do not.
    disagreeing: list[str]


def missing_ranks(dump: Dump) -> list[str]:
    # A job's hosts may know their meeting point by different names, so jobs of one size are counted together.
    jobs: dict[int, Counter[int]] = defaultdict(Counter)
    for _, size, rank in {
        (f.process.job, f.process.world_size, f.process.rank) for f in dump.folders if f.events or f.capped
    }:
        jobs[size][rank] += 1
    # A rank that left a folder without records ran no DiT, as a reward model's does.
    idle = {(f.process.world_size, f.process.rank) for f in dump.folders if not (f.events or f.capped)}
    gaps = []
    for size, ranks in sorted(jobs.items()):
        most = max(ranks.values())
        if (
            absent := next((rank for rank in range(size) if ranks[rank] + ((size, rank) in idle) < most), None)
        ) is not None:
            cause = f"of a job's {size} ranks, rank {absent} did not record any call"
            gaps.append(f"{dump.path}: {cause}. Copy every host's folders into the dump")
    return gaps


def merge_engine_ranks(events: Sequence[Event]) -> list[Event]:
    """The events with each tensor- or sequence-parallel group as one. A group that lacks a rank is left out."""
    groups: dict[object, list[tuple[tuple[int, int], Event]]] = defaultdict(list)
    sizes: dict[object, tuple[int, int]] = {}
    seen: Counter[tuple] = Counter()
    parallel: dict[str, tuple[int, int]] = {}
    for event in events:
        record, process = event.record, event.folder.process
        parallel = event.layout.parallel if record.kind == "call" else parallel
        (sp, sp_size), (tp, tp_size), (cfg, cfg_size) = (parallel.get(axis, (0, 1)) for axis in ("sp", "tp", "cfg"))
        key: object = event
        if sp_size * tp_size > 1:
            replica = process.rank // max(sp_size * tp_size * cfg_size, 1)
            place = process.job, replica, cfg, record.kind, record.request, record.step
            seen[event.folder, place] += 1
            key = place, seen[event.folder, place]
        groups[key].append(((sp, tp), event))
        sizes[key] = sp_size, tp_size
    merged = []
    for key, members in groups.items():
        members.sort(key=lambda member: member[0])
        sp_size, tp_size = sizes[key]
        ranks = [event for _, event in members]
        if sp_size * tp_size <= 1:
            merged += ranks
        elif len(ranks) == len({place for place, _ in members}) == sp_size * tp_size and _same_rows(ranks):
            merged.append(_merge([ranks[start : start + tp_size] for start in range(0, len(ranks), tp_size)]))
    order = {event.folder: place for place, event in enumerate(events)}
    merged.sort(key=lambda event: (order[event.folder], event.record.seq))
    return merged


def merge_sequence_ranks(events: Sequence[Event], whole: Sequence[Event]) -> list[Event]:
    """Merge the sequence-parallel ranks of a trainer or its own sampler, which are known only by what they computed.

    Ranks share a call when they make it with the same cond and timestep, and either have the same latent and different
    tensors inside, or at the same time parts of a latent that is too small to be one of those in `whole`.
    """
    sizes = {_size(event) for event in whole if event.record.kind == "call"}
    together: dict[tuple, list[Event]] = defaultdict(list)
    turns: Counter[tuple] = Counter()
    for event in events:
        record, process = event.record, event.folder.process
        if record.kind != "call" or process.world_size == 1 or not len(event.digests) or event.layout.parallel:
            continue
        if _size(event) not in sizes:
            together[process.job, "parts", record.seq, _inputs(event)[:, 1:].tobytes()].append(event)
        # One rank may have made further calls, such as an evaluation's, so calls are counted by their inputs.
        call = process.job, record.optimizer_steps, record.grad, record.adapters, _inputs(event).tobytes()
        turns[process.rank, call] += 1
        together[call, "whole", turns[process.rank, call]].append(event)
    leaders: dict[Event, Event | None] = {}
    for (_, kind, *_), calls in together.items():
        calls = sorted((call for call in calls if call not in leaders), key=lambda call: call.folder.process.rank)
        if len(calls) > 1 and _same_rows(calls):
            for group in _of_parts(calls, sizes) if kind == "parts" else _of_one_latent(calls):
                leaders |= dict.fromkeys(group) | {group[0]: _merge([[event] for event in group])}
                leaders |= _merge_steps(group)
    return [merged for event in events if (merged := leaders.get(event, event)) is not None]


def _size(event: Event) -> int:
    return math.prod(event.layout.slots[0].shape)


def _of_parts(calls: list[Event], sizes: set[int]) -> list[list[Event]]:
    degree = next((n for n in range(2, len(calls) + 1) if _size(calls[0]) * n in sizes and len(calls) % n == 0), None)
    return [calls[start : start + degree] for start in range(0, len(calls), degree)] if degree else []


def _of_one_latent(calls: list[Event]) -> list[list[Event]]:
    """Ranks that agree throughout merely drew the same row. So a rank that repeats another is in a further group."""
    groups: dict[int, list[Event]] = defaultdict(list)
    repeats: Counter[bytes] = Counter()
    for call in calls:
        repeats[call.digests.tobytes()] += 1
        groups[repeats[call.digests.tobytes()]].append(call)
    return [group for group in groups.values() if len(group) > 1 and _make_one_output(group)]


def _make_one_output(calls: list[Event]) -> bool:
    """Each has all of it, or its share. Ranks with different whole outputs share nothing, and one is at fault."""
    outputs = [output for call in calls if (output := call.site(0, OUTPUT))]
    return len({*map(_output, calls)}) == 1 or sum(math.prod(one.shape) for one in outputs) == _size(calls[0])


def _merge_steps(calls: list[Event]) -> dict[Event, Event | None]:
    """The step follows the sharded call on every rank, with a part of the latent or all of it."""
    found: dict[Event, Event | None] = {}
    for steps in zip(*map(_steps_after, calls), strict=False):
        first, by_rank = steps[0], [[step] for step in steps]
        if not _same_rows(steps):
            break
        if not np.array_equal(first.sketches, steps[1].sketches):
            merged = _merge(by_rank)
        else:
            # Ranks that score a whole latent must agree. Of those that draw the next one, the first may tell the rest.
            merged = _merge([list(steps)])
            if first.record.drew:
                merged.disagreeing.clear()
        found |= dict.fromkeys(steps) | {first: merged}
    return found


def _steps_after(call: Event) -> Iterator[Event]:
    events = call.folder.events
    following = (events[seq] for seq in range(call.record.seq + 1, len(events)))
    return takewhile(lambda event: event.record.kind in ("step", "tap"), following)


def _inputs(event: Event) -> np.ndarray:
    return event.digests[:, event.table.columns[_input_slots(event.table)]]


def _input_slots(table: Table) -> list[int]:
    return [index for site, index in sorted(table.index.items(), key=lambda item: item[1]) if is_input(site)]


def _output(event: Event) -> bytes:
    slot = event.table.index.get(OUTPUT)
    return b"" if slot is None else event.digests[:, event.table.columns[slot]].tobytes()


def _same_rows(events: Sequence[Event]) -> bool:
    return len({(event.record.batch, event.record.rows) for event in events}) == 1


def _merge(grid: list[list[Event]]) -> Sharded:
    """Join the latent and a step's tensors, so that rows can be paired. The rest waits for the partner's shapes."""
    first = grid[0][0]
    slots = list(first.layout.slots)
    digests = first.digests[:, first.table.columns]
    sketches = first.sketches.copy()
    disagreeing = []
    for index, slot in enumerate(slots):
        if index == 0 or slot.role == "step":
            rows = [[[event.site(row, slot.site) for event in line] for line in grid] for row in range(len(digests))]
            parts = [[[part for part in line if part is not None] for line in row] for row in rows]
            if slot.role == "step" and any(not p.equals(line[0]) for row in parts for line in row for p in line):
                disagreeing.append(slot.site)
            wholes = [_whole([line[0] for line in row if line]) for row in parts]
            if wholes and len({whole.shape for whole in wholes}) == 1:
                slots[index] = replace(slot, shape=wholes[0].shape)
                digests[:, index] = np.array([whole.digest for whole in wholes], np.uint64)
            if index == 0 and slots[0].shape != slot.shape:
                sketches[:] = [sketch(values) for whole in wholes if (values := whole.load()) is not None]
    table = flat_table(first.table, tuple(slots))
    return Sharded(first.folder, first.record, table, digests, sketches, grid, disagreeing)


def _whole(parts: list[Stored]) -> Stored:
    """Packed latents are cut along their tokens; images along their height, and videos along their frames."""
    dimensions = len(parts[0].shape)
    if dimensions < 3 or all(part.equals(parts[0]) for part in parts):
        return parts[0]
    return concatenate(parts, 1 if dimensions == 3 else 2) or parts[0]


def flat_table(source: Table, slots: tuple[Slot, ...]) -> Table:
    """The source's layout with other slots, each with its own digest. Equal ones are one object, to share plans."""
    key = tuple((slot.site, slot.dtype, slot.shape) for slot in slots)
    if key not in source.derived:
        source.derived[key] = Table.of(
            replace(source.layout, slots=tuple(replace(slot, source=None) for slot in slots))
        )
    return source.derived[key]


def borrow(folder: Folder, tensor: Stored) -> None:
    """Let a folder serve a value that another rank holds."""
    if tensor.folder is not folder and tensor.digest not in folder.assembled and tensor.load() is not None:
        folder.assembled[tensor.digest] = lambda: as_bytes(np.asarray(tensor.load()))
