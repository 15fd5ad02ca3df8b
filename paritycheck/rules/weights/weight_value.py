"""weight-value: a parameter or buffer is another tensor altogether."""

from dataclasses import replace

from paritycheck.measure.case import Case, load_both, size_of
from paritycheck.measure.modules.adapters import suspect_weight
from paritycheck.measure.modules.history import earlier_versions, last_held, updates_between, weight_at, when
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.measure.modules.views import ModulePair, View
from paritycheck.measure.modules.weights import same_source, weight_finding
from paritycheck.numerics.casts import relative_distance
from paritycheck.result import Finding
from paritycheck.rules.rule import ONLY_SAYS_THAT_VALUES_DIFFER, Rule

_RESTORE = "Put the policy's weights back after the swap, such as an EMA's for evaluation, before the next {}."


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or (name := suspect_weight(symptom.unit)) is None:
        return None
    view, unit = symptom.view, symptom.unit
    held = unit.left.weights[name], unit.right.weights[name]
    values = load_both((held[0].tensor, held[1].tensor))
    fix = f"Load the same checkpoint on both sides, and check that the sync reaches the {name} of this module."
    if story := (_from_the_past if case.is_training else _parted)(case, unit, name):
        summary, fix = story
    elif held[0].facts.zero != held[1].facts.zero:
        summary = f"The {case.who[int(held[1].facts.zero)]}'s {name} is all zeros, and the other is not."
    elif (owner := _owner(view, unit, name)) is not None:
        summary = f"The {case.who[1]}'s {name} is the one that the {case.who[0]} has at {owner}: tensors are permuted."
        fix = "Check the mapping from names to tensors in the weight sync or the loader."
    elif values is not None:
        summary = f"Its {name} differs by {relative_distance(*values):.2g} of its norm, and no cast explains it."
    else:
        summary = f"Its {name} differs, and no single cast explains it."
        return replace(weight_finding("weight-value", unit, name, summary, fix, confirmed=False), capture=case.capture)
    return weight_finding("weight-value", unit, name, summary, fix, True, size_of(*values) if values else ())


def _owner(view: View, unit: ModulePair, name: str) -> str | None:
    theirs = unit.right.weights[name].facts
    others = (other for other in view.units.values() if other is not unit and name in other.left.weights)
    return next((other.path for other in others if same_source(other.left.weights[name].facts, theirs)), None)


def _from_the_past(case: Case, unit: ModulePair, name: str) -> tuple[str, str] | None:
    """The summary and the fix, where one side once had the values that the other has now."""
    train, rollout = unit.left.row, unit.right.row
    ours, theirs = unit.left.weights[name].facts, unit.right.weights[name].facts
    had_theirs, had_ours = last_held(train, ours, theirs), last_held(rollout, theirs, ours)
    by_rollout = f"The rollout last held the trainer's values {when(had_ours)}." if had_ours else ""
    if had_theirs is None:
        return (
            (f"The rollout's {name} has changed away from the trainer's. {by_rollout}", _RESTORE.format("rollout"))
            if had_ours
            else None
        )
    by_train = f"The trainer last held the rollout's values {when(had_theirs)}."
    if updates := updates_between(had_theirs, train):
        summary = f"The rollout's {name} is stale: the trainer has made {updates} update(s) since it had it. {by_train}"
        fix = "The weight sync did not reach this tensor. Check that it is sent, accepted, and not served from a cache."
        return f"{summary} {by_rollout}".strip(), fix
    summary = f"The trainer's {name} has changed with no update, so one side has what a swap left. {by_train}"
    return f"{summary} {by_rollout or 'The rollout never held those of the trainer.'}", _RESTORE.format("sync or pass")


def _parted(case: Case, unit: ModulePair, name: str) -> tuple[str, str] | None:
    """Between two runs: the summary and the fix, where both began with the same values."""
    rows, facts = (unit.left.row, unit.right.row), (unit.left.weights[name].facts, unit.right.weights[name].facts)
    pasts = [
        [(call, weight_at(call, own)) for call in earlier_versions(row)] for row, own in zip(rows, facts, strict=True)
    ]
    shared = {weight.digest for _, weight in pasts[1] if weight}
    call = next((call for call, weight in pasts[0] if weight and weight.digest in shared), None)
    if call is None:
        return None
    return (
        f"Both runs had the same {name} until the {case.who[0]} was {when(call)}. All that was recorded up to "
        "then is equal, so the difference came with the update or the sync that followed.",
        "Compare what enters that update: the loss, the advantages, the optimizer's settings and the library versions.",
    )


RULE = Rule(
    id="weight-value",
    title="A weight is stale, belongs to another module, is zero, or is simply different.",
    evidence="The finding says when each side last held the other's values. Unequal weights never excuse a row "
    "with grad, because that is what a broken weight sync looks like.",
    healthy="Rows that an update separates from their rollout are off-policy, and their weights are not compared.",
    fix="Repair the weight sync, the swap or the loader.",
    explains={160: explain},
    unacceptable=ONLY_SAYS_THAT_VALUES_DIFFER,
)
