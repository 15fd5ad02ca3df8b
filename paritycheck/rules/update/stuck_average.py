"""stuck-average: an average of the weights is kept in half precision, where its steps round away."""

from collections import defaultdict
from collections.abc import Iterator

from paritycheck.dump.loss import LEAST_MOVED, Average
from paritycheck.measure.case import Case
from paritycheck.numerics.dtypes import short
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven
from paritycheck.run.jobs import Job


def _check(case: Case, job: Job) -> Iterator[Entry]:
    copies: dict[tuple[int, str], list[Average]] = defaultdict(list)
    for average in (each for update in job.updates for step in update.every_step for each in step.averages):
        copies[average.model, average.adapter].append(average)
    for (_, adapter), seen in copies.items():
        # The lag grows, so the last update shows most.
        if not (stuck := seen[-1].stuck) or any(each.is_cast for each in seen):
            continue
        name = f"The adapter {adapter!r}" if adapter not in ("", "default") else "A copy of the model"
        behind, moved = map(sum, zip(*stuck, strict=True))
        summary = (
            f"{name} follows the policy in {short(seen[0].dtype)}, where its steps round away: it moves only "
            f"{moved / behind:.0%} of the elements that lag behind."
        )
        yield proven(RULE, UPDATE_SITE, "rounds-away", summary, "Keep the average in fp32.")


RULE = Rule(
    id="stuck-average",
    needs="training",
    title="An average of the weights is kept in half precision, where its steps round away.",
    evidence="An average is a second adapter or model that has the trained weights' names, and moves between updates. "
    f"It is stuck if a third of its weights move under {LEAST_MOVED:.0%} of the elements that lie over four last bits "
    "from the policy. An average that is kept outside any model is not seen.",
    healthy="A frozen reference passes. So does a cast of the policy, or of an average that the process keeps in fp32.",
    fix="Keep the average in fp32.",
    checks=(for_each_job(_check),),
    rank=75,
)
