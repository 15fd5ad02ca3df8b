"""The trainer's step, with no tap: what its log-prob measures must be parallel to the noise that the rollout drew."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from paritycheck.dump.sites import GUIDED, MEAN, NEXT, STD
from paritycheck.measure import implied_steps
from paritycheck.measure.case import Case
from paritycheck.measure.loss.direction import EXAMINED, guidance_scales, some
from paritycheck.measure.loss.samples import Sample
from paritycheck.numerics.guidance import fit
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault
from paritycheck.words import counted, listed

_TAP = "Give the trainer's step to --tap to see which."
_FIXES: dict[str, tuple[str, str]] = {
    MEAN: ("schedule", f"Give the trainer's step the rollout's noise level, type of step and sigmas. {_TAP}"),
    GUIDED: ("cfg", "Combine the CFG branches as the rollout does, with its guidance scale."),
    NEXT: ("input-value", "Score the latent that the rollout stored after this step of this sample."),
}


def check_direction(case: Case) -> Iterator[Entry]:
    tested = [sample for sample in case.training.samples if sample.sine is not None]
    if askew := case.training.askew:
        reason = f"The trainer's step is not the rollout's in {len(askew)} of {counted(len(tested), 'sample')}"
        yield fault(_finding(askew), reason)


def _explain(sample: Sample) -> tuple[str, str]:
    """The site at which the trainer's step leaves the rollout's, and a sentence on how."""
    drawn, residual = sample.draw, sample.residuals[0].values
    guided = drawn.transition.guided
    if guided is not None:
        ours, theirs = (fit(target, [drawn.following, drawn.latent, guided]) for target in (residual, drawn.noise))
        if ours.left_over <= sample.allowed_sine and ours.weights[0]:
            means = [
                f"{-w[1] / w[0]:.4g} x latent {-w[2] / w[0]:+.4g} x output" for w in (ours.weights, theirs.weights)
            ]
            return MEAN, f"At step {sample.step_index} the trainer's mean is {means[0]}, and the rollout's {means[1]}."
    if (scales := guidance_scales(sample)) and abs(scales[0] - scales[1]) > 0.01 * abs(scales[1]):
        return GUIDED, f"The trainer's guidance scale is {scales[0]:.3g}, and the rollout's {scales[1]:.3g}."
    # With the right next latent, the noise is in the residual whatever the mean is.
    basis = [drawn.latent, *(drawn.transition.outputs or ([] if guided is None else [guided]))]
    if fit(residual, [drawn.following, *basis]).left_over > 0.5 * fit(residual, basis).left_over:
        return NEXT, f"At step {sample.step_index} no mean makes up for it: the trainer scores another next latent."
    return GUIDED, "No scale of the branches makes up for it: one side may rescale its guided output."


def _finding(askew: Sequence[Sample]) -> Finding:
    explanations = [_explain(sample) for sample in some(askew)]
    site = Counter(site for site, _ in explanations).most_common(1)[0][0]
    worst = max(askew, key=lambda sample: sample.sine or 0.0)
    steps = [str(index) for index in sorted({sample.step_index for sample in askew})]
    return Finding(
        cause=_FIXES[site][0],
        site=site,
        confidence="likely",
        summary=next(sentence for where, sentence in explanations if where == site),
        fix=_FIXES[site][1],
        evidence=(
            "The gradient of the trainer's log-prob is not parallel to the noise that the rollout drew. The sine of "
            f"the angle reaches {worst.sine:.2g}, where rounding explains {worst.allowed_sine:.1e}. "
            f"Steps: {listed(steps)}.",
        ),
    )


def suspect_step(case: Case, off: Sequence[Sample]) -> Finding | None:
    """With no step recorded, this names the cause of ratios that are wrong. It finds no fault by itself."""
    examined = off[:: len(off) // (4 * EXAMINED) + 1]
    if scales := implied_steps.guidance_scales(some(off), case.rows[1]):
        summary = (
            f"The trainer's guidance scale is {scales[0]:.3g}. With one of about {scales[1]:.2g}, its step gives the "
            "old log-probs."
        )
        return Finding(cause="cfg", site=GUIDED, confidence="likely", summary=summary, fix=_FIXES[GUIDED][1])
    biases = [bias for sample in examined if (bias := implied_steps.bias_of(sample))]
    if (spread := implied_steps.spread_of_noise(biases)) is not None:
        summary = f"The std in the trainer's log-prob is {spread:.2g} times that of the noise which the rollout drew."
        return Finding(cause="schedule", site=STD, confidence="likely", summary=summary, fix=_FIXES[MEAN][1])
    return _biased_mean(biases)


def _biased_mean(biases: Sequence[implied_steps.Bias]) -> Finding | None:
    """True noise is independent of the latent and the outputs, and a wrong mean is not."""
    sizes = np.array([len(bias.sample.residuals[0].values) for bias in biases])
    scores = sizes @ [1 - bias.left_over**2 for bias in biases]
    of_guidance = sizes @ [1 - bias.beside_guidance**2 for bias in biases]
    freedom = sum(bias.terms for bias in biases)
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
        confidence="likely",
        summary="What the trainer's log-prob measures is not pure noise: it follows the latent or the DiT's output.",
        fix=f"Check {what} in the trainer's step. Give both sides' step to --tap to see more.",
    )
