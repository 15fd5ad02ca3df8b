"""What a rule found, with its effect on the verdict."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from paritycheck.result import Finding

# A rule gives one of the first four. A policy may change that into one of the others, or a warning into a fault.
Effect = Literal["fault", "doubt", "warning", "note", "accepted", "waived", "excused"]
Scope = Literal[
    # The capture, or the run as a whole.
    "run",
    # One site that has unequal tensors.
    "site",
    # The unequal tensors that a finding explains.
    "tensors",
    # Rows or steps, which the ledger counts.
    "rows",
    # The trainer's loss and its updates.
    "loss",
    "standard",
]
# Positions around those of a call's tensors: what concerns the whole call comes first, and the step last.
BEFORE_THE_DIT, AFTER_THE_DIT = -1, 10**9
AFTER_THE_STEP = AFTER_THE_DIT + 1000


@dataclass(frozen=True, kw_only=True)
class Entry:
    rule: str
    effect: Effect
    scope: Scope = "run"
    # What reports list among the failures, doubts, warnings or notes. For a waived site, the waiver's reason.
    text: str | None = None
    finding: Finding | None = None
    # For a doubt, the command that would settle it. Without one, that is to capture the run again.
    command: str | None = None
    site: str | None = None
    # How many of something it covers, such as the updates that were compared.
    count: int = 0
    # Where its finding lies in the order of execution.
    position: float = math.inf
    # All was equal up to it, so every unequal tensor follows from it.
    explains_rest: bool = False
    # Any other fault can bring it about, so it is reported only when there is no other.
    is_consequence: bool = False
    # So can mere rounding, which is then reported first.
    may_follow_rounding: bool = False
    # The effect that its rule gave it, where a policy has changed that.
    overruled: Effect | None = None

    @property
    def own_effect(self) -> Effect:
        return self.overruled or self.effect

    def with_effect(self, effect: Effect) -> "Entry":
        return replace(self, effect=effect, overruled=self.own_effect)


def fault(finding: Finding, reason: str | None = None, scope: Scope = "loss") -> Entry:
    return Entry(rule=finding.cause, effect="fault", scope=scope, text=reason or finding.summary, finding=finding)


def warning(finding: Finding, scope: Scope = "loss") -> Entry:
    """For what healthy practice can also produce. Its summary names both readings."""
    text = f"{finding.cause}: {finding.summary} {finding.fix}"
    return Entry(rule=finding.cause, effect="warning", scope=scope, text=text, finding=finding)


def cause_of_tensors(finding: Finding, position: float = math.inf) -> Entry:
    return Entry(rule=finding.cause, effect="fault", scope="tensors", finding=finding, position=position)


def doubt(rule: str, text: str, scope: Scope = "run", command: str | None = None) -> Entry:
    return Entry(rule=rule, effect="doubt", scope=scope, text=text, command=command)


def note(rule: str, text: str, scope: Scope = "run") -> Entry:
    return Entry(rule=rule, effect="note", scope=scope, text=text)
