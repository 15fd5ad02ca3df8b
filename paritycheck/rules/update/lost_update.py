"""lost-update: the optimizer's steps are too small for the master weights' dtype, and round away."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from paritycheck.dump.loss import Rounding
from paritycheck.measure.case import Case
from paritycheck.measure.loss.updates import CASTS, update_sizes
from paritycheck.numerics.dtypes import short
from paritycheck.result import Confidence, Finding
from paritycheck.result.entry import Entry, fault, note, warning
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job
from paritycheck.run.jobs import Job
from paritycheck.words import counted, listed

# A weight is stuck if no update changes this share of it. Plain SGD leaves part of an fp32 weight as it is by right.
_STUCK_IN_HALF, _STUCK_IN_SINGLE = 0.5, 0.1
# Of all trained elements, the share that may lie in stuck weights, as a norm's often do.
_MOST_STUCK = 0.1
_LEAST_SEEN = 0.01
# Below this share of its schedule's full rate, a learning rate says little about the rest of the run.
_WARM = 0.5
_MAKING_UP: dict[Rounding, str] = {
    "carried": "its state keeps what is left over, as Kahan sums do",
    "stochastic": "it rounds by chance",
}
_RAISE_THE_RATE = "Raise the learning rate, and check that the loss is not scaled down."


def _check(case: Case, job: Job) -> Iterator[Entry]:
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
        name for name, share in best.items() if share < (_STUCK_IN_HALF if dtypes[name] in CASTS else _STUCK_IN_SINGLE)
    ]
    if (held := sum(elements[name] for name in stuck)) > _MOST_STUCK * sum(elements.values()):
        share = sum(best[name] * elements[name] for name in stuck) / held
        dtype = Counter(dtypes[name] for name in stuck).most_common(1)[0][0]
        summary = (
            f"Updates round away in the {short(dtype)} master weights. In {len(stuck)} of "
            f"{counted(len(best), 'weight')}, a step changed at most {share:.0%} of the elements that had a gradient: "
            f"{listed(stuck)}."
        )
        fix = "Keep the trained weights in fp32." if dtype in CASTS else _RAISE_THE_RATE
        roundings = {step.optimizer.rounding for update in job.updates for step in update.every_step}
        if dtype in CASTS and (found := next((how for how in _MAKING_UP if how in roundings), None)):
            yield note(RULE.id, f"The optimizer makes up for rounding in {short(dtype)}: {_MAKING_UP[found]}.", "loss")
        elif excuse := _healthy_reading(job, stuck, dtype, "plain" in roundings):
            yield warning(_finding(f"{summary} That is healthy only if {excuse}.", fix, "likely"))
        else:
            yield fault(_finding(summary, fix, "confirmed"))
        return
    sizes = update_sizes(job, case.training.dtypes)
    for dtype in dict.fromkeys(dtype for size in sizes for dtype in size.changed_in):
        if (share := max(size.changed_in.get(dtype, 0.0) for size in sizes)) < _LEAST_SEEN:
            summary = (
                f"Updates round away in {short(dtype)}, in which the weights are used: a step changed at most "
                f"{share:.2%} of their elements there. They do add up in the master weights, so either the learning "
                "rate is still warming up, or the policy moves very slowly."
            )
            yield warning(_finding(summary, _RAISE_THE_RATE, "likely"))


def _healthy_reading(job: Job, stuck: Sequence[str], dtype: str, is_plain: bool) -> str | None:
    names = set(stuck)
    parts = [
        p for update in job.updates for name, weight in update.weights.items() if name in names for p in weight.parts
    ]
    rates = [part.rate or 0.0 for part in parts]
    if max(rates) < _WARM * max(part.full_rate or 0.0 for part in parts) or rates[-1] > max(
        rates[: -len(names)], default=math.inf
    ):
        return "the learning rate is still warming up, or has decayed"
    if dtype in CASTS and not (is_plain or all(part.plain_optimizer for part in parts)):
        return "the optimizer makes up for rounding, by Kahan sums or stochastic rounding"
    return None


def _finding(summary: str, fix: str, confidence: Confidence) -> Finding:
    return Finding(cause=RULE.id, site=UPDATE_SITE, confidence=confidence, summary=summary, fix=fix)


RULE = Rule(
    id="lost-update",
    needs="training",
    title="Updates round away in the master weights.",
    evidence=f"A weight is stuck if no update changes {_STUCK_IN_HALF:.0%} of its elements in half precision, or "
    f"{_STUCK_IN_SINGLE:.0%} in fp32. It is a fault when stuck weights hold more than {_MOST_STUCK:.0%} of "
    "the trained elements. Updates that do add up in the master weights, but change under "
    f"{_LEAST_SEEN:.0%} of the elements in the dtype that the model uses, get a warning.",
    healthy="An optimizer passes if its state has a finer copy of the weights or what rounding left over, as with "
    "Kahan sums, or if it moves elements whose last bit is far above the learning rate, as stochastic rounding does. "
    "One that shows neither and may keep tensors outside its state gets a warning, as does a warm-up.",
    fix="Keep the trained weights in fp32, or raise the learning rate.",
    checks=(for_each_job(_check),),
    rank=70,
)
