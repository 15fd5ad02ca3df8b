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


def output_distance(pair: Pair) -> float:
    """The RMS of the difference. It is infinite where the dumps do not show it."""
    size = math.prod(found.shape) if (found := pair.left.site(OUTPUT)) else 0
    ours, theirs = (sampled(row.site(OUTPUT), size) for row in (pair.left, pair.right))
    distance = math.inf if ours is None or theirs is None else rms(ours - theirs)
    return distance if math.isfinite(distance) else math.inf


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
