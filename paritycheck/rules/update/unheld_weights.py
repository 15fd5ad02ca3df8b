"""unheld-weights: weights get a gradient, and no optimizer holds them."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.words import counted, listed


def _check(case: Case, job: Job) -> Iterator[Entry]:
    stepped = {name for update in job.updates for name in update.weights}
    unheld = (name for update in job.updates for step in update.every_step for name in step.unheld)
    if not (names := [name for name in dict.fromkeys(unheld) if name not in stepped]):
        return
    adapters = [name for name in names if "lora_" in name]
    summary = (
        f"{counted(len(adapters or names), 'weight')} with a gradient are in no optimizer: {listed(adapters or names)}."
    )
    fix = "Make the optimizer after every adapter was added, from all weights that require grad; or freeze these."
    if adapters:
        yield proven(RULE, UPDATE_SITE, "adapter", summary, fix)
    else:
        yield suspected(RULE, UPDATE_SITE, "base", summary, "they are meant to stay as they are", fix)


RULE = Rule(
    id="unheld-weights",
    needs="training",
    title="Weights get a gradient, and no optimizer holds them.",
    evidence="At a step, a weight of a trained model has a gradient and is in none of that model's optimizers. It is a "
    "fault for an adapter's weights, and a warning for others.",
    healthy="Base weights that were never frozen cost memory and count in the clip's norm, and are otherwise harmless.",
    fix="Give the optimizer every weight that requires grad, and freeze the rest.",
    checks=(for_each_job(_check),),
    rank=45,
)
