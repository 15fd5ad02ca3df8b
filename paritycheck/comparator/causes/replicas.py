"""Ranks that should each hold the same tensor, and do not."""

from paritycheck.comparator.evidence.case import Case
from paritycheck.comparator.evidence.symptoms import RanksDisagree, Symptom
from paritycheck.comparator.matching.assembly import Assembled
from paritycheck.dump.sites import is_input, without_item
from paritycheck.result import Finding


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
        fix="Check that every rank has the same code, hooks, weights and inputs.",
    )
