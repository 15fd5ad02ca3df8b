"""What a rule is. A file under `rules` that has a `RULE` is one, and nothing else has to name it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import Symptom
from paritycheck.result import Finding
from paritycheck.result.entry import Entry

Check = Callable[[Case], Iterable[Entry]]
Explain = Callable[[Case, Symptom], Finding | None]
# What a run must hold for a rule's checks to run. "rollout" means a trainer's rows paired with its rollout's.
Needs = Literal["nothing", "pairs", "rollout", "training"]

ONLY_SAYS_THAT_VALUES_DIFFER = (
    "it says only that values differ, so it would let any fault pass. Bound the difference with a waiver instead, "
    'in a --config file: [[waivers]] site = "...", max_rel = ..., reason = "...". `--verbose` prints the tightest one'
)


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    # The worst that its entries do. It may give a warning where the dumps cannot tell a fault from healthy practice.
    effect: Literal["fault", "doubt", "warning", "note"] = "fault"
    needs: Needs = "nothing"
    # Its page: one line on what it finds, the evidence and the limits, what looks the same and passes, and the fix.
    title: str
    evidence: str
    healthy: str | None = None
    fix: str | None = None

    checks: tuple[Check, ...] = ()
    # Among the checks of its folder, a lower rank is reported first. A cause comes before its consequences.
    rank: int = 50
    # Each is asked in its turn, from the lowest, whether it explains a difference. The first answer is the finding.
    explains: Mapping[int, Explain] = field(default_factory=dict)
    # Why `--accept` does not take it.
    unacceptable: str | None = None

    @property
    def refusal(self) -> str | None:
        if self.effect == "doubt":
            return "what was not checked cannot be let pass. Its message says what settles it"
        return "it never changes a verdict" if self.effect == "note" else self.unacceptable
