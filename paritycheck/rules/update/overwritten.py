"""overwritten: something other than the optimizer writes the trained weights."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job

# In units of the last step: a drift that matters, and the part of it that takes the step back.
_LARGE = _UNDONE = 0.5
# A model's weight is its master copy, rounded. This share of the elements leaves room for a stray one.
_MOST_UNEQUAL = 0.05


def _masters(case: Case, job: Job) -> Iterator[Entry]:
    for update in job.updates:
        for masters in filter(None, (step.masters for step in update.every_step)):
            if masters.unequal <= _MOST_UNEQUAL * masters.compared:
                continue
            summary = (
                "The optimizer steps master copies that are not the model's weights: "
                f"{masters.unequal / masters.compared:.0%} of their elements differ before update {update.number}."
            )
            if update.number == 1:
                summary += " Copying them back throws away what the model had."
                fix = "Make or refresh the master copies after the checkpoint is loaded."
            else:
                fix = "Copy the masters into the model after every step, and write anything else to both."
            yield proven(RULE, UPDATE_SITE, "masters", summary, fix)
            return


def _ranks_go_apart(job: Job) -> bool:
    """As in local SGD, where they are averaged afterwards. `update` judges that."""
    wholes = ([(p.name, p.after) for own in u.ranks.values() for p in own.values() if not p.shard] for u in job.updates)
    return any(len(set(parts)) > len(dict(parts)) for parts in wholes)


def _between_steps(case: Case, job: Job) -> Iterator[Entry]:
    gaps = [(update, step.drift) for update in job.updates for step in update.every_step if step.drift]
    large = [(update, drift) for update, drift in gaps if drift.size >= _LARGE]
    if not large or _ranks_go_apart(job):
        return
    seen: set[tuple[str, ...]] = set()
    returns = 0
    for update in job.updates:
        before = tuple(part.before for weight in update.weights.values() for part in weight.parts)
        returns += before in seen and any(update is each for each, _ in large)
        seen.add(before)
    update, drift = large[0]
    summary = (
        f"The weights are overwritten between updates, first before update {update.number}: they move "
        f"{drift.size:.2g} times as far as in the last step, and {min(max(drift.undone, 0), 1):.0%} of it is undone."
    )
    fix = "Look for an average that is swapped in and not out, a load in the loop, or a cast of the trained weights."
    if returns > 1 or all(drift.undone >= _UNDONE for _, drift in gaps):
        yield proven(RULE, UPDATE_SITE, "undone", summary, fix)
    else:
        yield suspected(RULE, UPDATE_SITE, "moved", summary, "they are meant to be restored, merged or projected", fix)


RULE = Rule(
    id="overwritten",
    needs="training",
    title="Something other than the optimizer writes the trained weights.",
    evidence="Each step should begin where the last one ended. It is a fault when half of every step or more is lost "
    "before the next, or when the weights return twice to an earlier state. Any other move of half a step gets a "
    "warning. Where the optimizer steps copies, found by their gradients, each weight must be its copy, rounded. Flat "
    "copies are not compared.",
    healthy="Swapping an average in for evaluation and out again passes, and so does averaging over ranks. A rollback, "
    "Lookahead or a projection gives the warning.",
    fix="Restore the weights after a swap, and make master copies after the checkpoint is loaded.",
    checks=(for_each_job(_masters), for_each_job(_between_steps)),
    rank=50,
)
