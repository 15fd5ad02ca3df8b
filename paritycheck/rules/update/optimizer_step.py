"""optimizer-step: the step is not the one that the gradient and the learning rate call for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.words import listed

# Adam moves an element by about the learning rate. Its moments keep that between these multiples.
_SMALLEST, _LARGEST = 0.01, 10
# A gradient takes about half of the elements towards zero, and weight decay takes them all.
_MOST_SHRUNK, _FEWEST_ELEMENTS = 0.9, 128
# With no momentum from earlier, a step goes against its gradient. Momentum can outweigh a few gradients in a row.
_UPHILL, _MANY_UPDATES = 0.1, 4
_FEWEST_RESTARTS = 3


def _twice(case: Case, job: Job) -> Iterator[Entry]:
    for update in job.updates:
        for steps in update.steps.values():
            moved = (p for step in steps for p in step.weights if p.named and p.norm and p.before != p.after)
            if names := [
                name for (name, _), count in Counter((p.name, p.gradient) for p in moved).items() if count > 1
            ]:
                summary = f"Update {update.number} applies one gradient twice, to {listed(names)}."
                fix = "Give each weight to one optimizer, and call step() once. A scaler or an engine calls it for you."
                yield proven(RULE, UPDATE_SITE, "twice", summary, fix)
                return


def _uphill(case: Case, job: Job) -> Iterator[Entry]:
    steps = [
        s for update in job.updates for s in update.every_step if s.slope is not None and not s.optimizer.maximizes
    ]
    has_no_past = any(step.optimizer.began or step.optimizer.stateless for step in steps)
    if all((step.slope or 0) > _UPHILL for step in steps) and (
        has_no_past or len({s.number for s in steps}) >= _MANY_UPDATES
    ):
        summary = "Every step moves the weights along their gradient, and so raises the loss."
        yield proven(
            RULE, UPDATE_SITE, "uphill", summary, "Check the sign of the learning rate, and of the optimizer's step."
        )


def _of_a_faint_gradient(kind: str, summary: str, fix: str, updates: int) -> Entry:
    """Many faults of the loss leave little gradient, and so may one update's rewards."""
    if updates > 1:
        return replace(proven(RULE, UPDATE_SITE, kind, summary, fix), is_consequence=True)
    healthy_if = "this update's gradient was unusually small"
    return replace(suspected(RULE, UPDATE_SITE, kind, summary, healthy_if, fix), is_consequence=True)


def _size(case: Case, job: Job) -> Iterator[Entry]:
    largest = upper = eps = 0.0
    for step in (step for update in job.updates for step in update.every_step if step.optimizer.eps is not None):
        # `lost-update` judges weights whose steps round away.
        moved = [p for p in step.weights if p.rate and p.change and p.changed[0] > p.sampled / 2]
        if moved:
            own = sorted((part.change or 0) / abs(part.rate or 1) for part in moved)
            # While LoRA's B is small, so is the gradient of every A.
            largest, upper = max(largest, own[len(own) // 2]), max(upper, own[len(own) * 3 // 4])
            eps = max(eps, step.optimizer.eps or 0)
    if 0 < upper < _SMALLEST:
        summary = f"Adam's steps are {upper:.1g} of the learning rate, where they should be near it."
        fix = f"If the gradient lies far below eps ({eps:g}), scale the loss up or lower eps. Check a restored state."
        yield _of_a_faint_gradient("small", summary, fix, len(job.updates))
    elif largest > _LARGEST:
        summary = f"Adam's steps reach {largest:.0f} times the learning rate, which its own moments cannot give."
        fix = "Check the weight decay, and that a restored state has both moments, each for its own weight."
        yield proven(RULE, UPDATE_SITE, "large", summary, fix)


def _decay(case: Case, job: Job) -> Iterator[Entry]:
    counts = [[sum(step.shrunk[at] for step in update.every_step) for at in (0, 1)] for update in job.updates]
    shares = [shrunk / changed for shrunk, changed in counts if changed >= _FEWEST_ELEMENTS]
    if shares and min(shares) > _MOST_SHRUNK:
        summary = f"Weight decay outweighs the gradient: each step shrinks {min(shares):.0%} of the elements, or more."
        fix = "Use AdamW, which keeps the decay out of the gradient; lower the decay; and check the loss's scale."
        yield _of_a_faint_gradient("decay", summary, fix, len(shares))


def _restarts(case: Case, job: Job) -> Iterator[Entry]:
    restarts = [update for update in job.updates if any(step.optimizer.began for step in update.every_step)]
    if len(restarts) >= _FEWEST_RESTARTS:
        summary = f"The optimizer starts with an empty state in {len(restarts)} of {len(job.updates)} updates."
        fix = "Make the optimizer once, and keep its state when the model is offloaded or synced."
        yield suspected(RULE, UPDATE_SITE, "restarts", summary, "its moments are meant to be reset", fix)


RULE = Rule(
    id="optimizer-step",
    needs="training",
    title="The optimizer's step does not fit its gradient or its learning rate.",
    evidence="It is a fault when one gradient is applied twice, when every step goes along its gradient, and when the "
    f"steps of Adam or AdamW are all under {_SMALLEST:g} of the learning rate or reach {_LARGEST} times it. So "
    f"it is when every step takes over {_MOST_SHRUNK:.0%} of the elements towards zero, as weight decay does. An "
    f"optimizer whose state is empty before {_FEWEST_RESTARTS} or more updates gets a warning.",
    healthy="An optimizer with `maximize=True` goes along its gradient. A single small step gets a warning.",
    fix="Step once for each gradient, keep the gradient well above eps, and keep the optimizer's state.",
    checks=tuple(map(for_each_job, (_twice, _uphill, _size, _decay, _restarts))),
    rank=65,
)
