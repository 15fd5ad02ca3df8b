"""What the checks of the loss have found so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paritycheck.result import Finding

_LISTED = 3


@dataclass
class Outcome:
    # Each of these makes the run a mismatch, for the reason beside it.
    findings: list[Finding] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # Between two runs: all was equal up to the first finding, so every other difference follows from it.
    explains_rest: bool = False

    def fail(self, reason: str, finding: Finding) -> None:
        self.failures.append(reason)
        self.findings.append(finding)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if names[_LISTED:] else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
