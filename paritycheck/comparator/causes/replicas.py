"""Ranks that should each hold the same tensor, and do not."""

from collections.abc import Collection, Iterator

from paritycheck.comparator.evidence.case import Case
from paritycheck.comparator.evidence.views import View
from paritycheck.comparator.matching.assembly import Assembled
from paritycheck.result import Finding


def explain(case: Case, view: View, explained: Collection[str]) -> Iterator[Finding]:
    """The first such site on each side, unless a weight or a setting before it accounts for it."""
    for side, row in zip(case.sides, (view.pair.left, view.pair.right), strict=True):
        event = row.event
        if not isinstance(event, Assembled):
            continue
        site = next((site for site in view.plan.sites if site in event.disagreeing), None)
        if site is None:
            continue
        position = view.position(view.plan.sites.index(site))
        if any((view.units[path].entered or 0) <= position for path in explained):
            continue
        odd = f"; {event.ranks(event.suspects[site])} is the odd one" if site in event.suspects else ""
        yield Finding(
            cause="input-value" if site.startswith("input.") else "unknown",
            site=site.partition("[")[0],
            confidence="likely",
            summary=f"The {side} ranks should each hold this tensor, and they disagree{odd}.",
            fix="Check that every rank has the same code, hooks, weights and inputs.",
        )
