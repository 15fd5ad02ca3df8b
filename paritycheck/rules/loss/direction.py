"""The trainer's step, with no tap: what its log-prob measures must be parallel to the noise that the rollout drew."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from paritycheck.dump.sites import GUIDED, MEAN, NEXT, OUTPUT
from paritycheck.measure.loss.samples import Sample, is_trained_on
from paritycheck.measure.transitions import Transition, fit, sampled, transition
from paritycheck.result import Cause, Finding
from paritycheck.result.loss import Direction
from paritycheck.rules.loss.outcome import Outcome, counted, listed

_EXAMINED = 16
_TAP = "Give the trainer's step to --tap to see which."
_FIXES: dict[str, tuple[Cause, str]] = {
    MEAN: ("schedule", f"Give the trainer's step the rollout's noise level, type of step and sigmas. {_TAP}"),
    GUIDED: ("cfg", "Combine the CFG branches as the rollout does, with its guidance scale."),
    NEXT: ("input-value", "Score the latent that the rollout stored after this step of this sample."),
}


def judge_direction(samples: Sequence[Sample], outcome: Outcome) -> Direction | None:
    tested = [sample for sample in samples if sample.sine is not None]
    if not tested:
        return None
    askew = [sample for sample in tested if sample.is_askew]
    scales = [found[0] for sample in _some(askew or tested) if (found := _guidance_scales(sample, _drawn(sample)))]
    direction = Direction(
        samples=len(tested),
        largest_sine=max(sample.sine or 0.0 for sample in tested),
        guidance_scale=statistics.median(scales) if scales else None,
    )
    reason = f"The trainer's step is not the rollout's in {len(askew)} of {counted(len(tested), 'sample')}"
    if askew and is_trained_on(askew, tested):
        outcome.fail(reason, _finding(askew))
    elif askew:
        outcome.warnings.append(f"{reason}. The loss gave none of those a gradient, so they may be padding.")
    return direction


def _some(samples: Sequence[Sample]) -> Sequence[Sample]:
    return samples[:: len(samples) // _EXAMINED + 1]


def _drawn(sample: Sample) -> Transition:
    drawn = transition(sample.step) if sample.step else None
    assert drawn is not None
    return drawn


def _guidance_scales(sample: Sample, drawn: Transition) -> tuple[float, float] | None:
    """The trainer's and the rollout's: each is the positive branch's share of the two branches' weight in the mean."""
    if len(drawn.outputs) != 2:
        return None
    weights, left_over = fit(sample.residuals[0].values, [drawn.following, drawn.latent, *drawn.outputs])
    positive = int(abs(drawn.weights[1]) > abs(drawn.weights[0]))
    if not (left_over <= sample.allowed_sine and weights[2:].sum() and sum(drawn.weights)):
        return None
    return float(weights[2 + positive] / weights[2:].sum()), drawn.weights[positive] / sum(drawn.weights)


def _explain(sample: Sample) -> tuple[str, str]:
    """The site at which the trainer's step leaves the rollout's, and a sentence on how."""
    drawn, residual = _drawn(sample), sample.residuals[0].values
    if drawn.guided is not None:
        ours, left_over = fit(residual, [drawn.following, drawn.latent, drawn.guided])
        if left_over <= sample.allowed_sine and ours[0]:
            theirs = fit(drawn.noise, [drawn.following, drawn.latent, drawn.guided])[0]
            means = [f"{-w[1] / w[0]:.4g} x latent {-w[2] / w[0]:+.4g} x output" for w in (ours, theirs)]
            return MEAN, f"At step {sample.step_index} the trainer's mean is {means[0]}, and the rollout's {means[1]}."
    if (scales := _guidance_scales(sample, drawn)) and abs(scales[0] - scales[1]) > 0.01 * abs(scales[1]):
        return GUIDED, f"The trainer's guidance scale is {scales[0]:.3g}, and the rollout's {scales[1]:.3g}."
    # With the right next latent, the noise is in the residual whatever the mean is.
    basis = [drawn.latent, *(drawn.outputs or ([] if drawn.guided is None else [drawn.guided]))]
    if fit(residual, [drawn.following, *basis])[1] > 0.5 * fit(residual, basis)[1]:
        return NEXT, f"At step {sample.step_index} no mean makes up for it: the trainer scores another next latent."
    return GUIDED, "No scale of the branches makes up for it: one side may rescale its guided output."


def _finding(askew: Sequence[Sample]) -> Finding:
    explanations = [_explain(sample) for sample in _some(askew)]
    site = Counter(site for site, _ in explanations).most_common(1)[0][0]
    worst = max(askew, key=lambda sample: sample.sine or 0.0)
    steps = [str(index) for index in sorted({sample.step_index for sample in askew})]
    return Finding(
        cause=_FIXES[site][0],
        site=site,
        sites=(site,),
        confidence="likely",
        summary=next(sentence for where, sentence in explanations if where == site),
        fix=_FIXES[site][1],
        evidence=(
            "The gradient of the trainer's log-prob is not parallel to the noise that the rollout drew. The sine of "
            f"the angle reaches {worst.sine:.2g}, where rounding explains {worst.allowed_sine:.1e}. "
            f"Steps: {listed(steps)}.",
        ),
    )


def suspect_step(samples: Sequence[Sample]) -> Finding | None:
    """With no step recorded: true noise is independent of the latent and the outputs, and a wrong mean is not.

    A run that seeds its noise like its first latent breaks that too, so this only names the cause of a wrong ratio.
    """
    scores, of_guidance, freedom = 0.0, 0.0, 0
    for sample in (sample for sample in samples[:: len(samples) // (4 * _EXAMINED) + 1] if sample.residuals):
        row, rows = sample.residuals[0], [pair.left for pair in sample.pairs]
        tensors = [rows[0].latent, *(each.site(OUTPUT) for each in rows)]
        columns = [found for tensor in tensors if (found := sampled(tensor, row.residual.row_size)) is not None]
        if len(columns) == len(tensors) and math.isfinite(left_over := fit(row.values, columns)[1]):
            scores, freedom = scores + len(row.values) * (1 - left_over**2), freedom + len(columns)
            if len(columns) == 3:
                of_guidance += len(row.values) * (1 - fit(row.values, [columns[1] - columns[2]])[1] ** 2)
    # For true noise the scores add up to a chi-squared with this many degrees of freedom.
    if not scores > freedom + 5 * np.sqrt(2 * freedom) + 10:
        return None
    site = GUIDED if of_guidance - freedom / 3 > 0.9 * (scores - freedom) else MEAN
    what = (
        "the guidance scale" if site == GUIDED else "the noise level, the type of step, the sigmas or the next latent"
    )
    return Finding(
        cause=_FIXES[site][0],
        site=site,
        sites=(site,),
        confidence="likely",
        summary="What the trainer's log-prob measures is not pure noise: it follows the latent or the DiT's output.",
        fix=f"Check {what} in the trainer's step. Give both sides' step to --tap to see more.",
    )
