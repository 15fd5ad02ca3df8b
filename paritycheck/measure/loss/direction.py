"""The angle between what the trainer's log-prob measures and the noise that the rollout drew."""

import statistics
from collections.abc import Sequence

from paritycheck.measure.loss.samples import Sample
from paritycheck.numerics.guidance import fit
from paritycheck.result.loss import Direction

EXAMINED = 16


def some(samples: Sequence[Sample]) -> Sequence[Sample]:
    return samples[:: len(samples) // EXAMINED + 1]


def direction_of(samples: Sequence[Sample]) -> Direction | None:
    tested = [sample for sample in samples if sample.sine is not None]
    if not tested:
        return None
    askew = [sample for sample in tested if sample.is_askew]
    scales = [found[0] for sample in some(askew or tested) if (found := guidance_scales(sample))]
    return Direction(
        samples=len(tested),
        largest_sine=max(sample.sine or 0.0 for sample in tested),
        guidance_scale=statistics.median(scales) if scales else None,
    )


def guidance_scales(sample: Sample) -> tuple[float, float] | None:
    """The trainer's and the rollout's."""
    drawn = sample.draw
    if len(drawn.transition.outputs) != 2:
        return None
    ours, theirs = (
        fit(sample.residuals[0].values, drawn.transition.outputs, [drawn.following, drawn.latent]),
        drawn.guidance,
    )
    if not (ours.left_over <= sample.allowed_sine and ours.weights.sum() and theirs.weights.sum()):
        return None
    return ours.scale(theirs.positive), theirs.scale(theirs.positive)
