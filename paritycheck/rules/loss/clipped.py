"""clipped: the trainer's own loss clips on-policy samples, before any update could have moved them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paritycheck.measure.case import Case
from paritycheck.measure.loss.ratio import RATIO_SITE
from paritycheck.measure.loss.samples import Sample
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, warning
from paritycheck.rules.loss.clip_range import leaves_out_one
from paritycheck.rules.rule import Rule
from paritycheck.rules.step.untapped import suspect_step
from paritycheck.standards.metrics import round_up

# Shares of the on-policy samples. A healthy run clips none of them.
MOST_CLIPPED, NOTICEABLE = 0.1, 0.01
_UNSEEN_STEP = (
    "A wrong step or wrong old log-probs would look the same. Give both sides' step to --tap to rule them out."
)


def range_for(samples: Sequence[Sample]) -> float | None:
    """A clip range that holds every one of these ratios, with as much again to spare for those not yet seen."""
    largest = max((abs(sample.value - 1) for sample in samples), default=0.0)
    return round_up(2 * largest, 1) if 0 < largest < math.inf else None


def ways_out(case: Case, samples: Sequence[Sample], first: str) -> tuple[str, dict[str, str]]:
    """The fix, and the recipe's keys for it."""
    wide = range_for(samples)
    fix = f"Recompute the old log-probs in the trainer, {first}, or widen the clip range"
    return fix + (f" to {wide:g}." if wide else "."), case.settings({"train.clip_range": f"{wide:g}"} if wide else {})


def _check(case: Case) -> Iterator[Entry]:
    samples = [sample for sample in case.training.samples if sample.ratio.clip and sample.ratio.plain]
    samples = [sample for sample in samples if not leaves_out_one(sample.ratio.clip)]
    # Padding may hold anything. What is clipped of real samples lies as near to 1 as the dumps predict.
    samples = [sample for sample in samples if sample.pulled or not (sample.is_off or sample.is_askew)]
    clipped = [s for s in samples if (clip := s.ratio.clip) and not clip[0] <= s.value <= clip[1]]
    if len(clipped) <= NOTICEABLE * len(samples):
        return
    low, high = clipped[0].ratio.clip or (1, 1)
    exact = "align the two sides' kernels" if case.other_outputs else "store each latent exactly as it was scored"
    fix, settings = ways_out(case, samples, exact)
    summary = (
        f"The loss clips {len(clipped) / len(samples):.0%} of the on-policy samples ({len(clipped)} of {len(samples)}) "
        f"before any update, at its range of {low - 1:+.3g} to {high - 1:+.3g}."
    )
    finding = Finding(
        cause=RULE.id, site=RATIO_SITE, confidence="confirmed", summary=summary, fix=fix, settings=settings
    )
    if len(clipped) > MOST_CLIPPED * len(samples):
        # Each way out would hide a wrong step, which the test of the ratio could not look for in these.
        if unjudged := [sample for sample in clipped if sample.tolerance is None and sample.step is None]:
            if not any(sample.is_off for sample in samples) and (cause := suspect_step(case, unjudged)):
                yield fault(replace(cause, evidence=(summary,)))
            finding = replace(finding, evidence=(_UNSEEN_STEP,))
        yield replace(fault(finding), is_consequence=True, may_follow_rounding=True)
    else:
        summary += " That loses a little of the gradient, which a run can live with, or is the edge of a larger gap."
        yield replace(warning(replace(finding, summary=summary)), is_consequence=True)


RULE = Rule(
    id="clipped",
    needs="rollout",
    title="The loss clips on-policy samples before any update.",
    evidence="Before an update the ratio should be 1, and a sample that is clipped then loses its gradient for no "
    "reason. The ratio and the range are the trainer's own, read from its loss. More than "
    f"{MOST_CLIPPED:.0%} of the samples is a mismatch, whatever else was accepted, and more than "
    f"{NOTICEABLE:.0%} is a warning. Where another finding explains the gap, only that one is reported.",
    healthy="Off-policy samples are clipped by design, and are not counted.",
    fix="Recompute the old log-probs in the trainer, align the two sides' kernels, or widen the range. The "
    "finding gives a range that would do.",
    checks=(_check,),
    rank=90,
)
