"""Find the log-prob gaps that the step's tensors, the next latent's rounding and fp32 arithmetic do not explain."""

import math
from dataclasses import dataclass

import numpy as np

from paritycheck.dump.sites import DRAWN, GUIDED, MEAN, NEXT
from paritycheck.measure.limits import unit_of
from paritycheck.measure.transitions import Transition, rms
from paritycheck.numerics.casts import least_squares
from paritycheck.numerics.dtypes import epsilon
from paritycheck.numerics.sde import Density
from paritycheck.pairing.steps import StepPair

# A log-prob is a few fp32 terms, each about as large as it is or as 1.
_ARITHMETIC = 2 * unit_of("float32")
# Where the formula is unknown, a gap is allowed this many standard deviations of what the known differences make.
_DEVIATIONS = 10


@dataclass(frozen=True)
class Unexplained:
    pair: StepPair
    # The trainer's log-prob, and what it would be if it were right.
    new: float
    expected: float
    # The noise's std, where the formula is known, and the elements of a latent.
    std: float | None = None
    size: int = 0


@np.errstate(all="ignore")
def unexplained_gap(pair: StepPair, left: Transition, right: Transition) -> Unexplained | None:
    new, old = left.log_prob, right.log_prob
    # Another latent, schedule or mean is a finding of its own, and any gap follows from it.
    follows = pair.unequal and (GUIDED not in pair.unequal or not set(pair.unequal) <= {GUIDED, MEAN})
    if new is None or old is None or follows or not pair.certain:
        return None
    if not (math.isfinite(new) and math.isfinite(old)):
        inputs = left.latent, left.guided, right.latent, right.guided
        inherited = any(values is not None and not np.isfinite(values).all() for values in inputs)
        unused = not (pair.left.event.record.grad or math.isfinite(new) or math.isfinite(old))
        return None if inherited or unused else Unexplained(pair, new, old)
    allowed = _ARITHMETIC * max(1.0, abs(new), abs(old))
    if abs(new - old) <= allowed:
        return None
    if (latents := _latents(left, right)) is not None:
        return _beyond(pair, latents, [*right.densities, *left.densities], new, old, allowed)
    # The budget kept no values. Equal digests still show that there is nothing to explain a large gap.
    scored, drawn = pair.left.site(NEXT), pair.right.site(DRAWN) or pair.right.site(NEXT)
    same = scored is not None and drawn is not None and scored.digest == drawn.digest and not pair.unequal
    return Unexplained(pair, new, old) if same and abs(new - old) > 32 * allowed else None


@dataclass(frozen=True)
class _Latents:
    """What each side scored, and around which mean."""

    scored: np.ndarray
    ours: np.ndarray
    drawn: np.ndarray
    theirs: np.ndarray
    # Neither side recorded its mean, so it was fitted.
    fitted: bool
    # The standard error of the change between the two means, where it was fitted through the noise.
    doubt: float = 0.0


def _latents(left: Transition, right: Transition) -> _Latents | None:
    drawn, scored = right.drawn, right.stored if left.step.site(NEXT) is None else left.following
    sample, guided, our_guided, ours, theirs = right.latent, right.guided, left.guided, left.mean, right.mean
    if drawn is None or scored is None or sample is None or guided is None or our_guided is None:
        return None
    if left.size != right.size:
        return None
    if ours is not None and theirs is not None:
        return _Latents(scored, ours, drawn, theirs, fitted=False)
    # Every kind of step has a mean that is linear in the latent and the guided output.
    columns, our_columns = np.stack([sample, guided], axis=1), np.stack([sample, our_guided], axis=1)
    weights = (
        least_squares(our_columns, ours)
        if ours is not None
        else least_squares(columns, drawn if theirs is None else theirs)
    )
    change = weights[1] * (our_guided - guided)
    fitted = ours is None and theirs is None
    if theirs is None:
        theirs = columns @ weights if ours is None else ours - change
    spread = np.linalg.norm(guided - sample * (sample @ guided) / (sample @ sample)) if fitted else 0.0
    doubt = rms(drawn - theirs) * rms(our_guided - guided) / spread if spread > 0 else 0.0
    return _Latents(scored, theirs + change, drawn, theirs, fitted, float(doubt))


def _beyond(
    pair: StepPair, latents: _Latents, candidates: list[Density], new: float, old: float, allowed: float
) -> Unexplained | None:
    size, noise = latents.drawn.size, rms(latents.drawn - latents.theirs)
    if not noise > 0:
        # A step without noise has no density, and each side makes up a log-prob for it.
        return Unexplained(pair, new, old) if pair.left.event.record.grad else None
    density = None if latents.fitted else _formula(candidates, latents, new, old)
    # An engine scores the noise that it drew, and a trainer what is left of it after a sum and a difference in fp32.
    cancellation = epsilon("float32") * rms(latents.drawn)
    if density is not None:
        weight = density.weight * (size if density.summed else 1)
        expected = old + density(latents.scored, latents.ours) - density(latents.drawn, latents.theirs)
        error = cancellation
    else:
        weight = max(0.5 / noise**2, 1.0) * (size if abs(old) > size / 8 else 1)
        expected = old
        error = cancellation + rms((latents.scored - latents.ours) - (latents.drawn - latents.theirs))
        error += 2 * latents.doubt
    allowed += weight * error * (2 * _DEVIATIONS * noise / math.sqrt(size) + 4 * error)
    if abs(new - expected) <= allowed + _ARITHMETIC * abs(expected):
        return None
    return Unexplained(pair, new, expected, density.std if density else None, size)


def _formula(candidates: list[Density], latents: _Latents, new: float, old: float) -> Density | None:
    """The density that gives the rollout's log-prob, or else the trainer's."""
    for value, latent, mean in ((old, latents.drawn, latents.theirs), (new, latents.scored, latents.ours)):
        for density in candidates:
            if math.isclose(density(latent, mean), value, rel_tol=1e-4, abs_tol=1e-6):
                return density
    return None
