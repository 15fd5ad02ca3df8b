"""learning-rate: the rate stays at zero."""

from collections.abc import Iterator
from itertools import takewhile

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job, JobUpdate

# A warm-up's first update has a rate of zero, and so may a decay's last.
_NOTICEABLE, _NEVER_RISES = 2, 3


def _is_idle(update: JobUpdate) -> bool:
    return all(part.rate == 0 for own in update.ranks.values() for part in own.values())


def _check(case: Case, job: Job) -> Iterator[Entry]:
    idle = list(takewhile(_is_idle, reversed(job.updates)))
    if len(idle) < _NOTICEABLE:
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
    title="The learning rate stays at zero.",
    evidence=f"It is a fault when the rate is zero in all of {_NEVER_RISES} or more updates from the first on. A rate "
    f"that is zero in the last {_NOTICEABLE} or more gets a warning.",
    healthy="A warm-up starts at zero, and a decay may end there.",
    fix="Step the scheduler once for each update, and give it the run's number of updates.",
    checks=(for_each_job(_check),),
    rank=62,
)
