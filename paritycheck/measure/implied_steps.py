"""What the loss shows of the two sides' steps, where neither was recorded."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paritycheck.dump.loss import sampled_positions
from paritycheck.measure.loss.residuals import Trajectories, best_fit
from paritycheck.measure.loss.samples import Sample
from paritycheck.numerics.guidance import fit
from paritycheck.run.rows import DumpRow

# One number is fitted to the ratios, so fewer samples would agree with it by chance. The variance is only estimated.
_FEWEST_SAMPLES, _RATIOS_LEFT_OVER = 4, 0.25
_SHIFTS_TRIED = np.concatenate([-np.geomspace(30, 1e-3, 2000), np.geomspace(1e-3, 30, 2000)])
# Rounding the stored latents can add this share to the variance of a step's noise.
_ROUNDED_VARIANCE = 0.05


@dataclass(frozen=True)
class Bias:
    """How much of a residual follows the latent or the outputs, as true noise does not."""

    sample: Sample
    # The shares that are left after a fit to all of those, and to the difference of two CFG branches.
    left_over: float
    beside_guidance: float
    terms: int


def bias_of(sample: Sample) -> Bias | None:
    if not sample.residuals or (found := best_fit(sample.residuals[0], sample.pairs, [sample.pairs[0].left])) is None:
        return None
    row, (whole, columns) = sample.residuals[0], found
    at = sampled_positions(row.residual.row_size)
    guidance = fit(row.values, [(columns[0] - columns[1])[at]]).left_over if len(columns) == 3 else 1.0
    return Bias(sample, whole.left_over, guidance, len(columns))


def _log_ratio(sample: Sample) -> float:
    """For each element of the latent."""
    return sample.log_ratio / (1 if sample.ratio.averaged else sample.residuals[0].residual.row_size)


def _variance_share(bias: Bias) -> float | None:
    """The variance of the noise that the rollout drew, over the variance that the trainer's log-prob has."""
    row = bias.sample.residuals[0]
    factors, size = np.frombuffer(row.residual.factors, "<f4"), row.residual.row_size
    if not (len(factors) and row.values.any() and 0 < (factor := abs(float(factors[row.row]))) < math.inf):
        return None
    share = 2 * factor * float(np.mean(row.values[row.values != 0] ** 2)) * bias.left_over**2
    # The factor may hold the count of a mean.
    return min(share, share * size, key=lambda one: abs(math.log(one))) if share > 0 else None


def spread_of_noise(biases: Sequence[Bias]) -> float | None:
    """The trainer's std over the rollout's, where it is not 1 and that accounts for the ratios."""
    by_step: dict[int, list[float]] = defaultdict(list)
    for bias in biases:
        if (share := _variance_share(bias)) is None:
            return None
        by_step[bias.sample.step_index].append(share)
    if not by_step:
        return None
    shares, weights = np.array([np.mean(own) for own in by_step.values()]), [*map(len, by_step.values())]
    elements = sum(np.count_nonzero(bias.sample.residuals[0].values) for bias in biases)
    typical = float(np.average(np.log(shares), weights=weights))
    # The mean log-ratio of draws from one Gaussian that are scored by another.
    expected = float(np.average((1 - shares + np.log(shares)) / 2, weights=weights))
    real = float(np.mean([_log_ratio(bias.sample) for bias in biases]))
    differs = abs(typical) > _ROUNDED_VARIANCE + 5 * math.sqrt(2 / elements)
    return math.exp(-typical / 2) if differs and 4 * expected < real < expected / 4 else None


def guidance_scales(samples: Sequence[Sample], rollout: Sequence[DumpRow]) -> tuple[float, float] | None:
    """The trainer's scale, and the one with which its own step would give the old log-probs, if there is one."""
    guided = [sample for sample in samples if len(sample.pairs) == 2 and sample.residuals]
    if len(guided) < _FEWEST_SAMPLES:
        return None
    trajectories = Trajectories(rollout)
    found = [(sample, one) for sample in guided if (one := _guided_step(sample, trajectories))]
    if len(found) < _FEWEST_SAMPLES:
        return None
    real = np.array([_log_ratio(sample) for sample, _ in found])
    misses = np.linalg.norm(np.array([predicted for _, (_, predicted) in found]).T - real, axis=1)
    if not misses.min() < _RATIOS_LEFT_OVER * np.linalg.norm(real):
        return None
    scale = float(np.median([scale for _, (scale, _) in found]))
    return scale, scale + float(_SHIFTS_TRIED[misses.argmin()])


def _guided_step(sample: Sample, trajectories: Trajectories) -> tuple[float, np.ndarray] | None:
    """The trainer's scale, and the log-ratio that each shift of the rollout's scale from it would give."""
    if (found := trajectories.step_of(sample.residuals[0], sample.pairs)) is None:
        return None
    weights, columns = found[0].weights, found[1]
    positive, slope = int(np.argmax(np.abs(weights[:2]))), float(weights[:2].sum())
    residual, change = weights @ np.stack(columns), slope * (columns[positive] - columns[1 - positive])
    growth = 2 * _SHIFTS_TRIED * np.mean(residual * change) + _SHIFTS_TRIED**2 * np.mean(change**2)
    return (weights[positive] / slope, growth / (2 * (np.mean(residual**2) + growth))) if slope else None
