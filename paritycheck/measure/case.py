"""What every rule may consult, and the phrases that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from paritycheck.dump.hook_points import hook_points
from paritycheck.dump.opened import Stored
from paritycheck.dump.schema import RECIPE_FILE
from paritycheck.dump.sites import is_output
from paritycheck.measure.judgement import Judgement, judge
from paritycheck.measure.log_probs import derived_scores, summary
from paritycheck.measure.loss.training import Training, follow
from paritycheck.numerics.distances import measure
from paritycheck.numerics.dtypes import cast, is_float, same_bits, short, widen
from paritycheck.pairing.nft.noised import Noised
from paritycheck.pairing.sites.groups import Group, match_sites
from paritycheck.pairing.stage import pair_rows
from paritycheck.progress import Progress
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault
from paritycheck.result.log_probs import LogProb
from paritycheck.run.again import Changes, capture_again
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import DumpRow
from paritycheck.run.run import Run

_ULP_BINS = ("by 1", "by 2", "by up to 4", "by up to 16", "by up to 256", "by more than 256")


@dataclass(frozen=True)
class Case:
    sides: tuple[str, str]
    rows: tuple[Sequence[DumpRow], Sequence[DumpRow]]
    # The flags that the run is judged by, for the commands that findings and doubts print.
    flags: tuple[str, ...]
    judgement: Judgement
    log_prob: LogProb | None
    training: Training
    clip_range: float

    @property
    def is_training(self) -> bool:
        """The left is a trainer, which a recipe's settings can change."""
        return self.sides[0] == "train"

    @property
    def run(self) -> Run:
        return self.judgement.matching.pairing.run

    def again(self, changes: Changes | None = None) -> str:
        """The command that captures and judges the same run once more, with these flags of `dump` changed."""
        return capture_again(self.run.dumps, changes or {}, self.flags)

    @cached_property
    def capture(self) -> str:
        return self.again({"--values": ["all"]})

    @property
    def with_a_tap(self) -> str:
        """The same, with the functions that look like a step tapped."""
        folders = dict.fromkeys(row.event.folder for rows in self.rows for row in rows)
        names = [*dict.fromkeys(name for folder in folders for name in hook_points(folder).lookalikes)]
        return self.again({"--tap": names or ["MODULE:FUNCTION"]})

    @property
    def noised(self) -> Noised | None:
        """None unless it is an NFT run."""
        return self.judgement.matching.pairing.partners.noised

    @cached_property
    def other_outputs(self) -> list[Group]:
        """The groups of pairs whose outputs differ."""
        return [group for group in self.judgement.matching.groups if _output_unequal(group)]

    @property
    def have_parted(self) -> bool:
        """Once two runs' samplers have parted ways they never meet again, so their later latents are a symptom."""
        differ = self.other_outputs or any(step.unequal for step in self.judgement.step_pairs)
        return not self.is_training and bool(differ)

    def row_fault(self, disposition: Disposition, finding: Finding, position: float, side: str | None = None) -> Entry:
        """For rows or steps that the ledger counts under a fault."""
        entry = fault(finding, self.judgement.ledger.reason(disposition, side), "rows")
        return replace(entry, position=position)

    @property
    def who(self) -> tuple[str, str]:
        """The sides as a sentence names them."""
        return ("trainer", "rollout") if self.is_training else ("left run", "right run")

    @cached_property
    def is_recipe(self) -> bool:
        """It is a built-in run, whose user changes keys and no code."""
        return any((sides.dump.path / RECIPE_FILE).is_file() for sides in self.run.split)

    def settings(self, changes: dict[str, str]) -> dict[str, str]:
        return changes if self.is_training else {}

    def both(self, left: object, right: object) -> str:
        return f"{self.sides[0]} {left}, {self.sides[1]} {right}"

    def show(self, left: np.ndarray, right: np.ndarray) -> str:
        """The first element that differs, as each side has it."""
        unequal = np.flatnonzero(widen(left).reshape(-1) != widen(right).reshape(-1))
        at = int(unequal[0]) if len(unequal) else 0
        shown = (
            f"{short(v.dtype.name)} {widen(v.reshape(-1)[at : at + 1])[0]:.8g}" if v.size else "" for v in (left, right)
        )
        return self.both(*shown)

    @cached_property
    def right_inputs(self) -> dict[tuple[str, int], DumpRow]:
        """A row on the right for each input that it ever had."""
        return {item: row for row in self.rows[1] for item in row.input_digests().items()}


def measure_run(run: Run, clip_range: float, flags: tuple[str, ...], progress: Progress) -> Case:
    pairing = pair_rows(run, progress)
    judgement = judge(match_sites(pairing, progress), progress)
    log_prob = summary(judgement.scores, clip_range, derived=False)
    if log_prob is None and pairing.training and pairing.steps[1]:
        with np.errstate(all="ignore"):
            scores = list(derived_scores(judgement.matching.pairs, pairing.partners.branches, pairing.steps[1]))
        log_prob = summary(scores, clip_range, derived=True)
    return Case(pairing.sides, pairing.rows, flags, judgement, log_prob, follow(judgement, clip_range), clip_range)


def load_both(tensors: tuple[Stored, Stored]) -> tuple[np.ndarray, np.ndarray] | None:
    left, right = tensors[0].load(), tensors[1].load()
    return None if left is None or right is None else (left, right)


def autocast_fix(case: Case, right: DumpRow) -> str:
    dtype = right.record.autocast
    how = f"under torch.autocast with dtype=torch.{dtype}" if dtype else "with autocast off"
    return f"Run the {case.who[0]}'s DiT {how}, as the {case.who[1]} does."


def size_of(left: np.ndarray, right: np.ndarray) -> tuple[str, ...]:
    if left.shape != right.shape:
        return ()
    difference = measure(left, right)
    bins = [f"{count} {words}" for count, words in zip(difference.ulps, _ULP_BINS, strict=False) if count]
    size = f"{difference.count} of {difference.elements} elements differ, by at most {difference.max_abs:.3g}."
    return (size + f" In steps of the last bit (ULPs): {', '.join(bins)}." * bool(bins),)


def held_in_half(values: np.ndarray) -> str | None:
    """The half-precision dtype that a wider tensor has evidently passed through."""
    if not is_float(values.dtype.name) or values.dtype.itemsize <= 2 or len(np.unique(values.reshape(-1)[:256])) < 8:
        return None
    return next(
        (d for d in ("bfloat16", "float16") if same_bits(cast(cast(values, d), values.dtype.name), values)), None
    )


def _output_unequal(group: Group) -> bool:
    return any(is_output(group.plan.sites[index]) for index in np.flatnonzero(group.plan.at_boundary & ~group.equal))
