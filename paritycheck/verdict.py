"""The one place that decides a verdict, and the result that is built from the entries."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from paritycheck.result import Facts, Finding, LedgerEntry, Result, Site, Verdict
from paritycheck.result.entry import Effect, Entry, Scope


def verdict(entries: Iterable[Entry]) -> Verdict:
    effects = {entry.effect for entry in entries}
    if "fault" in effects:
        return "mismatch"
    if "doubt" in effects:
        return "inconclusive"
    return "equivalent" if "accepted" in effects else "parity"


def build_result(facts: Facts, entries: Sequence[Entry], **details: Any) -> Result:
    """`details` are the result's other fields, which say how the entries came about and decide nothing."""
    if any(map(_is_root_fault, entries)):
        entries = [entry for entry in entries if not entry.is_consequence]

    def texts(effect: Effect, *scopes: Scope) -> tuple[str, ...]:
        own = (e for e in entries if e.own_effect == effect and e.effect in (effect, "fault") and e.scope in scopes)
        return tuple(dict.fromkeys(entry.text for entry in own if entry.text))

    # Findings that were let pass explain no failure, so they come last. A warning is one once a policy rules on it.
    shown = [entry for entry in entries if entry.finding and entry.effect != "warning"]
    # On a GPU nearly every forward differs by rounding, which must not stand in front of a fault of the training.
    if all(entry.scope == "loss" for entry in filter(_is_root_fault, shown)):
        shown.sort(key=lambda entry: entry.scope != "loss" or entry.effect != "fault" or entry.may_follow_rounding)
    shown.sort(key=lambda entry: entry.effect not in ("fault", "doubt"))
    by_site = {entry.site: entry for entry in entries if entry.scope == "site"}
    compared_updates = sum(entry.count for entry in entries if entry.scope == "loss" and entry.effect == "note")
    measured = replace(
        facts,
        first_divergence=_first_divergence(facts, shown),
        sites=tuple(_marked(site, by_site[site.site]) if site.site in by_site else site for site in facts.sites),
        loss=facts.loss and replace(facts.loss, remarks=texts("note", "loss"), compared_updates=compared_updates),
        ledger=(*_ledger_lines(entries), *facts.ledger),
    )
    decided = verdict(entries)
    commands = (
        entry.command for entry in entries if entry.effect == "doubt" and entry.text and decided == "inconclusive"
    )
    return Result(
        **vars(measured),
        verdict=decided,
        command=next(commands, None),
        findings=tuple(_flagged(entry.finding, entry) for entry in shown if entry.finding),
        failures=texts("fault", "run", "rows", "loss"),
        doubts=texts("doubt", "run", "rows", "loss"),
        warnings=texts("warning", "run", "rows", "loss"),
        notes=texts("note", "run", "standard"),
        **details,
    )


def _is_root_fault(entry: Entry) -> bool:
    """Mere rounding is none: whoever accepts it will still be left with what follows from it."""
    finding = entry.finding
    return entry.effect == "fault" and not entry.is_consequence and finding is not None and not finding.is_rounding


def _flagged(finding: Finding, entry: Entry) -> Finding:
    waived, accepted = entry.effect == "waived", entry.effect in ("accepted", "excused")
    # No finding is called "unknown".
    finding = replace(finding, title=finding.title or "a difference") if finding.cause == "unknown" else finding
    of_tensors = entry.scope == "tensors" or entry.explains_rest
    return replace(finding, sites=finding.all_sites, waived=waived, accepted=accepted, explains_tensors=of_tensors)


def _marked(site: Site, entry: Entry) -> Site:
    return replace(site, waived=entry.text, accepted=entry.effect == "accepted", undecided=entry.effect == "doubt")


def _first_divergence(facts: Facts, shown: Sequence[Entry]) -> str | None:
    places = [(e.explains_rest, e.finding.site) for e in shown if e.finding and e.scope in ("tensors", "rows", "loss")]
    if places and (places[0][0] or facts.first_divergence is None):
        return places[0][1]
    return facts.first_divergence


def _ledger_lines(entries: Sequence[Entry]) -> Iterable[LedgerEntry]:
    for entry in entries:
        if entry.scope in ("run", "loss") and entry.effect in ("fault", "doubt") and entry.text:
            yield LedgerEntry(
                side=None,
                what="capture",
                disposition=entry.rule,
                effect="fault" if entry.effect == "fault" else "doubt",
                count=1,
                evidence=entry.text,
            )
