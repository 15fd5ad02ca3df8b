"""overwritten: something other than the optimizer writes the trained weights."""

from collections import Counter
from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.words import listed

# In units of the last step: a drift that matters, and the part of it that takes the step back.
_LARGE = _UNDONE = 0.5
# A model's weight is its master copy, rounded. This share of the elements leaves room for a stray one.
_MOST_UNEQUAL = 0.05
_LOOK_FOR = "Look for an average that is swapped in and not out, a load in the loop, or a cast of the trained weights."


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


def _reset(job: Job) -> list[str]:
    """The weights that were twice given values which they had before."""
    seen: set[tuple] = set()
    left: dict[str, list[str]] = {}
    returns = Counter[str]()
    for update in (update for update in job.updates if update.is_whole):
        for name, weight in update.weights.items():
            before = [part.before for part in weight.parts]
            returns[name] += (name, *before) in seen and left[name] != before
            seen.add((name, *before))
            left[name] = [part.after for part in weight.parts]
    return [name for name, count in returns.items() if count > 1]


def _between_steps(case: Case, job: Job) -> Iterator[Entry]:
    gaps = [(update, step.drift) for update in job.updates for step in update.every_step if step.drift]
    large = [(update, drift) for update, drift in gaps if drift.size >= _LARGE]
    if not any(drift.size for _, drift in gaps) or _ranks_go_apart(job):
        return
    if reset := _reset(job):
        summary = f"Weights keep being put back to earlier values: {listed(reset)}."
        yield proven(RULE, UPDATE_SITE, "reset", summary, _LOOK_FOR)
        return
    if not large:
        return
    update, drift = large[0]
    summary = (
        f"The weights are overwritten between updates, first before update {update.number}: they move "
        f"{drift.size:.2g} times as far as in the last step, and {min(max(drift.undone, 0), 1):.0%} of it is undone."
    )
    if (len(large) > 1 or len(gaps) == 1) and all(drift.undone >= _UNDONE for _, drift in large):
        yield proven(RULE, UPDATE_SITE, "undone", summary, _LOOK_FOR)
    else:
        healthy_if = "they are meant to be restored, merged or projected"
        yield suspected(RULE, UPDATE_SITE, "moved", summary, healthy_if, _LOOK_FOR)


RULE = Rule(
    id="overwritten",
    needs="training",
    title="Something other than the optimizer writes the trained weights.",
    evidence="Each step should begin where the last one ended. It is a fault when half a step is taken back "
    "repeatedly, or a weight returns twice to an earlier state. Any other move of half a step gets a "
    "warning. Where the optimizer steps copies, found by their gradients, each weight must be its copy, rounded. Flat "
    "copies are not compared.",
    healthy="Swapping an average in for evaluation and out again passes, and so does averaging over ranks. A rollback "
    "or a projection gives the warning.",
    fix="Restore the weights after a swap, and make master copies after the checkpoint is loaded.",
    checks=(for_each_job(_masters), for_each_job(_between_steps)),
    rank=50,
)
