"""unheld-weights: weights get a gradient, and no optimizer steps them."""

import re
from collections import Counter
from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.words import listed

# Of two optimizers, one may take a step only now and then.
_NOTICEABLE, _FORGOTTEN = 2, 3


def _unstepped(case: Case, job: Job) -> Iterator[Entry]:
    stepped = {name for update in job.updates for name in update.weights}
    waits = Counter(n for update in job.updates for n in {n for step in update.every_step for n in step.waiting})
    if not (names := sorted(name for name, count in waits.items() if name not in stepped and count >= _NOTICEABLE)):
        return
    longest = max(waits[name] for name in names)
    summary = (
        f"An optimizer never takes a step, while its weights have a gradient in {longest} updates: {listed(names)}."
    )
    fix = "Call step() and zero_grad() on every optimizer."
    if longest >= _FORGOTTEN:
        yield proven(RULE, UPDATE_SITE, "unstepped", summary, fix)
    else:
        yield suspected(RULE, UPDATE_SITE, "unstepped", summary, "it is meant to step less often", fix)


def _adapter_of(name: str) -> str | None:
    return found[1] if (found := re.search(r"lora_[AB]\.([^.]+)", name)) else None


def _unheld(case: Case, job: Job) -> Iterator[Entry]:
    stepped = {name for update in job.updates for name in update.weights}
    unheld = (name for update in job.updates for step in update.every_step for name in step.unheld)
    if not (names := [name for name in dict.fromkeys(unheld) if name not in stepped]):
        return
    # PEFT makes every active adapter require grad, also one that is only there to be applied.
    trained = set(map(_adapter_of, stepped)) - {None}
    adapters = [name for name in names if _adapter_of(name) in trained]
    summary = f"Weights with a gradient are in no optimizer: {listed(adapters or names)}."
    fix = "Make the optimizer after every adapter was added, from all weights that require grad; or freeze these."
    if adapters:
        yield proven(RULE, UPDATE_SITE, "adapter", summary, fix)
    else:
        yield suspected(RULE, UPDATE_SITE, "base", summary, "they are meant to stay as they are", fix)


RULE = Rule(
    id="unheld-weights",
    needs="training",
    title="Weights get a gradient, and no optimizer steps them.",
    evidence="At a step, a weight of a trained model has a gradient and is in none of that model's optimizers. It is a "
    "fault for weights of the trained adapter, and a warning for others. It is also a fault when their optimizer takes "
    f"no step in {_FORGOTTEN} updates.",
    healthy="Base weights that were never frozen cost memory and count in the clip's norm, and are otherwise harmless.",
    fix="Give the optimizer every weight that requires grad, and freeze the rest.",
    checks=(for_each_job(_unheld), for_each_job(_unstepped)),
    rank=45,
)
