"""The part of the result tree that describes the windows of a long run."""

from dataclasses import dataclass
from typing import Literal

# A window is `missed` if the other side did not capture what it trained, and `empty` if it had no row to judge.
Outcome = Literal["parity", "equivalent", "mismatch", "inconclusive", "missed", "empty"]

STEP_KEY = "parity/window"
# As `compare` would exit.
_CODES: dict[Outcome, int] = {"parity": 0, "equivalent": 0, "mismatch": 1}


@dataclass(frozen=True, kw_only=True)
class WindowVerdict:
    # From 0, through all the restarts of a run.
    number: int
    # What the trainer's process counts, and how many of them had gone before this window.
    unit: Literal["rollouts", "updates", "versions"]
    first: int
    # When it began, in nanoseconds on the trainer's clock.
    time: int
    optimizer_steps: int = 0
    outcome: Outcome
    rows: int = 0
    compared: int = 0
    bit_exact: int = 0
    log_prob_mean_abs_diff: float | None = None
    # From the ratio that the trainer's loss used where that was seen, and otherwise from the two log-probs.
    ratio_abs_minus_1: float | None = None
    clipfrac: float | None = None
    cause: str | None = None
    site: str | None = None
    # For a window that did not pass and has no finding.
    reason: str | None = None
    # What is not as it was in the window before.
    changes: tuple[str, ...] = ()
    # `--keep` has deleted its folders.
    dropped: bool = False

    @property
    def passed(self) -> bool:
        return self.outcome in ("parity", "equivalent")

    @property
    def name(self) -> str:
        where = {"rollouts": "rollout", "updates": "from update", "versions": "from weight version"}[self.unit]
        return f"window {self.number} ({where} {self.first})"

    @property
    def numbers(self) -> dict[str, int | float]:
        """Flat, and numbers only, so the first cause is in a key's name. A figure that is not known is left out."""
        found = {
            STEP_KEY: self.number,
            "parity/verdict": _CODES.get(self.outcome, 2),
            "parity/optimizer_steps": self.optimizer_steps,
            "parity/rows": self.rows,
            "parity/tensors_compared": self.compared,
            "parity/tensors_bit_exact": self.bit_exact,
            "parity/log_prob_mean_abs_diff": self.log_prob_mean_abs_diff,
            "parity/ratio_abs_minus_1": self.ratio_abs_minus_1,
            "parity/clipfrac": self.clipfrac,
            f"parity/first_cause/{self.cause}": 1 if self.cause else None,
        }
        return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Onset:
    """When a fault began, by the windows' numbers."""

    # None if no window passed before it.
    last_good: int | None
    first_bad: int
    between: tuple[str, ...] = ()
