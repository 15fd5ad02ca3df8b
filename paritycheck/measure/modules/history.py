"""What a model's weights were at its earlier calls."""

from collections.abc import Iterator

from paritycheck.dump.opened import Event
from paritycheck.dump.schema import Weight
from paritycheck.measure.modules.weights import same_source
from paritycheck.run.rows import DumpRow


def earlier_versions(row: DumpRow) -> Iterator[Event]:
    """For each other version of the weights that the row's model had before it, the last call with it. Latest first."""
    seen = {row.record.weights, None}
    for event in reversed(row.event.folder.events):
        record = event.record
        if record.seq < row.record.seq and record.instance == row.record.instance and record.weights not in seen:
            seen.add(record.weights)
            yield event


def weight_at(call: Event, like: Weight) -> Weight | None:
    weights = call.folder.weights(call.record.weights)
    return next((weight for weight in weights if (weight.module, weight.name) == (like.module, like.name)), None)


def last_held(row: DumpRow, own: Weight, other: Weight) -> Event | None:
    """The last earlier call at which the row's model had the other side's values in the place of its own."""
    return next(
        (call for call in earlier_versions(row) if (was := weight_at(call, own)) and same_source(was, other)), None
    )


def when(call: Event) -> str:
    number = sum(event.record.kind == "call" and event.record.seq <= call.record.seq for event in call.folder.events)
    return f"at its call {number}, {'with' if call.record.grad else 'without'} grad"


def updates_between(call: Event, row: DumpRow) -> int:
    return row.record.optimizer_steps - call.record.optimizer_steps
