"""When a model's weights were updated. All judging takes its notion of an update from here."""

from itertools import pairwise

from paritycheck.dump.opened import Folder


def update_times(folder: Folder, instance: int) -> list[int]:
    updates = [event.record for event in folder.events if event.record.kind == "update"]
    if not updates:
        return updates_by_hand(folder, instance)
    # An optimizer that steps master copies holds no model's parameters; then any step may have changed this one.
    held = any(record.holds for record in updates) or any(event.record.held for event in folder.events)
    return sorted(record.time for record in updates if instance in record.holds or not held)


def updates_by_hand(folder: Folder, instance: int) -> list[int]:
    """With no optimizer, an update shows as a change of the trainer's own weights between two of its calls with grad.

    It is put as early as it can have been, so that every later rollout is judged.
    """
    calls = [event.record for event in folder.events if event.record.kind == "call"]
    trained = [record for record in calls if record.grad and record.instance == instance and record.weights]
    if any(record.held for record in trained):
        return []
    return [
        before.time + 1
        for before, after in pairwise(trained)
        if before.adapters == after.adapters and other_parameters(folder, before.weights, after.weights)
    ]


def other_parameters(folder: Folder, one: str | None, other: str | None) -> bool:
    """Whether two versions of a model's weights differ in the values of a parameter that both have."""
    if one == other:
        return False
    known = {(weight.module, weight.name, weight.dtype): weight.digest for weight in folder.weights(one)}
    return any(
        known.get((weight.module, weight.name, weight.dtype), weight.digest) != weight.digest
        for weight in folder.weights(other)
        if not weight.buffer
    )
