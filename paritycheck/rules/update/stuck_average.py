"""stuck-average: an average of the weights is kept in half precision, where its steps round away."""

from collections import defaultdict
from collections.abc import Iterator

from paritycheck.dump.loss import Average
from paritycheck.measure.case import Case
from paritycheck.numerics.dtypes import short
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job

_LEAST_MOVED = 0.25
# Rounding moves just the elements that lie many last bits from the policy. It takes some that moved to show that.
_FEWEST_MOVED, _MOST_OVERDUE = 8, 0.1


def _check(case: Case, job: Job) -> Iterator[Entry]:
    copies: dict[tuple[int, str], list[Average]] = defaultdict(list)
    for average in (each for update in job.updates for step in update.every_step for each in step.averages):
        copies[average.model, average.adapter].append(average)
    for (_, adapter), seen in copies.items():
        if not all(0 < each.moved < _LEAST_MOVED * each.apart for each in seen):
            continue
        name = f"The adapter {adapter!r}" if adapter else "A copy of the model"
        summary = (
            f"{name} follows the policy in {short(seen[0].dtype)}, where its steps round away: an update moves at most "
            f"{max(each.moved / each.apart for each in seen):.0%} of the elements that lag behind."
        )
        fix, moved = "Keep the average in fp32.", sum(each.moved for each in seen)
        if moved >= _FEWEST_MOVED and sum(each.overdue for each in seen) <= _MOST_OVERDUE * moved:
            yield proven(RULE, UPDATE_SITE, "rounds-away", summary, fix)
        else:
            yield suspected(RULE, UPDATE_SITE, "rounds-away", summary, "it is cast from an average in fp32", fix)


RULE = Rule(
    id="stuck-average",
    needs="training",
    title="An average of the weights is kept in half precision, where its steps round away.",
    evidence="An average is a second adapter, or a second model that is called, which has the trained weights' names "
    f"and moves between updates. It is stuck if it never moves {_LEAST_MOVED:.0%} of the elements that lag. That "
    "is a fault when just those move that lie many of their own last bits from the policy, and otherwise a warning. An "
    "average that is kept outside any model is not seen.",
    healthy="A frozen reference never moves, and a synced copy does not lag. A copy that is cast from an average in "
    "fp32 gets the warning.",
    fix="Keep the average in fp32.",
    checks=(for_each_job(_check),),
    rank=75,
)
