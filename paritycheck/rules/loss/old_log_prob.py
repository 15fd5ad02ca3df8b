"""Explain a ratio that the dumps do not predict: which old log-probs did the loss really use?"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paritycheck.measure.loss.samples import Sample
from paritycheck.numerics.dtypes import cast, short
from paritycheck.result import Cause

# The rollout's log-probs at each step.
Pool = Mapping[int, Sequence[float]]
_REORDER = "Shuffle, slice and gather the old log-probs with the same indices as their latents."


@dataclass(frozen=True)
class Explanation:
    summary: str
    fix: str
    cause: Cause = "old-log-prob"
    evidence: tuple[str, ...] = ()


def explain(off: Sequence[Sample], samples: Sequence[Sample], pool: Pool) -> Explanation | None:
    """`off` are the samples whose ratio is wrong, among all that were judged."""
    if any(not math.isfinite(sample.log_ratio) for sample in off):
        return Explanation(
            "The ratio is NaN, zero or infinite.",
            "Look for a std of zero or a NaN in the step, and for old log-probs that were never filled in.",
            "log-prob" if off[0].new is None else "old-log-prob",
        )
    return _rounded(off) or _constant(off) or _borrowed(off, samples, pool) or _exchanged(off, samples)


def _used(sample: Sample) -> float:
    """The old log-prob that gives the real ratio. An untapped trainer's new one is the rollout's, but for rounding."""
    return (sample.old or 0.0) + sample.predicted - sample.log_ratio


def _grouped(samples: Sequence[Sample], key: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    groups: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return list(groups.values())


def _rounded(off: Sequence[Sample]) -> Explanation | None:
    for dtype in ("bfloat16", "float16"):
        if all(
            one.old is not None and abs(float(cast(np.array(one.old), dtype)) - _used(one)) <= (one.tolerance or 0)
            for one in off
        ):
            summary = f"The old log-probs are the rollout's, cast to {short(dtype)}."
            return Explanation(summary, "Keep the old log-probs in fp32 from the rollout to the loss.")
    return None


def _constant(off: Sequence[Sample]) -> Explanation | None:
    def offset(samples: Sequence[Sample]) -> float | None:
        offsets = [sample.log_ratio - sample.predicted for sample in samples]
        middle = statistics.median(offsets)
        slack = [2 * (sample.tolerance or 0) for sample in samples]
        fits = all(abs(one - middle) <= most < abs(middle) / 2 for one, most in zip(offsets, slack, strict=True))
        return middle if fits and len({sample.pairs[0].right for sample in samples}) > 1 else None

    if (common := offset(off)) is not None:
        way = "low" if common > 0 else "high"
        return Explanation(
            f"The old log-probs are off by a constant: each is {abs(common):.4g} too {way}.",
            "Find what is added to the old log-probs, or to the new ones alone, on the way to the loss.",
        )
    by_step = {group[0].step_index: offset(group) for group in _grouped(off, lambda sample: sample.step_index)}
    if None in by_step.values():
        return None
    shown = ", ".join(f"{value:+.4g} at step {step}" for step, value in sorted(by_step.items())[:3])
    return Explanation(
        f"The new log-probs differ from the old by a constant at each step: {shown}.",
        "Use one formula on both sides: one may leave out the log of the std, or the Gaussian's constant.",
        "log-prob" if off[0].new is None else "old-log-prob",
    )


def _borrowed(off: Sequence[Sample], samples: Sequence[Sample], pool: Pool) -> Explanation | None:
    if any(sample.old is None for sample in off):
        return None
    sorted_pool = {step: np.sort(values) for step, values in pool.items() if len(values)}
    everywhere = np.sort(np.concatenate([[], *sorted_pool.values()]))

    def found(steps_away: int | None, shift: float) -> float:
        hits = 0
        for sample in off:
            values = (
                everywhere if steps_away is None else sorted_pool.get(sample.step_index + steps_away, everywhere[:0])
            )
            slack = sample.tolerance or 0
            low, high = np.searchsorted(values, _used(sample) + shift * slack + np.array([-slack, slack]))
            hits += int(high > low)
        return hits / len(off)

    for steps_away in (0, 1, -1, 2, -2, None):
        # Among enough log-probs every number has a neighbour, so numbers beside the real ones must find fewer.
        if found(steps_away, 0) >= (0.7 if steps_away else 0.95) and found(steps_away, 3) + found(steps_away, -3) <= 1:
            if steps_away == 0:
                summary = "The old log-probs are those of other samples at the same step."
                return Explanation(summary, _REORDER, evidence=_permutation(off, samples, lambda one: one.old))
            if steps_away is None:
                return Explanation("The old log-probs are those of other samples or steps.", _REORDER)
            steps = f"{abs(steps_away)} step{'s' * (abs(steps_away) > 1)} {'later' if steps_away > 0 else 'earlier'}"
            return Explanation(f"The old log-probs are those of {steps}.", "Index them by the step of their latent.")
    return None


def _exchanged(off: Sequence[Sample], samples: Sequence[Sample]) -> Explanation | None:
    """With no log-prob recorded: what one sample gains by a permutation another loses, so the logs add up to zero."""
    level: dict[Sample, float] = {}
    for group in _grouped(samples, lambda sample: (sample.update, sample.step_index)):
        logs = [sample.log_ratio - sample.predicted for sample in group]
        slack = math.sqrt(sum((sample.tolerance or 0) ** 2 for sample in group))
        if not abs(sum(logs)) <= min(slack, 0.1 * math.sqrt(sum(log**2 for log in logs))) and any(
            s.is_off for s in group
        ):
            return None
        squares = {sample: sample.residuals[0].mean_square for sample in group if sample.residuals}
        # A Gaussian's log-prob, but for a constant. Over many elements the mean square is near the variance.
        level |= {
            one: -square * len(squares) / (2 * sum(squares.values())) for one, square in squares.items() if square
        }
    summary = "The old log-probs are those of other samples: at each step the errors add up to zero."
    return Explanation(summary, _REORDER, evidence=_permutation(off, samples, level.get))


def _permutation(
    off: Sequence[Sample], samples: Sequence[Sample], log_prob: Callable[[Sample], float | None]
) -> tuple[str, ...]:
    """Name it, for the first of a few batches whose samples have only each other's old log-probs."""
    for ratio in list({id(sample.ratio): sample.ratio for sample in off}.values())[:8]:
        batch = [sample for sample in samples if sample.ratio is ratio]
        own = np.array([log_prob(sample) for sample in batch], dtype=float)
        errors = np.array([sample.log_ratio - sample.predicted for sample in batch])
        misses = np.abs((own - errors)[:, None] - own)
        sources = misses.argmin(1)
        near = misses.min(1) <= np.array([sample.tolerance or 0 for sample in batch]) + 0.2 * np.abs(errors)
        if near.all() and len(set(sources)) == len(batch) == len(ratio.pulled) <= 32:
            elements = [sample.element for sample in batch]
            taken = [elements[source] for source in sources]
            return (f"In one batch at step {batch[0].step_index}, samples {elements} have those of {taken}.",)
    return ()
