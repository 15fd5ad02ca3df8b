"""Judge unequal inputs where their meanings meet: in the modules that take them.

Two sides may give one model the same thing in other units, dtypes or padding. That is no fault where all that is made
from it is bit-exact.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from paritycheck.dump.sites import OUTPUT, is_input, parent_of
from paritycheck.numerics.casts import overlap, relate
from paritycheck.numerics.dtypes import same_bits
from paritycheck.pairing.sites.plan import Plan, sample_of
from paritycheck.pairing.sites.takers import innermost, takers_of
from paritycheck.run.rows import Pair

# For each input that differs and does no harm, the pairs of digests that it was seen to have.
Met = dict[str, set[tuple[int, int]]]


class Meeting:
    """For the pairs of one plan."""

    def __init__(self, plan: Plan, pairs: Sequence[Pair], met: Met) -> None:
        self._plan, self._sample, self._met = plan, sample_of(pairs), met
        self._is_input = np.array([*map(is_input, plan.sites)], bool)
        self._output = plan.sites.index(OUTPUT) if OUTPUT in plan.sites else None
        self._takers: dict[int, list[tuple[int, list[int], list[int]]]] = {}

    def settle(self, pair: Pair, equal: np.ndarray) -> np.ndarray:
        """`equal`, with the inputs that differ and do no harm."""
        plan, settled = self._plan, equal.copy()
        inputs = np.flatnonzero(self._is_input & ~equal).tolist()
        if plan.inputs_only:
            settled[inputs] = [self._differs_as_before(pair, index) for index in inputs]
            return settled
        inside = ~equal & ~self._is_input
        is_padded = not plan.same_shape[inputs].all()
        if inputs and self._output is not None and equal[self._output]:
            # Padding that is masked out has no place in a tensor of the other side.
            inside &= plan.same_shape | (not is_padded) | plan.at_boundary
            if not inside.any():
                settled[:] = True
        # A difference that first shows in the output was made by the model's own forward, perhaps from any input.
        if (inside & ~plan.at_boundary).any():
            settled[inputs] = [self._is_taken_alike(pair, equal, index) for index in inputs]
        for index in (index for index in inputs if settled[index]):
            ours, theirs = plan.tensors(pair, index)
            self._met.setdefault(plan.sites[index], set()).add((ours.digest, theirs.digest))
        return settled

    def _is_taken_alike(self, pair: Pair, equal: np.ndarray, index: int) -> bool:
        if index not in self._takers:
            self._takers[index] = self._find_takers(index)

        def is_alike(ours: int, theirs: list[int], outputs: list[int]) -> bool:
            given = pair.left.event.tensor(pair.left.index, ours)
            others = (pair.right.event.tensor(pair.right.index, slot) for slot in theirs)
            same_argument = any((given.digest, given.dtype) == (other.digest, other.dtype) for other in others)
            return same_argument or (bool(outputs) and bool(equal[outputs].all()))

        return bool(self._takers[index]) and all(is_alike(*taker) for taker in self._takers[index])

    def _find_takers(self, index: int) -> list[tuple[int, list[int], list[int]]]:
        """For each on the left: its argument's slot, those of its namesake, and the nearest compared outputs."""
        plan, layouts = self._plan, [row.event.layout for row in self._sample[0]]
        ours, theirs = (takers_of([p[side] for p in self._sample], int(plan.slots[index, side])) for side in (0, 1))
        namesakes: dict[str, list[int]] = defaultdict(list)
        for slot in theirs:
            namesakes[plan.renames[1](layouts[1].slots[slot].module)].append(slot)
        found = []
        for slot in innermost(layouts[0].slots, ours):
            path = around = plan.renames[0](layouts[0].slots[slot].module)
            while around and around not in self._outputs:
                around = parent_of(around)
            found.append((slot, namesakes[path], self._outputs[around] if around else []))
        return found

    @cached_property
    def _outputs(self) -> dict[str, list[int]]:
        slots, found = self._sample[0].left.event.layout.slots, defaultdict(list)
        for index, slot in enumerate(self._plan.slots[:, 0].tolist()):
            if slots[slot].role == "output":
                found[self._plan.renames[0](slots[slot].module)].append(index)
        return dict(found)

    def _differs_as_before(self, pair: Pair, index: int) -> bool:
        """After an update no output can be compared, so the rows before it say which differences are harmless."""
        site, (ours, theirs) = self._plan.sites[index], self._plan.tensors(pair, index)
        if (known := self._met.get(site)) is None or (ours.digest, theirs.digest) in known:
            return known is not None
        if (values := self._plan.values(pair, index)) is None:
            return True
        left, right = overlap(*values)[:2] if values[0].ndim == values[1].ndim else values
        return same_bits(left, right) or ((found := relate(left, right)) is not None and found.kind != "rescaled")
