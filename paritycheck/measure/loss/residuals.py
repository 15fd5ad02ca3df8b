"""What the loss's residual is made of.

The mean of a flow, a DDIM and an ancestral step alike is a weighted sum of the latent and the model's outputs. So is
the residual that the trainer squares, with the next latent as one more term, and a fit gives the trainer's weights.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from paritycheck.dump.loss import Residual, sampled_positions
from paritycheck.dump.opened import Stored
from paritycheck.dump.sites import OUTPUT
from paritycheck.model.parts import parts_of
from paritycheck.numerics.dtypes import widen
from paritycheck.numerics.guidance import Fit, fit
from paritycheck.pairing.samples import step_indices
from paritycheck.run.neighbours import direction_of
from paritycheck.run.rows import DumpRow, Pair

# The next latent is known as the model took it, which may be in bf16, and that is this much of a step's noise.
_EXACT = 0.05
_NEXT_LATENTS_TRIED = 3
# A fit, and the tensors that it weighs.
Fitted = tuple[Fit, list[np.ndarray]]


@dataclass(frozen=True, eq=False, slots=True)
class ResidualRow:
    residual: Residual
    row: int

    @property
    def values(self) -> np.ndarray:
        return widen(np.frombuffer(self.residual.sampled, "<f4").reshape(self.residual.shape[0], -1)[self.row])

    @property
    def mean_square(self) -> float:
        return float(np.frombuffer(self.residual.mean_squares, "<f4")[self.row])


def _readings(tensor: Stored | None, row: ResidualRow) -> list[np.ndarray]:
    """Each part of a latent or an output that the residual may have been made from, flat."""
    if tensor is None or (values := tensor.load()) is None:
        return []
    if values.size == row.residual.row_size:
        return [widen(values).reshape(-1)]
    return [widen(part.of(values)) for part in parts_of(tensor.shape, row.residual.shape[1:])]


def best_fit(row: ResidualRow, pairs: Sequence[Pair], latents: Sequence[DumpRow]) -> Fitted | None:
    """Of the residual to the trainer's output in each branch, then the latents."""
    outputs = zip(*(_readings(pair.left.site(OUTPUT), row) for pair in pairs), strict=False)
    at = sampled_positions(row.residual.row_size)
    found = [
        (fit(row.values, [column[at] for column in (*ours, *theirs)]), [*ours, *theirs])
        for ours, theirs in product(outputs, zip(*(_readings(one.latent, row) for one in latents), strict=False))
    ]
    return min(
        (one for one in found if math.isfinite(one[0].left_over)), key=lambda one: one[0].left_over, default=None
    )


class Trajectories:
    """The rollout's rows, among which a sample's next latent is looked for."""

    def __init__(self, rollout: Sequence[DumpRow]) -> None:
        self._rollout = rollout

    @cached_property
    def _at_step(self) -> dict[tuple, dict[object, DumpRow]]:
        steps = step_indices(self._rollout)
        found: dict[tuple, dict[object, DumpRow]] = defaultdict(dict)
        for row in self._rollout:
            found[steps[row], row.latent.shape][row.latent_digest] = row
        return found

    def step_of(self, row: ResidualRow, pairs: Sequence[Pair]) -> Fitted | None:
        """The trainer's step: the weights of its outputs, of the latent, and of the next latent."""
        own = pairs[0].right
        direction, later = direction_of(own.sketch), self._at_step[pairs[0].step + 1, own.latent.shape].values()
        for following in sorted(later, key=lambda one: -float(direction_of(one.sketch) @ direction))[
            :_NEXT_LATENTS_TRIED
        ]:
            if (found := best_fit(row, pairs, [own, following])) and found[0].left_over < _EXACT:
                return found
        return None
