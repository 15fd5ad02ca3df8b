"""A run as it would have been recorded before its step had an entry in the table of frameworks.

Older standards pin that: no step at all, or under --tap the tensors that the usual names give.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from paritycheck.dump.reader import Event, Table
from paritycheck.dump.sites import argument_name, step_site

# The step functions that every release has recorded without being asked to.
_ALWAYS_TAPPED = (".sde_step_with_logprob", ".flow_sde_sampling")


def before_the_table(events: Sequence[Event]) -> list[Event]:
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
