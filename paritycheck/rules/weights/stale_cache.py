"""stale-cache: a forward used older weights than its parameters hold, as autocast's cache of casts does."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from paritycheck.dump.opened import Event
from paritycheck.dump.sites import OUTPUT
from paritycheck.measure.case import Case
from paritycheck.measure.modules.history import earlier_versions, weight_at, when
from paritycheck.measure.modules.symptoms import Symptom, UnequalRoot
from paritycheck.measure.modules.views import Half, ModulePair, View
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, warning
from paritycheck.rules.rule import Rule
from paritycheck.run.dispositions import Disposition

_COPY = "Clear whatever keeps a copy of these weights whenever they change."
_AUTOCAST = (
    "Autocast keeps its casts of the weights until its outermost block ends. End that block before the weights change, "
    "call torch.clear_autocast_cache() after they do, or pass cache_enabled=False."
)


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalRoot) or symptom.root.child is not None:
        return None
    view, unit = symptom.view, symptom.root.unit
    halves = unit.left, unit.right
    older = [[call for call in earlier_versions(half.row) if _changed_since(call, half)] for half in halves]
    for side, half in enumerate(halves):
        if call := next((call for call in older[side] if _gave_the_same(call, half)), None):
            evidence = f"It gave this very output for this input {when(call)}, when it had other weights."
            return _finding(unit, f"the {case.who[side]}'s", evidence, _AUTOCAST if half.autocast else _COPY, True)
    exact = {
        side: call
        for side, half in enumerate(halves)
        if (call := next((c for c in older[side] if _was_exact(case, view, side, c, half, unit.outputs)), None))
    }
    if not any(_casts_its_weights(halves[side]) for side in exact):
        return None
    side, call = next(iter(exact.items()))
    evidence = f"It was bit-exact in the {case.who[side]} {when(call)}, and has differed since its weights changed."
    # Where the weights changed on both sides, either may have kept the old ones.
    whose = f"the {case.who[side]}'s" if len(exact) == 1 else "one side's"
    return _finding(unit, whose, evidence, f"{_AUTOCAST} {_COPY}", False)


def _finding(unit: ModulePair, whose: str, evidence: str, fix: str, confirmed: bool) -> Finding:
    return Finding(
        cause="stale-cache",
        site=unit.path,
        confidence="confirmed" if confirmed else "likely",
        summary=f"The parameters are equal, and {whose} forward used older ones. {evidence}",
        fix=fix,
    )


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
        row = group.pairs[0][side]
        if row.record.weights == version.record.weights and all(site in group.plan.sites for site in sites):
            return all(group.equal[group.plan.sites.index(site)] for site in sites)
    return False


def _weights_in_use(call: Event) -> dict[tuple[str, str], str]:
    """The digests of the parameters that can move the output, in the dtype that autocast gives them."""
    weights = [weight for weight in call.folder.weights(call.record.weights) if not weight.buffer]
    dormant = {weight.module for weight in weights if weight.name == "lora_B" and weight.zero}
    return {
        (weight.module, weight.name): weight.casts.get(call.record.autocast or "", weight.digest)
        for weight in weights
        if not (weight.name == "lora_A" and weight.module in dormant)
    }


def _may_cache(call: Event, changed: set[tuple[str, str]]) -> bool:
    """Autocast keeps no copy of a weight that has its dtype already."""
    dtypes = {w.dtype for w in call.folder.weights(call.record.weights) if (w.module, w.name) in changed}
    return call.record.autocast is not None and dtypes != {call.record.autocast}


def _unmoved_output(case: Case) -> Iterator[Entry]:
    for side, rows in zip(case.sides, case.rows, strict=True):
        first: dict[tuple, Event] = {}
        repeats: dict[tuple, list[tuple[Event, Event]]] = defaultdict(list)
        for row in rows if len({row.record.weights for row in rows}) > 1 else ():
            if (
                (output := row.site(OUTPUT)) is None
                or case.judgement.rows[row] is Disposition.IGNORED
                or row.record.weights is None
            ):
                continue
            record = row.record
            earlier = first.setdefault(
                (row.event.folder, record.instance, record.adapters, row.key, output.digest), row.event
            )
            if earlier.record.weights != record.weights:
                repeats[row.event.folder, earlier.record.weights, record.weights].append((earlier, row.event))
        unmoved, changed, under_autocast = 0, list[str](), False
        for calls in repeats.values():
            before, after = map(_weights_in_use, calls[0])
            if names := [name for name, digest in before.items() if after.get(name, digest) != digest]:
                modules = [module for module, _ in names]
                unmoved, changed = unmoved + len(calls), max(changed, modules, key=len)
                under_autocast = under_autocast or all(_may_cache(call, {*names}) for call in calls[0])
        if unmoved:
            summary = (
                f"The weights changed and the output did not: {unmoved} {side} rows repeat an earlier output bit for "
                f"bit, although {len(changed)} parameters had other values. A KL term between the two is then zero."
            )
            finding = Finding(cause=RULE.id, site=changed[0], confidence="confirmed", summary=summary, fix=_AUTOCAST)
            if under_autocast:
                yield fault(finding, scope="run")
            else:
                summary += " Either something keeps a copy of them, or they changed too little to move a single bit."
                yield warning(replace(finding, confidence="likely", summary=summary, fix=_COPY), "run")


RULE = Rule(
    id="stale-cache",
    needs="rollout",
    title="A forward pass used older weights than its parameters held.",
    evidence="Autocast keeps its casts of the weights until its outermost block ends. Either the two sides have "
    "equal parameters and one gives the output of older ones, or one side repeats an output bit for bit "
    "after its weights changed.",
    healthy="A change that is lost in the cast to autocast's dtype, or that lies in LoRA's A while B is zero, "
    "does not count. Without autocast, an output that stays the same gets a warning, since a tiny update "
    "can do that too.",
    fix="Call `torch.clear_autocast_cache()` after each update or swap, and clear any other copy.",
    checks=(_unmoved_output,),
    explains={170: explain},
)
