"""How far rounding alone can take an honest trainer's residual and log-prob from the rollout's."""

import math
from collections.abc import Sequence

import numpy as np

from paritycheck.dump.sites import OUTPUT
from paritycheck.measure.limits import roundoff
from paritycheck.measure.transitions import Draw, rms, sampled
from paritycheck.numerics.dtypes import cast, widen
from paritycheck.run.rows import DumpRow, Pair

_ROWS_LOOKED_AT = 512
# The most by which a step that is not in sight is taken to magnify an output's error: guidance and a steep schedule.
STEEPEST = 64


def latent_roundoff(rows: Sequence[DumpRow]) -> float:
    """That of the coarsest dtype which any latent has passed through, whatever dtype the DiT took it in."""
    # The first rows hold every step of a trajectory, which a stride through the rest may not.
    some = [*rows[:_ROWS_LOOKED_AT], *rows[:: len(rows) // _ROWS_LOOKED_AT + 1]]
    sketches = np.stack([row.sketch for row in some])
    halves = (dtype for dtype in ("bfloat16", "float16") if (widen(cast(sketches, dtype)) == sketches).all(1).any())
    return roundoff(next(halves, "float32"))


def outputs_are_equal(pair: Pair) -> bool:
    ours, theirs = pair.left.site(OUTPUT), pair.right.site(OUTPUT)
    return ours is not None and theirs is not None and ours.digest == theirs.digest


def sampled_output(row: DumpRow) -> np.ndarray | None:
    return sampled(found, math.prod(found.shape)) if (found := row.site(OUTPUT)) else None


def output_distance(left: DumpRow, right: DumpRow) -> float:
    """The RMS of the difference. It is zero only for equal bits, and infinite where the dumps do not show it."""
    ours, theirs = left.site(OUTPUT), right.site(OUTPUT)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf
    if ours.digest == theirs.digest:
        return 0.0
    first, second = sampled_output(left), sampled_output(right)
    distance = math.inf if first is None or second is None else rms(first - second)
    return max(distance, math.ulp(0.0)) if math.isfinite(distance) else math.inf


def mean_error(drawn: Draw, pairs: Sequence[Pair], latent_unit: float) -> float | None:
    """A bound on the RMS by which an honest trainer's residual differs from the noise. `pairs` has each branch's.

    It may score a rounded latent, combine the branches in another dtype, and have outputs of its own.
    """
    error = latent_unit * max(rms(drawn.following), rms(drawn.latent))
    unit = max(roundoff(found.dtype if (found := row.site(OUTPUT)) else "") for pair in pairs for row in pair.recorded)
    if not drawn.transition.outputs:
        known = drawn.transition.guided is not None and all(map(outputs_are_equal, pairs))
        return (
            error + 2 * unit * rms(drawn.transition.guided) if known and drawn.transition.guided is not None else None
        )
    change = np.zeros_like(drawn.noise)
    for pair, output, weight in zip(pairs, drawn.transition.outputs, drawn.guidance.weights, strict=True):
        ours = output if outputs_are_equal(pair) else drawn.transition.output_of(pair.left)
        if ours is None:
            return None
        error += abs(weight) * unit / 2 * rms(output)
        change += weight * (ours - output)
    error += 2 * rms(change)
    return error if math.isfinite(error) else None


def log_prob_error(error: float, noise: float, size: int, unnormalised: bool | None) -> float:
    """How far a residual that is off by `error` moves a log-prob: a bias, and a scatter that averages out."""
    of_mean_square = 2 * error**2 + 8 * error * noise / math.sqrt(size)
    return of_mean_square if unnormalised else of_mean_square * max(1, 1 / (2 * noise**2))
