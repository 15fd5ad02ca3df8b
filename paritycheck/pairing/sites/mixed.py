"""Tensors inside a model that hold several samples at once, and cannot be cut into rows."""

from collections import Counter
from collections.abc import Mapping, Sequence

from paritycheck.dump.opened import Event
from paritycheck.run.rows import Pair, rows_of


def mixed_sites(pairs: Sequence[Pair], options: Mapping[str, list[tuple[int, int]]]) -> set[str]:
    """Those that differ between two calls with other samples, or with the same samples in another order.

    A model that takes lists or packed sequences joins its samples end to end, or pads them to the longest of the call.
    """
    if not any(row.view.cut and row.record.batch > 1 for row in pairs[0]):
        return set()
    layouts = [row.event.layout for row in pairs[0]]
    counts = [Counter(slot.site for slot in layout.slots) for layout in layouts]

    def has_rows(side: int, index: int) -> bool:
        slot = layouts[side].slots[index]
        return pairs[0][side].record.batch == 1 or (slot.split and counts[side][slot.site] == 1)

    suspects = {
        site: slots
        for site, slots in options.items()
        if (ours := layouts[0].slots[slots[0][0]]).module
        and not (
            has_rows(0, slots[0][0]) and has_rows(1, slots[0][1]) and ours.shape == layouts[1].slots[slots[0][1]].shape
        )
    }
    samples = {event: _samples(event) for event in {row.event for pair in pairs for row in pair}}
    found: set[str] = set()
    for left, right in (pair for pair in pairs if samples[pair.left.event] != samples[pair.right.event]):
        for site in suspects.keys() - found:
            tensors = (
                (left.event.tensor(left.index, a), right.event.tensor(right.index, b)) for a, b in suspects[site]
            )
            if not any(ours.digest == theirs.digest for ours, theirs in tensors):
                found.add(site)
    return found


def _samples(call: Event) -> object:
    """Under a row filter the other samples are not known, so the call is like no other."""
    return call if call.record.rows else [row.input_digests() for row in rows_of([call])]
