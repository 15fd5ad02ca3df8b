"""Findings before they are merged and put in order."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from paritycheck.dump.sites import (
    in_any_block,
    is_input,
    is_step,
)
from paritycheck.result import Finding
from paritycheck.result.entry import AFTER_THE_DIT, Entry, cause_of_tensors

# Beyond this many kinds of row or step, further ones are counted and not examined.
MAX_EXAMINED = 48


@dataclass
class Lead:
    finding: Finding
    position: float
    # The entry of a rule's check that it comes from. None where it explains unequal tensors.
    stated: Entry | None = None

    @staticmethod
    def of(finding: Finding, position: float, reaches_output: bool | None) -> "Lead":
        return Lead(replace(finding, reaches_output=reaches_output), position)


def importance(lead: Lead) -> tuple[bool, float, float]:
    """What may be mere rounding comes after all else in the DiT, since it would otherwise stand in front of a fault."""
    finding = lead.finding
    rounding = finding.may_be_rounding and finding.cause in ("kernel", "batch-shape")
    return finding.reaches_output is False, AFTER_THE_DIT - 0.5 if rounding else lead.position, lead.position


def merge(leads: list[Lead]) -> Iterator[Entry]:
    """The same cause in many rows, or in many modules, is one finding."""
    alike: dict[tuple, list[Lead]] = defaultdict(list)
    for lead in sorted(leads, key=lambda lead: (*importance(lead), lead.finding.confidence != "confirmed")):
        alike[_identity(lead.finding)].append(lead)
    for same in alike.values():
        finding = replace(
            same[0].finding,
            sites=tuple(dict.fromkeys(site for lead in same for site in lead.finding.all_sites)),
            downstream=sum(lead.finding.downstream for lead in same),
        )
        # A waiver lifts only unequal tensors, so a finding that is also a fault of rows stays with that fault.
        first, *others = [lead.stated for lead in same if lead.stated] or [cause_of_tensors(finding)]
        yield replace(first, rule=finding.cause, finding=finding)
        yield from (replace(entry, finding=None) for entry in others)


def _identity(finding: Finding) -> tuple:
    if (finding.cause, finding.confidence) == ("input-cast", "likely"):
        # Where other rows show another value outright, these rows' is merely close.
        return "input-value", finding.site
    if is_input(finding.site) or is_step(finding.site):
        return finding.cause, finding.site
    if finding.cause == "kernel" and finding.settings:
        return finding.cause, *finding.settings
    if finding.cause in ("kernel", "unknown", "compute-dtype"):
        # The same module in every block is one finding, and a recorded setting is not merged into a guess.
        return finding.cause, finding.may_be_rounding, in_any_block(finding.site)
    return finding.cause, finding.kind
