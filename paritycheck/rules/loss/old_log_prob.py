"""old-log-prob: the loss's ratio is not the one that the dumps predict."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from paritycheck.measure.case import Case
from paritycheck.measure.loss.ratio import RATIO_SITE
from paritycheck.measure.loss.samples import Sample, is_trained_on
from paritycheck.measure.transitions import Transition
from paritycheck.numerics.dtypes import cast, short
from paritycheck.pairing.samples import step_indices
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, warning
from paritycheck.rules.loss.masked_samples import may_be_padding
from paritycheck.rules.rule import Rule
from paritycheck.rules.step.untapped import suspect_step
from paritycheck.words import counted

# The rollout's log-probs at each step.
Pool = Mapping[int, Sequence[float]]
# The log of a ratio that gives a sample a tenth more or less than its weight.
_FAR = 0.1
_REORDER = "Shuffle, slice and gather the old log-probs with the same indices as their latents."


@dataclass(frozen=True)
class Explanation:
    summary: str
    fix: str
    cause: str = "old-log-prob"
    evidence: tuple[str, ...] = ()


_NOISELESS = Explanation(
    "The trainer scores a step at which the rollout drew no noise.",
    "Train only the steps of the rollout's SDE window, and number them as the rollout does.",
    "schedule",
)


def _check(case: Case) -> Iterator[Entry]:
    judged = [sample for sample in case.training.samples if sample.tolerance is not None]
    off = [sample for sample in judged if sample.is_off]
    # A wrong step moves the ratio too.
    if not off or case.training.askew:
        return
    reason = f"The loss's ratio is not the one that the dumps predict in {len(off)} of {counted(len(judged), 'sample')}"
    worst = max(off, key=lambda sample: math.inf if math.isnan(sample.log_ratio) else abs(sample.log_ratio))
    size = f"The ratio reaches {worst.value:.6g} before any update, where the dumps allow 1 ± {worst.allowed:.1e}."
    why = _NOISELESS if all(sample.noiseless for sample in off) else explain(off, judged, _pool(case))
    if not is_trained_on(off, judged) and why in (None, _NOISELESS):
        yield may_be_padding(RATIO_SITE, f"{reason}. {size}")
    elif why is None and worst.step is None and (finding := suspect_step(case, off)):
        yield fault(replace(finding, evidence=(size,)), reason)
    else:
        # With both log-probs recorded, the old one is the only unknown.
        confirmed = all(sample.new is not None for sample in off)
        why = why or _unexplained(confirmed)
        finding = Finding(
            cause=why.cause,
            site=RATIO_SITE,
            confidence="confirmed" if confirmed else "likely",
            summary=why.summary,
            fix=why.fix,
            evidence=(*why.evidence, size),
        )
        yield fault(finding, reason)


def _far_and_unjudged(case: Case) -> Iterator[Entry]:
    """Where the loss clips them, `clipped` speaks."""
    unjudged = [one for one in case.training.samples if one.tolerance is None and one.ratio.plain and one.pulled]
    far = [one for one in unjudged if not abs(one.log_ratio) <= _FAR and not one.ratio.clip]
    if far:
        summary = (
            f"The ratio of {counted(len(far), 'on-policy sample')} is far from 1, such as {far[0].value:.3g}, and the "
            "dumps cannot predict it. That is healthy only if rounding outweighs the noise of those steps."
        )
        fix = "Give both sides' step to --tap to settle it."
        finding = Finding(cause=RULE.id, site=RATIO_SITE, confidence="likely", summary=summary, fix=fix)
        yield replace(warning(finding), is_consequence=True)


def _unexplained(tapped: bool) -> Explanation:
    fix = "Follow the old log-probs from the rollout to the loss: they may be stale, or of other samples."
    if tapped:
        return Explanation("The loss does not subtract the log-probs that the rollout computed for these samples.", fix)
    return Explanation(
        "Either the old log-probs are not the rollout's for these samples, or the trainer's step is not the rollout's.",
        f"{fix} Give both sides' step to --tap to settle it.",
    )


def _pool(case: Case) -> Pool:
    pairing = case.judgement.matching.pairing
    indices, pool = step_indices(pairing.rows[1]), defaultdict(list)
    for step in pairing.steps[1]:
        if step.rows and (value := Transition(step).sample_log_prob) is not None and math.isfinite(value):
            pool[indices[step.rows[0]]].append(value)
    return pool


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


RULE = Rule(
    id="old-log-prob",
    needs="rollout",
    title="The old log-probs are other samples' or steps', are shifted, or were kept in half precision.",
    evidence="Autograd saves the ratio exp(new - old), so the one that the trainer really used is read from the "
    "graph. It must be no further from 1 than the dumps allow: the difference of the two recorded "
    "log-probs, or without a tap, what rounding and the two sides' outputs can do. The finding names the "
    "permutation, the offset in steps, the constant or the cast. A ratio that the dumps cannot predict gets a "
    f"warning if it is over {_FAR:.0%} from 1 and the loss does not clip it.",
    healthy="A ratio nearer to 1 is no fault, since a trainer may recompute its old log-probs. Where that pass "
    "differs from the rollout, about four times as much is allowed.",
    fix="Keep the old log-probs in fp32, and shuffle them with their latents.",
    checks=(_check, _far_and_unjudged),
    rank=20,
)
