"""What every cause may consult, and the phrases that they share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paritycheck.dump.reader import Dump, Stored
from paritycheck.dump.schema import RECIPE_FILE
from paritycheck.measure.judgement import Judgement
from paritycheck.measure.log_probs import derived, observed
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.distances import measure
from paritycheck.numerics.dtypes import cast, epsilon, is_float, same_bits, short, widen
from paritycheck.private import shell_line
from paritycheck.result.log_probs import LogProb
from paritycheck.run.rows import DumpRow

_ULP_BINS = ("by 1", "by 2", "by up to 4", "by up to 16", "by up to 256", "by more than 256")


@dataclass(frozen=True)
class Case:
    sides: tuple[str, str]
    rows: tuple[Sequence[DumpRow], Sequence[DumpRow]]
    # The command that captures the same run with every value.
    capture: str
    judgement: Judgement
    log_prob: LogProb | None

    @property
    def is_training(self) -> bool:
        """The left is a trainer, which a recipe's settings can change."""
        return self.sides[0] == "train"

    @property
    def who(self) -> tuple[str, str]:
        """The sides as a sentence names them."""
        return ("trainer", "rollout") if self.is_training else ("left run", "right run")

    @cached_property
    def is_recipe(self) -> bool:
        """It is a built-in run, whose user changes keys and no code."""
        return any((sides.dump.path / RECIPE_FILE).is_file() for sides in self.judgement.matching.pairing.split)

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


def gather(judgement: Judgement, clip_range: float) -> Case:
    pairing = judgement.matching.pairing
    log_prob = observed(judgement.step_pairs, {gap.pair for gap in judgement.unexplained}, clip_range)
    if log_prob is None and pairing.training:
        log_prob = derived(judgement.matching.pairs, pairing.partners.branches, pairing.steps[1], clip_range)
    return Case(
        pairing.sides, pairing.rows, _capture_command([sides.dump for sides in pairing.split]), judgement, log_prob
    )


def _capture_command(dumps: Sequence[Dump]) -> str:
    """The commands that capture the same run with every value."""
    commands = []
    for dump in sorted(dumps, key=lambda dump: min(folder.process.started for folder in dump.folders)):
        first = min(dump.folders, key=lambda folder: folder.process.started)
        recipe = dump.path / RECIPE_FILE
        words = [str(recipe)] if recipe.is_file() else dump.command or ["--", *first.process.command]
        commands.append(["paritycheck", "dump", "--values", "all", *words])
    return " && ".join(dict.fromkeys(map(shell_line, commands)))


def load_both(tensors: tuple[Stored, Stored]) -> tuple[np.ndarray, np.ndarray] | None:
    left, right = tensors[0].load(), tensors[1].load()
    return None if left is None or right is None else (left, right)


def compute_dtype(row: DumpRow) -> str | None:
    """The dtype of the call's matrix products: that of autocast, or else of most weights."""
    return row.record.autocast or weight_dtype(row)


def autocast_fix(case: Case, right: DumpRow) -> str:
    dtype = right.record.autocast
    how = f"under torch.autocast with dtype=torch.{dtype}" if dtype else "with autocast off"
    return f"Run the {case.who[0]}'s DiT {how}, as the {case.who[1]} does."


def weight_dtype(row: DumpRow) -> str | None:
    weights = row.event.folder.weights(row.record.weights)
    dtypes = Counter(w.dtype for w in weights if w.name == "weight" and len(w.shape) > 1 and is_float(w.dtype))
    return dtypes.most_common(1)[0][0] if dtypes else None


def size_of(left: np.ndarray, right: np.ndarray) -> tuple[str, ...]:
    if left.shape != right.shape:
        return ()
    difference = measure(left, right)
    bins = [f"{count} {words}" for count, words in zip(difference.ulps, _ULP_BINS, strict=False) if count]
    size = f"{difference.count} of {difference.elements} elements differ, by at most {difference.max_abs:.3g}."
    return (size + f" In steps of the last bit (ULPs): {', '.join(bins)}." * bool(bins),)


def rounding_level(*dtypes: str | None) -> float:
    """The largest relative distance that another order of operations explains. Long fp32 sums drift further."""
    floats = [dtype for dtype in dtypes if dtype and is_float(dtype)]
    return max(2e-5, *(2 * epsilon(dtype) for dtype in floats)) if floats else 0.0


def within_rounding(left: np.ndarray, right: np.ndarray, *dtypes: str | None) -> bool:
    level = rounding_level(left.dtype.name, right.dtype.name, *dtypes)
    return left.shape == right.shape and relative_distance(left, right) <= level


def held_in_half(values: np.ndarray) -> str | None:
    """The half-precision dtype that a wider tensor has evidently passed through."""
    if not is_float(values.dtype.name) or values.dtype.itemsize <= 2 or len(np.unique(values.reshape(-1)[:256])) < 8:
        return None
    return next(
        (d for d in ("bfloat16", "float16") if same_bits(cast(cast(values, d), values.dtype.name), values)), None
    )
