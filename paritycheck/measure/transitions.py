"""What the rollout did with a sample, and how far rounding alone can take a trainer from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paritycheck.dump.loss import sampled_positions
from paritycheck.dump.reader import Stored
from paritycheck.dump.sites import GUIDED, LOG_PROB, MEAN, NEXT, OUTPUT, SAMPLE
from paritycheck.numerics.dtypes import cast, epsilon, is_float, widen
from paritycheck.pairing.samples import Step
from paritycheck.run.rows import DumpRow, Pair

_ROWS_LOOKED_AT = 512


def rms(values: np.ndarray) -> float:
    return math.sqrt(float(np.mean(np.square(values))))


def roundoff(dtype: str) -> float:
    """The largest relative error of one rounding. Steps are computed in fp32 at best."""
    return max(epsilon(dtype), epsilon("float32")) / 2 if is_float(dtype) else 0.0


def latent_roundoff(rows: Sequence[DumpRow]) -> float:
    """That of the coarsest dtype which any latent has passed through, whatever dtype the DiT took it in."""
    # The first rows hold every step of a trajectory, which a stride through the rest may not.
    some = [*rows[:_ROWS_LOOKED_AT], *rows[:: len(rows) // _ROWS_LOOKED_AT + 1]]
    sketches = np.stack([row.sketch for row in some])
    halves = (dtype for dtype in ("bfloat16", "float16") if (widen(cast(sketches, dtype)) == sketches).all(1).any())
    return roundoff(next(halves, "float32"))


def sampled(tensor: Stored | None, size: int) -> np.ndarray | None:
    """The elements at which a residual of this size is kept."""
    values = None if tensor is None or math.prod(tensor.shape) != size else tensor.load()
    return None if values is None else widen(values.reshape(-1)[sampled_positions(size)])


def log_prob_of(step: Step) -> float | None:
    values = sampled(step.site(LOG_PROB), 1)
    return None if values is None else float(values[0])


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def fit(target: np.ndarray, columns: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """The weights of the columns that come nearest to the target, and the share of its size that is left over."""
    matrix = np.stack(columns, axis=1)
    if not (np.isfinite(matrix).all() and np.isfinite(target).all() and target.any()):
        return np.full(len(columns), np.nan), math.nan
    weights = np.linalg.lstsq(matrix, target, rcond=None)[0]
    return weights, rms(target - matrix @ weights) / rms(target)


@dataclass(frozen=True, eq=False)
class Transition:
    """The rollout's step for one sample, at the sampled positions."""

    step: Step
    shape: tuple[int, ...]
    latent: np.ndarray
    following: np.ndarray
    noise: np.ndarray
    guided: np.ndarray | None
    # Each CFG branch's output, and its weight in the mean. Empty where the step does not take the output whole.
    outputs: tuple[np.ndarray, ...]
    weights: tuple[float, ...]
    log_prob: float | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_unnormalised(self) -> bool:
        """Its log-prob is the mean square alone, with no std to divide by."""
        settings = self.step.event.layout.arguments
        return settings.get("sde_type") in ("cps", "ode") or bool(settings.get("log_prob_no_const"))


def transition(step: Step) -> Transition | None:
    """None where the step has no mean, or a budget has left its values out."""
    if (stored := step.site(NEXT)) is None:
        return None
    size = math.prod(stored.shape)
    latent, following, mean, guided = (sampled(step.site(site), size) for site in (SAMPLE, NEXT, MEAN, GUIDED))
    if latent is None or following is None or mean is None or not np.isfinite([latent, following, mean]).all():
        return None
    outputs = tuple(found for row in step.rows if (found := sampled(row.site(OUTPUT), size)) is not None)
    outputs = outputs if len(outputs) == len(step.rows) else ()
    weights = tuple(fit(mean, [latent, *outputs])[0][1:].tolist())
    shape = squeezed(stored.shape)
    return Transition(step, shape, latent, following, following - mean, guided, outputs, weights, log_prob_of(step))


def outputs_are_equal(pair: Pair) -> bool:
    ours, theirs = pair.left.site(OUTPUT), pair.right.site(OUTPUT)
    return ours is not None and theirs is not None and ours.digest == theirs.digest


def mean_error(drawn: Transition, pairs: Sequence[Pair], latent_unit: float) -> float | None:
    """A bound on the RMS by which an honest trainer's residual differs from the noise. `pairs` has each branch's.

    It may score a rounded latent, combine the branches in another dtype, and have outputs of its own.
    """
    error = latent_unit * max(rms(drawn.following), rms(drawn.latent))
    unit = max(roundoff(found.dtype if (found := row.site(OUTPUT)) else "") for pair in pairs for row in pair.recorded)
    if not drawn.outputs:
        known = drawn.guided is not None and all(map(outputs_are_equal, pairs))
        return error + 2 * unit * rms(drawn.guided) if known and drawn.guided is not None else None
    change = np.zeros_like(drawn.noise)
    for pair, output, weight in zip(pairs, drawn.outputs, drawn.weights, strict=True):
        ours = output if outputs_are_equal(pair) else sampled(pair.left.site(OUTPUT), drawn.size)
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
