"""Tell which rows of which calls each element of a ratio, or each row of a residual, belongs to."""

from collections.abc import Iterator, Sequence
from itertools import product

from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.opened import Event

# A call's record, and a position in its batch.
Place = tuple[int, int]
# For each element, the rows that were kept of its CFG branches.
Placing = tuple[tuple[Place, ...], ...]
_MOST_BRANCHES = 3


def placings(calls: Sequence[Event], count: int) -> list[Placing]:
    """The usual ways of making `count` samples of these calls, in which a sample's rows all have one latent.

    A sample's branches are calls in a row, or parts of one call. Several steps are joined end to end, or side by side.
    """
    if len({call.record.batch for call in calls}) != 1:
        return []
    keys = {
        (call.record.seq, call.position(row)): key for call in calls for row, key in enumerate(row_keys(call.sketches))
    }
    found = dict.fromkeys(_arrangements([call.record.seq for call in calls], calls[0].record.batch, count, keys))
    return [placing for placing in found if all(len({keys[place] for place in own}) <= 1 for own in placing)]


def _arrangements(seqs: list[int], batch: int, count: int, kept: dict[Place, int]) -> Iterator[Placing]:
    order = {seq: index for index, seq in enumerate(seqs)}
    for apart, joint in product(range(1, _MOST_BRANCHES + 1), repeat=2):
        steps, samples = len(seqs) // apart, batch // joint
        if len(seqs) % apart or batch % joint or steps * samples != count:
            continue
        for interleaved, side_by_side in product((False, True)[: 1 + (joint > 1)], (False, True)[: 1 + (steps > 1)]):
            elements: list[list[Place]] = [[] for _ in range(count)]
            for seq, position in kept:
                step, sample = order[seq] // apart, position // joint if interleaved else position % samples
                elements[sample * steps + step if side_by_side else step * samples + sample].append((seq, position))
            yield tuple(map(tuple, elements))
