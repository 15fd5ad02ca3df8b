"""Ranks or replicas that should each hold the same tensor, and do not."""

from collections.abc import Iterator
from dataclasses import replace

from paritycheck.dump.sites import OUTPUT, is_input, without_item
from paritycheck.measure.case import Case
from paritycheck.measure.modules.roots import MODEL
from paritycheck.measure.modules.symptoms import RanksDisagree, Symptom
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.result import Finding
from paritycheck.result.entry import AFTER_THE_DIT, Entry, fault
from paritycheck.rules.rule import ONLY_SAYS_THAT_VALUES_DIFFER, Rule
from paritycheck.run.dispositions import Disposition
from paritycheck.run.ranks import Sharded
from paritycheck.run.rows import DumpRow

_FIX = "Check that every rank has the same code, hooks, weights and inputs."


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not (isinstance(symptom, RanksDisagree) and isinstance(event := symptom.row.event, Assembled)):
        return None
    site = symptom.site
    odd = f"; {event.ranks(event.suspects[site])} is the odd one" if site in event.suspects else ""
    return Finding(
        cause="input-value" if is_input(site) else "unknown",
        site=without_item(site),
        confidence="likely",
        summary=f"The {symptom.side} ranks should each hold this tensor, and they disagree{odd}.",
        fix=_FIX,
    )


def _check(case: Case) -> Iterator[Entry]:
    matching = case.judgement.matching
    if rows := matching.pairing.partners.disagreeing:
        finding = replace(_two_replicas(case, *rows[0]), reaches_output=True)
        yield case.row_fault(Disposition.REPLICAS_DISAGREE, finding, AFTER_THE_DIT - 1)
    events = [row.event for pair in matching.pairs for row in pair]
    events += [event for own in matching.pairing.events for event in own]
    if sites := [site for event in events if isinstance(event, Assembled | Sharded) for site in event.disagreeing]:
        # Where such a call is judged, the finding of its own tensors says more.
        entry = ranks_disagree(sites[0], f"Ranks that should hold the same tensor disagree, first at {sites[0]}")
        yield replace(entry, is_consequence=True)


def ranks_disagree(site: str, summary: str) -> Entry:
    return fault(Finding(cause=RULE.id, site=site, confidence="confirmed", summary=summary, fix=_FIX), scope="run")


def _two_replicas(case: Case, one: DumpRow, other: DumpRow) -> Finding:
    weights = [
        {(weight.module, weight.name): weight.digest for weight in row.event.folder.weights(row.record.weights)}
        for row in (one, other)
    ]
    module = next((key[0] for key, digest in weights[0].items() if weights[1].get(key, digest) != digest), None)
    names = " and ".join(row.event.folder.path.name for row in (one, other))
    summary = f"Two {case.sides[1]} replicas ({names}) gave unequal outputs for equal inputs, with no update between"
    if module is None:
        fix = "Run every replica with the same code, settings and batch size."
        return Finding(cause="unknown", site=OUTPUT, confidence="likely", summary=f"{summary}.", fix=fix)
    return Finding(
        cause="weight-value",
        site=module or MODEL,
        confidence="confirmed",
        summary=f"{summary}, and hold other weights here.",
        fix="Check that the weight sync reaches every replica, and that each has taken it before it samples.",
    )


RULE = Rule(
    id="ranks-disagree",
    title="Ranks or replicas that should hold the same tensor do not.",
    evidence="The ranks of a sharded call must agree on every tensor that they replicate. Replicas of the rollout "
    "must give equal outputs for equal inputs, unless an update lies between them. Where their weights "
    "differ, the finding is `weight-value`.",
    fix="Check that every rank has the same code, weights and inputs, and that the weight sync reaches every replica.",
    checks=(_check,),
    explains={200: explain},
    unacceptable=ONLY_SAYS_THAT_VALUES_DIFFER,
)
