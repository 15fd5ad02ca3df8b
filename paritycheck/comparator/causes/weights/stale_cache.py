"""stale-cache: a forward used older weights than its parameters hold, as autocast's cache of casts does."""

from paritycheck.comparator.evidence.case import Case
from paritycheck.comparator.evidence.history import earlier_versions, weight_at, when
from paritycheck.comparator.evidence.symptoms import Symptom, UnequalRoot
from paritycheck.comparator.evidence.views import Half, View
from paritycheck.dump.reader import Event
from paritycheck.result import Finding

_FIX = (
    "Autocast keeps its casts of the weights until its outermost block ends. End that block before the weights change, "
    "call torch.clear_autocast_cache() after they do, or pass cache_enabled=False."
)


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalRoot) or symptom.root.child is not None:
        return None
    view, unit = symptom.view, symptom.root.unit
    for side, half in enumerate((unit.left, unit.right)):
        older = [call for call in earlier_versions(half.row) if _changed_since(call, half)]
        if call := next((call for call in older if _gave_the_same(call, half)), None):
            evidence, confirmed = (
                f"It gave this very output for this input {when(call)}, when it had other weights.",
                True,
            )
        elif _casts_its_weights(half) and (
            call := next((c for c in older if _was_exact(case, view, side, c, half, unit.outputs)), None)
        ):
            evidence, confirmed = f"It was bit-exact {when(call)}, and has differed since its weights changed.", False
        else:
            continue
        return Finding(
            cause="stale-cache",
            site=unit.path,
            confidence="confirmed" if confirmed else "likely",
            summary=f"The parameters are equal, and the {case.who[side]}'s forward used older ones. {evidence}",
            fix=_FIX if half.autocast else "Clear whatever keeps a copy of these weights whenever they change.",
        )
    return None


def _changed_since(call: Event, half: Half) -> bool:
    return any(
        (was := weight_at(call, held.facts)) and was.digest != held.facts.digest for held in half.weights.values()
    )


def _casts_its_weights(half: Half) -> bool:
    return half.autocast is not None and any(held.facts.dtype != half.autocast for held in half.weights.values())


def _gave_the_same(version: Event, half: Half) -> bool:
    """Whether a call on that version of the weights had the module's inputs and outputs."""
    path = half.module.path if half.module else None
    wanted = {stored.digest for stored in half.outputs} | {stored.digest for _, stored in half.arguments.values()}
    for call in (event for event in version.folder.events if event.record.weights == version.record.weights):
        slots = [index for index, slot in enumerate(call.layout.slots) if slot.module == path]
        if any(wanted <= set(row) for row in call.digests[:, call.table.columns[slots]].tolist()):
            return True
    return False


def _was_exact(case: Case, view: View, side: int, version: Event, half: Half, outputs: list[int]) -> bool:
    """An adapter whose B was zero is exact under any kernel, so that version shows nothing."""
    if (b := half.weights.get("lora_B")) and (was := weight_at(version, b.facts)) and was.zero:
        return False
    sites = [view.plan.sites[index] for index in outputs]
    for group in case.judgement.matching.groups:
        row = (group.pairs[0].left, group.pairs[0].right)[side]
        if row.record.weights == version.record.weights and all(site in group.plan.sites for site in sites):
            return all(group.equal[group.plan.sites.index(site)] for site in sites)
    return False
