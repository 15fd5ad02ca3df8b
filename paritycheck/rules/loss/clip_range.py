"""clip-range: the ratio is clipped to a range that leaves out 1, or on the wrong side."""

from collections.abc import Iterator

import numpy as np

from paritycheck.measure.case import Case
from paritycheck.measure.limits import roundoff
from paritycheck.measure.loss.ratio import RATIO_SITE
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.words import counted

# Chance rarely puts so many samples outside the range on their advantage's side, and none on the other.
_FEWEST_OUTSIDE = 4


def leaves_out_one(clip: tuple[float, float] | None) -> bool:
    return clip is not None and not clip[0] <= 1 <= clip[1]


def _check(case: Case, job: Job) -> Iterator[Entry]:
    ratios = [ratio for backward in job.backwards for ratio in backward.policy_ratios if ratio.clip]
    if wrong := next((ratio.clip for ratio in ratios if leaves_out_one(ratio.clip)), None):
        summary = (
            f"The loss clips its ratio to [{wrong[0]:.8g}, {wrong[1]:.8g}], which leaves out 1. Every on-policy sample "
            "is outside that range, so those of one sign of advantage get no gradient."
        )
        fix = "Clip to [1 - range, 1 + range], and check the sign of each bound."
        yield proven(RULE, RATIO_SITE, "leaves-out-1", summary, fix)
        return
    steps = [step for update in job.updates for step in update.every_step]
    if not steps or any(step.optimizer.maximizes for step in steps):
        return
    further = back = moved = 0
    for ratio in (ratio for ratio in ratios if ratio.gradients):
        low, high = ratio.clip or (1, 1)
        values, gradients = np.frombuffer(ratio.values, "<f8"), np.frombuffer(ratio.gradients, "<f8")
        # The clamp rounds its bounds to the ratio's dtype.
        slack = 2 * roundoff(ratio.dtype)
        side = (values > high * (1 + slack)).astype(int) - (values < low * (1 - slack))
        further, back = further + int((side * gradients < 0).sum()), back + int((side * gradients > 0).sum())
        moved += int((abs(values - 1) > slack).sum())
    takes_smaller = any(ratio.takes[1] for ratio in ratios)
    fix = "Multiply both the clipped and the unclipped ratio by -advantage, and take the maximum."
    smaller = "The loss is the smaller of its clipped and its unclipped form, so the clip holds nothing back."
    if (takes_smaller and further) or (further >= _FEWEST_OUTSIDE and not back):
        summary = f"The loss clips on the wrong side: it pushes {counted(further, 'sample')} outside its range further."
        yield proven(RULE, RATIO_SITE, "wrong-side", summary, fix)
    elif takes_smaller and moved:
        yield proven(RULE, RATIO_SITE, "wrong-side", smaller, fix)
    elif takes_smaller:
        yield suspected(RULE, RATIO_SITE, "wrong-side", smaller, "every ratio stays 1, as it has so far", fix)


RULE = Rule(
    id="clip-range",
    needs="training",
    title="The ratio is clipped to a range that leaves out 1, or on the wrong side.",
    evidence="The bounds are those of the narrowest clamp on the ratio in the loss's graph. The side is wrong if "
    f"the graph takes the smaller loss, or if {_FEWEST_OUTSIDE} samples outside the range are pushed further out and "
    "none is pulled back. While every ratio is 1, as with one update for each rollout, that is a warning.",
    healthy="An asymmetric range passes, and so does a second, wider clamp.",
    fix="Clip to `[1 - range, 1 + range]`, and take the larger of the clipped and the unclipped loss.",
    checks=(for_each_job(_check),),
    rank=5,
)
