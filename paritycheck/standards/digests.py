"""Fold a dump's digests into the few that a standard keeps.

Rows are summed, so neither their order nor their spread over ranks and calls matters.
"""

import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest

from paritycheck.dump.opened import Event, Folder, Stored, Table
from paritycheck.dump.schema import FROM_NUMBER, Side
from paritycheck.dump.sites import TIMESTEP
from paritycheck.numerics.dtypes import widen
from paritycheck.result.standards import Departure
from paritycheck.standards.format import SideDigests

# What a standard keeps for each side, from the start of the run.
MAX_STEPS = 200
MAX_MARKS = 8000

_ALPHABET = string.ascii_letters + string.digits + "+/"
_JUDGED_ROLES = ("input", "output", "step")


@dataclass(eq=False)
class _Step:
    started: int
    sums: dict[Table, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    """One side of a run: for each step, in order of time, its start and a digest for each site."""

    rows: int
    total: int
    sites: tuple[str, ...]
    steps: dict[str, tuple[int, np.ndarray]]

    def summary(self) -> SideDigests:
        marked = max(MAX_MARKS // max(len(self.sites), 1), 1)
        steps = {
            label: f"{_sum(digests):016x} {_marks(digests) if index < marked else ''}".rstrip()
            for index, (label, (_, digests)) in enumerate(self.steps.items())
            if index < MAX_STEPS
        }
        return SideDigests(rows=self.rows, total=f"{self.total:016x}", sites=_names_digest(self.sites), steps=steps)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser. Without it, a sum would not tie a digest to its site or its row."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _sum(values: np.ndarray) -> int:
    return int(values.sum(dtype=np.uint64))


def _marks(digests: np.ndarray) -> str:
    return "".join(_ALPHABET[value >> 58] + _ALPHABET[value >> 52 & 63] for value in digests.tolist())


def _names_digest(sites: Sequence[str]) -> str:
    return f"{xxh3_64_intdigest(repr(tuple(sites)).encode()):016x}"


def _judged_slots(table: Table) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The sites of a layout, their columns, and a key for each that stands for its name, dtype and shape."""
    slots = {index: slot for index, slot in enumerate(table.layout.slots) if slot.role in _JUDGED_ROLES}
    # Standards have never hashed a call's plain numbers.
    slots = {index: slot for index, slot in slots.items() if slot.from_dtypes != FROM_NUMBER}
    keys = [xxh3_64_intdigest(f"{slot.site} {slot.dtype} {slot.shape}".encode()) for slot in slots.values()]
    return [slot.site for slot in slots.values()], table.columns[list(slots)], np.array(keys, np.uint64)


def _labels(events: Sequence[Event]) -> Iterator[list[str]]:
    """Each row's step, and how often its model had changed by then. A step or a tap goes with the call before it."""
    seen: dict[tuple[object, ...], dict[str | None, int]] = {}
    latest: dict[Folder, list[str]] = {}
    timesteps: dict[int, str] = {}
    for event in events:
        record, rows = event.record, range(len(event.digests))
        if record.kind != "call":
            before = latest.get(event.folder) or ["before any call"]
            yield [before[row % len(before)] for row in rows]
            continue
        weights = seen.setdefault((event.folder, record.instance, record.adapters == ()), {})
        version = record.optimizer_steps or weights.setdefault(record.weights, len(weights))
        if record.step is None:
            steps = [_timestep_label(_timestep(event, row), timesteps) for row in rows]
        else:
            steps = [f"step {record.step}"] * len(rows)
        latest[event.folder] = [f"weights {version}, {step}" for step in steps]
        yield latest[event.folder]


def _timestep(event: Event, row: int) -> Stored | None:
    """Stored standards have their steps under this one site's values."""
    index = event.table.index.get(TIMESTEP)
    return None if index is None or event.layout.slots[index].from_dtypes == FROM_NUMBER else event.tensor(row, index)


def _timestep_label(timestep: Stored | None, known: dict[int, str]) -> str:
    if timestep is None:
        return "any step"
    if timestep.digest not in known:
        values = timestep.load()
        known[timestep.digest] = "any step"
        if values is not None and values.size:
            known[timestep.digest] = f"timestep {widen(values).real.max():.6g}"
    return known[timestep.digest]


def trace(events: Sequence[Event]) -> Trace:
    events = sorted(events, key=lambda event: event.record.time)
    layouts = {table: _judged_slots(table) for table in dict.fromkeys(event.table for event in events)}
    steps: dict[str, _Step] = {}
    total = 0
    for event, labels in zip(events, _labels(events), strict=True):
        _, columns, keys = layouts[event.table]
        mixed = _mix(event.digests[:, columns] ^ keys)
        total += _sum(_mix(mixed.sum(axis=1, dtype=np.uint64)))
        for label, digests in zip(labels, mixed, strict=True):
            sums = steps.setdefault(label, _Step(event.record.time)).sums
            sums[event.table] = sums[event.table] + digests if event.table in sums else digests
    # Which layout a run meets first can be a race between ranks, so the longest gives the order.
    orders = sorted((names for names, _, _ in layouts.values()), key=lambda names: (-len(names), names))
    places = {site: place for place, site in enumerate(dict.fromkeys(site for names in orders for site in names))}
    folded = {}
    for label, step in steps.items():
        by_site = np.zeros(len(places), np.uint64)
        for table, digests in step.sums.items():
            np.add.at(by_site, np.array([places[site] for site in layouts[table][0]], np.intp), digests)
        folded[label] = (step.started, by_site)
    rows = sum(len(event.digests) for event in events if event.record.kind == "call")
    return Trace(rows, total % 2**64, tuple(places), folded)


def digest_failures(recorded: Mapping[Side, SideDigests], run: Mapping[Side, SideDigests]) -> list[str]:
    failures: list[str] = []
    for side in sorted(recorded.keys() | run.keys()):
        if side not in recorded or side not in run:
            failures.append(f"{side}: only the {'run' if side in run else 'standard'} has this side")
        elif run[side].rows != recorded[side].rows:
            failures.append(f"{side}: {run[side].rows} rows, where the standard has {recorded[side].rows}")
        elif run[side].total != recorded[side].total:
            differing = "tensors are" if run[side].sites == recorded[side].sites else "sites and tensors are"
            failures.append(f"{side}: its {differing} not the standard's")
    return failures


def departure(recorded: Mapping[Side, SideDigests], traces: Mapping[Side, Trace]) -> Departure | None:
    found = [
        first
        for side, run in traces.items()
        if side in recorded and f"{run.total:016x}" != recorded[side].total
        if (first := _first_departure(side, recorded[side], run))
    ]
    return min(found, key=lambda first: first[0])[1] if found else None


def _first_departure(side: Side, recorded: SideDigests, run: Trace) -> tuple[int, Departure] | None:
    for label, (started, digests) in run.steps.items():
        if label not in recorded.steps:
            if len(recorded.steps) >= MAX_STEPS:
                return None
            return started, Departure(side=side, step=label, site=TIMESTEP if "timestep" in label else None)
        digest, _, marks = recorded.steps[label].partition(" ")
        if digest != f"{_sum(digests):016x}":
            comparable = marks and recorded.sites == _names_digest(run.sites)
            pairs = zip(marks, _marks(digests), strict=False) if comparable else ()
            site = next((run.sites[index // 2] for index, (a, b) in enumerate(pairs) if a != b), None)
            return started, Departure(side=side, step=label, site=site)
    return None
