"""Hold a run against what earlier releases recorded. No other code knows of them.

Format 1 was written by the first two releases, and the second added `gradients` and `accept` to it. Format 2 has
the same fields. Digests cannot be converted, so the run is read as that release would have read it. A file's number
does not say which release that was, since recording one class again keeps the records of the others.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace as changed

from msgspec.structs import replace

from paritycheck.dump.opened import Event, Table
from paritycheck.dump.schema import Side
from paritycheck.dump.sites import argument_name, step_site
from paritycheck.run.run import Run
from paritycheck.standards.digests import digest_failures, trace
from paritycheck.standards.format import SideDigests
from paritycheck.standards.observation import Observation, events_by_side

Digests = Mapping[Side, SideDigests]

# The step functions that every release has recorded without being asked to.
_ALWAYS_TAPPED = (".sde_step_with_logprob", ".flow_sde_sampling")


def class_in(recorded: Collection[str], name: str | None) -> str:
    """The name under which a standard has a run's class. The first release left CUDA and cuDNN out of a GPU's."""
    if name is None or name in recorded:
        return name or ""
    return ", ".join(
        part for part in name.split(", ") if not part.startswith(("cuda ", "cudnn ")) or name.startswith(part)
    )


def failures(recorded: Digests, run: Digests) -> list[str]:
    """The first release took some of a trainer's own passes for its sampler's, which leaves the sum of both sides."""
    if recorded.keys() == run.keys() and _together(recorded) == _together(run):
        return []
    return digest_failures(recorded, run)


def _together(sides: Digests) -> tuple[int, int]:
    return sum(side.rows for side in sides.values()), sum(int(side.total, 16) for side in sides.values()) % 2**64


def as_recorded(recorded: Digests, run: Run, today: Observation) -> Observation:
    """The reading of the run that these digests were recorded from, also where the run fails them."""
    if not failures(recorded, today.digests):
        return today
    events = events_by_side(run)
    older = {side: trace(own) for side in events if (own := _before_the_table(events[side])) != events[side]}

    def distance(reading: Observation) -> tuple[bool, int]:
        digests = reading.digests
        other_sites = sum(side in recorded and recorded[side].sites != own.sites for side, own in digests.items())
        return bool(failures(recorded, digests)), other_sites

    return min(today, changed(today, traces=today.traces | older), key=distance)


def _before_the_table(events: Sequence[Event]) -> list[Event]:
    """Before a step had an entry in the table of frameworks, it was left out, or read by the usual names if tapped."""
    steps = {event.table for event in events if event.record.kind == "step"}
    usual = {table: _usual(table) for table in steps}
    older = []
    for event in events:
        if table := usual.get(event.table):
            older.append(Event(event.folder, event.record, table, event.digests, event.sketches))
        elif event.table not in steps or _was_tapped(event):
            older.append(event)
    return older


def _was_tapped(step: Event) -> bool:
    asked = (tap.replace(":", ".") for tap in step.folder.process.taps)
    return step.layout.model.endswith((*_ALWAYS_TAPPED, *asked))


def _usual(table: Table) -> Table | None:
    slots = {
        index: replace(slot, site=step_site(argument_name(slot.site)), role="step")
        for index, slot in enumerate(table.layout.slots)
        if slot.role == "argument"
    }
    layout = replace(table.layout, slots=tuple(slots.values()))
    return Table(layout, table.columns[list(slots)], table.width) if slots else None
