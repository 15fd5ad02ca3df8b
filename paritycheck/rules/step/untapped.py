"""The trainer's step, with no tap: what its log-prob measures must be parallel to the noise that the rollout drew."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from paritycheck.dump.loss import sampled_positions
from paritycheck.dump.reader import Stored
from paritycheck.dump.sites import GUIDED, MEAN, NEXT, OUTPUT
from paritycheck.measure.case import Case
from paritycheck.measure.loss.direction import EXAMINED, guidance_scales, some
from paritycheck.measure.loss.samples import ResidualRow, Sample
from paritycheck.measure.transitions import sampled
from paritycheck.model.parts import parts_of
from paritycheck.numerics.dtypes import widen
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


def _generated(tensor: Stored | None, row: ResidualRow) -> np.ndarray | None:
    """The part of a latent or an output that the residual was made from, at the residual's sampled positions."""
    size = row.residual.row_size
    if tensor is None or not (parts := parts_of(tensor.shape, row.residual.shape[1:])):
        return sampled(tensor, size)
    if (values := tensor.load()) is None:
        return None
    found = [widen(part.of(values)[sampled_positions(size)]) for part in parts]
    return min(found, key=lambda column: fit(row.values, [column]).left_over)


def suspect_step(samples: Sequence[Sample]) -> Finding | None:
    """With no step recorded: true noise is independent of the latent and the outputs, and a wrong mean is not.

    A run that seeds its noise like its first latent breaks that too, so this only names the cause of a wrong ratio.
    """
    scores, of_guidance, freedom = 0.0, 0.0, 0
    for sample in (sample for sample in samples[:: len(samples) // (4 * EXAMINED) + 1] if sample.residuals):
        row, rows = sample.residuals[0], [pair.left for pair in sample.pairs]
        tensors = [rows[0].latent, *(each.site(OUTPUT) for each in rows)]
        columns = [found for tensor in tensors if (found := _generated(tensor, row)) is not None]
        if len(columns) == len(tensors) and math.isfinite(left_over := fit(row.values, columns).left_over):
            scores, freedom = scores + len(row.values) * (1 - left_over**2), freedom + len(columns)
            if len(columns) == 3:
                of_guidance += len(row.values) * (1 - fit(row.values, [columns[1] - columns[2]]).left_over ** 2)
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
