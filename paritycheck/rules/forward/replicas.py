"""Ranks or replicas that should each hold the same tensor, and do not."""

from paritycheck.dump.sites import OUTPUT, is_input, without_item
from paritycheck.measure.case import Case
from paritycheck.measure.modules.roots import MODEL
from paritycheck.measure.modules.symptoms import RanksDisagree, ReplicasDisagree, Symptom
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.result import Finding
from paritycheck.run.rows import DumpRow


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if isinstance(symptom, ReplicasDisagree):
        return _two_replicas(case, *symptom.rows[0])
    if not (isinstance(symptom, RanksDisagree) and isinstance(event := symptom.row.event, Assembled)):
        return None
    site = symptom.site
    odd = f"; {event.ranks(event.suspects[site])} is the odd one" if site in event.suspects else ""
    return Finding(
        cause="input-value" if is_input(site) else "unknown",
        site=without_item(site),
        confidence="likely",
        summary=f"The {symptom.side} ranks should each hold this tensor, and they disagree{odd}.",
        fix="Check that every rank has the same code, hooks, weights and inputs.",
    )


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
