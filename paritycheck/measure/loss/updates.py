"""How much of the weights each update really changed."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from paritycheck.numerics.dtypes import short
from paritycheck.result.loss import UpdateSize
from paritycheck.rules.loss.outcome import Outcome, counted, listed
from paritycheck.run.jobs import Job, JobUpdate

UPDATE_SITE = "update"
# The places of these in Trained.changed.
_CASTS = {"bfloat16": 1, "float16": 2}
# A weight is stuck if no update changes this share of it. Plain SGD leaves part of an fp32 weight as it is by right.
_STUCK_IN_HALF, _STUCK_IN_SINGLE = 0.5, 0.1
_STUCK_WARNING = 0.1
_UNSEEN_WARNING = 0.01


def _share(update: JobUpdate, cast: int) -> float | None:
    counts = [weight.counts(cast) for weight in update.weights.values()]
    pulled = sum(count[1] for count in counts)
    return sum(count[0] for count in counts) / pulled if pulled else None


def update_sizes(job: Job, seen_in: Collection[str]) -> list[UpdateSize]:
    """`seen_in` has the dtypes that the forward and the engine compute in."""
    casts = {dtype: place for dtype, place in _CASTS.items() if dtype in seen_in}
    return [
        UpdateSize(
            update=update.number,
            gradient_norm=update.norm if math.isfinite(update.norm) else None,
            changed=_share(update, 0),
            changed_in={dtype: share for dtype, at in casts.items() if (share := _share(update, at)) is not None},
        )
        for update in job.updates
        if update.is_whole
    ]


def judge_updates(job: Job, sizes: Sequence[UpdateSize], outcome: Outcome) -> None:
    """Each weight is judged by its best update, so that a learning rate that is warming up is not blamed."""
    best: dict[str, float] = defaultdict(float)
    elements: dict[str, int] = {}
    dtypes: dict[str, str] = {}
    for update in job.updates:
        for name, weight in update.weights.items():
            changed, pulled = weight.counts()
            if pulled and weight.is_finite:
                best[name], elements[name] = max(best[name], changed / pulled), weight.size
                dtypes[name] = weight.parts[0].dtype
    stuck = [
        name for name, share in best.items() if share < (_STUCK_IN_HALF if dtypes[name] in _CASTS else _STUCK_IN_SINGLE)
    ]
    if (held := sum(elements[name] for name in stuck)) > _STUCK_WARNING * sum(elements.values()):
        share = sum(best[name] * elements[name] for name in stuck) / held
        dtype = Counter(dtypes[name] for name in stuck).most_common(1)[0][0]
        fix = (
            "Keep the trained weights in fp32, unless the optimizer makes up for rounding itself."
            if dtype in _CASTS
            else "Raise the learning rate, and check that the loss is not scaled down."
        )
        outcome.warnings.append(
            f"update: updates round away in the {short(dtype)} master weights. In {len(stuck)} of "
            f"{counted(len(best), 'weight')}, a step changed at most {share:.0%} of the elements that had a gradient: "
            f"{listed(stuck)}. {fix}"
        )
        return
    for dtype in dict.fromkeys(dtype for size in sizes for dtype in size.changed_in):
        if (share := max(size.changed_in.get(dtype, 0.0) for size in sizes)) < _UNSEEN_WARNING:
            outcome.warnings.append(
                f"update: updates round away in {short(dtype)}, in which the weights are used: a step changed at most "
                f"{share:.2%} of their elements there. They do add up in the master weights. "
                "Unless the learning rate is still warming up, raise it."
            )
