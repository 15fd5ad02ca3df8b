"""learning-rate: the rate stays at zero."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job, JobUpdate
from paritycheck.words import listed

# A warm-up's first update has a rate of zero, and so may a decay's last.
_NOTICEABLE, _NEVER_RISES = 2, 3


def _is_idle(update: JobUpdate) -> bool:
    return all(part.rate == 0 for own in update.ranks.values() for part in own.values())


def _negative(case: Case, job: Job) -> Iterator[Entry]:
    for update in job.updates:
        if (rate := min((part.rate or 0 for step in update.every_step for part in step.weights), default=0)) < 0:
            summary = f"The learning rate is {rate:.3g} at update {update.number}, so the step raises the loss."
            fix = "Give the schedule the run's number of updates, and stop its decay at 0."
            yield proven(RULE, UPDATE_SITE, "negative", summary, fix)
            return


def _for_a_time_or_in_part(job: Job) -> Iterator[Entry]:
    longest = max((list(own) for is_idle, own in groupby(job.updates, _is_idle) if is_idle), key=len, default=[])
    parts = [part for update in job.updates for step in update.every_step for part in step.weights if part.norm]
    moving = {part.name for part in parts if part.rate != 0}
    stopped = list(dict.fromkeys(part.name for part in parts if part.name not in moving))
    fix = "Check the schedule, and the rate of each parameter group."
    if len(longest) >= _NEVER_RISES:
        summary = f"The learning rate is 0 for {len(longest)} updates in a row, from update {longest[0].number}."
        yield suspected(RULE, UPDATE_SITE, "pause", summary, "training is meant to pause", fix)
    elif stopped and moving and len(job.updates) >= _NEVER_RISES:
        summary = f"Some weights have a gradient, and a learning rate of 0 in every update: {listed(stopped)}."
        yield suspected(RULE, UPDATE_SITE, "group", summary, "that is meant to freeze them", fix)


def _zero(case: Case, job: Job) -> Iterator[Entry]:
    idle = list(takewhile(_is_idle, reversed(job.updates)))
    if len(idle) < _NOTICEABLE:
        yield from _for_a_time_or_in_part(job)
        return
    first = idle[-1].number
    summary = f"The learning rate is 0 from update {first} on: {len(idle)} of {len(job.updates)} updates do nothing."
    if first > 1:
        fix = "Give the schedule the number of updates, and step it once for each: not for each rank or micro-batch."
        yield suspected(RULE, UPDATE_SITE, "decayed", summary, "training is meant to be over", fix)
        return
    fix = "Call the scheduler's step() after each update, and check the rate that the optimizer was given."
    if len(idle) >= _NEVER_RISES:
        yield proven(RULE, UPDATE_SITE, "never-rises", summary, fix)
    else:
        yield suspected(RULE, UPDATE_SITE, "never-rises", summary, "a warm-up is about to raise it", fix)


RULE = Rule(
    id="learning-rate",
    needs="training",
    title="The learning rate stays at zero, or is negative.",
    evidence=f"It is a fault when the rate is negative, or zero in {_NEVER_RISES} or more updates from the first "
    f"on. A rate that is zero in the last {_NOTICEABLE}, in any {_NEVER_RISES} in a row, or always for one group, "
    "gets a warning.",
    healthy="A warm-up starts at zero, and a decay may end there.",
    fix="Step the scheduler once for each update, and give it the run's number of updates.",
    checks=(for_each_job(_negative), for_each_job(_zero)),
    rank=62,
)
