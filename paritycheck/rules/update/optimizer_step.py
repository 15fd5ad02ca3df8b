"""optimizer-step: the step is not the one that the gradient and the learning rate call for."""

import statistics
from collections import Counter
from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import UPDATE_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.words import listed

# Adam moves an element by about the learning rate. Its moments keep that between these multiples.
_SMALLEST, _LARGEST = 0.01, 10
# A larger eps was chosen to damp the steps.
_USUAL_EPS = 1e-6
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


def _size(case: Case, job: Job) -> Iterator[Entry]:
    sizes, eps = [], 0.0
    for step in (step for update in job.updates for step in update.every_step if step.optimizer.eps is not None):
        # `lost-update` judges weights whose steps round away.
        moved = [p for p in step.weights if p.rate and p.change and p.changed[0] > p.sampled / 2]
        if moved:
            sizes.append(statistics.median((part.change or 0) / abs(part.rate or 1) for part in moved))
            eps = max(eps, step.optimizer.eps or 0)
    if sizes and max(sizes) < _SMALLEST:
        summary = f"Adam's steps are at most {max(sizes):.1g} of the learning rate, where they should be near it."
        fix = f"If the gradient lies far below eps ({eps:g}), scale the loss up or lower eps. Check a restored state."
        if eps <= _USUAL_EPS:
            yield proven(RULE, UPDATE_SITE, "small", summary, fix)
        else:
            yield suspected(RULE, UPDATE_SITE, "small", summary, "eps is meant to damp them", fix)
    elif sizes and max(sizes) > _LARGEST:
        summary = f"Adam's steps reach {max(sizes):.0f} times the learning rate, which its own moments cannot give."
        fix = "Check the weight decay, and that a restored state has both moments, each for its own weight."
        yield proven(RULE, UPDATE_SITE, "large", summary, fix)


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
    f"steps of torch's Adam or AdamW are all under {_SMALLEST:g} of the learning rate or reach {_LARGEST} times it. An "
    f"optimizer whose state is empty before {_FEWEST_RESTARTS} or more updates gets a warning.",
    healthy=f"An optimizer with `maximize=True` goes along its gradient. Small steps under an eps above {_USUAL_EPS:g} "
    "get a warning.",
    fix="Step once for each gradient, keep the gradient well above eps, and keep the optimizer's state.",
    checks=tuple(map(for_each_job, (_twice, _uphill, _size, _restarts))),
    rank=65,
)
