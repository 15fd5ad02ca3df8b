"""Tables, such as RoPE's, that the recorder cut into rows because their length happened to equal the batch size."""

from paritycheck.dump.opened import Event
from paritycheck.dump.schema import Layout, Slot
from paritycheck.run.rows import Pair


def takes_no_rows(layout: Layout) -> set[str]:
    """The modules that are given nothing with rows, and so can make nothing with rows."""
    given = {slot.module for slot in layout.slots if slot.role == "argument" and slot.split}
    return {module.path for module in layout.modules if module.path} - given


def cut_on_one_side(pair: Pair, ours: Slot, theirs: Slot) -> bool:
    """Whether the two have one shape as whole tensors, and only one of them was cut into rows."""
    wholes = [
        (slot.shape[0] * (row.record.batch if slot.split else 1), *slot.shape[1:])
        for slot, row in ((ours, pair.left), (theirs, pair.right))
        if slot.shape
    ]
    return ours.shape != theirs.shape and len(wholes) == 2 and wholes[0] == wholes[1]


def equal_as_wholes(pair: Pair, ours: int, theirs: int) -> bool:
    """Whether the two calls have the same tensor at these slots, at every place of the batch that both kept."""

    def parts(event: Event, slot: int) -> dict[int, int]:
        digests = event.digests[:, event.table.columns[slot]].tolist()
        return {event.position(row): digest for row, digest in enumerate(digests)}

    left, right = parts(pair.left.event, ours), parts(pair.right.event, theirs)
    same_batch = pair.left.record.batch == pair.right.record.batch
    return same_batch and all(right.get(place, digest) == digest for place, digest in left.items())
