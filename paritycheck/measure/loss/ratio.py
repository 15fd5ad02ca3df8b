"""Hold the ratio that the loss used against the one that the dumps predict."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from paritycheck.dump.loss import Backward, LossFiles
from paritycheck.dump.reader import Folder
from paritycheck.measure.case import Case
from paritycheck.measure.loss.samples import Reader, Sample, is_trained_on
from paritycheck.measure.transitions import log_prob_of, outputs_are_equal
from paritycheck.pairing.samples import step_indices
from paritycheck.result import Finding
from paritycheck.result.loss import Direction, RealRatio
from paritycheck.rules.loss.direction import judge_direction, suspect_step
from paritycheck.rules.loss.old_log_prob import Explanation, Pool, explain
from paritycheck.rules.loss.outcome import Outcome, counted

RATIO_SITE = "loss.ratio"
_CLIPPED_WARNING = 0.01
_NOISELESS = Explanation(
    "The trainer scores a step at which the rollout drew no noise.",
    "Train only the steps of the rollout's SDE window, and number them as the rollout does.",
    "schedule",
)


def judge_ratios(
    case: Case, files: Mapping[Folder, LossFiles], clip_range: float, outcome: Outcome
) -> tuple[RealRatio | None, Direction | None]:
    backwards = [(folder, backward) for folder, own in files.items() for backward in own.backwards]
    if not backwards:
        outcome.remarks.append("The trainer's ratio was not found: no backward pass reached a recorded call.")
        return None, None
    reader, missed = Reader(case), Counter[str]()
    samples = [sample for folder, backward in backwards for sample in _samples(reader, folder, backward, missed)]
    for why, count in missed.items():
        outcome.remarks.append(f"The trainer's ratio was not found in {count} of {len(backwards)} losses: {why}.")
    if not samples:
        return None, None
    if not all(pair.left.record.grad or outputs_are_equal(pair) for pair in case.judgement.matching.pairs):
        samples = _loosened(samples)
    faults = len(outcome.findings)
    direction = judge_direction(samples, outcome)
    judged = [sample for sample in samples if sample.tolerance is not None]
    # A wrong step moves the ratio too.
    if len(outcome.findings) == faults:
        _judge(case, judged, outcome)
    ratio = _summary(samples, judged, clip_range)
    _remark(case, samples, outcome)
    # Where the steps themselves show the clipping, it has a warning of its own.
    unforeseen = ratio.clipfrac > _CLIPPED_WARNING >= (case.log_prob.clipfrac if case.log_prob else 0)
    if unforeseen and len(judged) == len(samples) and reader.outputs_are_equal and not any(s.is_off for s in judged):
        outcome.warnings.append(
            f"The loss clips {ratio.clipfrac:.0%} of the on-policy samples before any update, though the DiT's outputs "
            "are bit-exact. If the sampler rounds its next latent, round it before it is scored."
        )
    return ratio, direction


def _samples(reader: Reader, folder: Folder, backward: Backward, missed: Counter[str]) -> list[Sample]:
    if not backward.ratios:
        missed[backward.obstacle or "it has no exp(new - old), as losses other than GRPO's do not"] += 1
        return []
    readings: dict[tuple[int, ...], list[list[Sample]]] = defaultdict(list)
    for ratio in backward.ratios:
        if (found := reader.samples(folder, ratio, backward.update)) is not None:
            readings[ratio.calls].append(found)
    if not readings:
        missed["its exponential does not have one element for each sample"] += 1

    # A KL term may have an exponential of the same form, against a reference. The ratio is the one that is clipped.
    def unlikeness(samples: list[Sample]) -> tuple[bool, bool, int]:
        ratios = [sample.ratio for sample in samples[:1]]
        return all(r.clip is None for r in ratios), all(not r.plain for r in ratios), sum(s.is_off for s in samples)

    return [sample for options in readings.values() for sample in min(options, key=unlikeness)]


def _loosened(samples: list[Sample]) -> list[Sample]:
    """The old log-probs may come from a recompute, whose outputs differ from the rollout's in their own way."""
    widest: dict[int, float] = defaultdict(float)
    for sample in samples:
        widest[sample.step_index] = max(widest[sample.step_index], sample.allowed or 0.0)
    return [
        one if one.tolerance is None else replace(one, tolerance=one.tolerance + 3 * widest[one.step_index])
        for one in samples
    ]


def _judge(case: Case, judged: Sequence[Sample], outcome: Outcome) -> None:
    off = [sample for sample in judged if sample.is_off]
    if not off:
        return
    reason = f"The loss's ratio is not the one that the dumps predict in {len(off)} of {counted(len(judged), 'sample')}"
    worst = max(off, key=lambda sample: math.inf if math.isnan(sample.log_ratio) else abs(sample.log_ratio))
    size = f"The ratio reaches {worst.value:.6g} before any update, where the dumps allow 1 ± {worst.allowed:.1e}."
    why = _NOISELESS if all(sample.noiseless for sample in off) else explain(off, judged, _pool(case))
    if not is_trained_on(off, judged) and why in (None, _NOISELESS):
        outcome.warnings.append(f"{reason}. The loss gave none of those a gradient, so they may be padding. {size}")
    elif why is None and worst.step is None and (finding := suspect_step(off)):
        outcome.fail(reason, replace(finding, evidence=(size,)))
    else:
        # With both log-probs recorded, the old one is the only unknown.
        confirmed = all(sample.new is not None for sample in off)
        why = why or _unexplained(confirmed)
        finding = Finding(
            cause=why.cause,
            site=RATIO_SITE,
            sites=(RATIO_SITE,),
            confidence="confirmed" if confirmed else "likely",
            summary=why.summary,
            fix=why.fix,
            evidence=(*why.evidence, size),
        )
        outcome.fail(reason, finding)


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
        if step.rows and (value := log_prob_of(step)) is not None and math.isfinite(value):
            pool[indices[step.rows[0]]].append(value)
    return pool


def _summary(samples: Sequence[Sample], judged: Sequence[Sample], clip_range: float) -> RealRatio:
    default = 1 - clip_range, 1 + clip_range
    values = np.array([sample.value for sample in samples])
    low, high = np.array([sample.ratio.clip or default for sample in samples]).T
    own = next((sample.ratio.clip for sample in samples if sample.ratio.clip), None)
    return RealRatio(
        samples=len(samples),
        judged=len(judged),
        ratio_abs_minus_1=float(np.abs(values - 1).mean()),
        largest=float(np.abs(values - 1).max()),
        allowed=max((sample.allowed or 0.0 for sample in judged), default=None),
        clipfrac=float(np.mean(~((low <= values) & (values <= high)))),
        clip=own or default,
        own_clip=own is not None,
    )


def _remark(case: Case, samples: Sequence[Sample], outcome: Outcome) -> None:
    """Say where the two tests did not apply."""
    has_steps = bool(case.judgement.matching.pairing.steps[1])
    skipped = Counter[tuple[str, str]]()
    for sample in samples:
        if sample.tolerance is None:
            scaled = "the loss scales or shifts the difference of the log-probs"
            skipped["ratio", scaled if not sample.ratio.plain else "the dumps cannot predict it closely enough"] += 1
        if sample.sine is None and sample.new is None:
            if not has_steps:
                why = "the rollout's step was not observed; give it to --tap"
            elif not sample.residuals:
                why = "no Gaussian log-prob was found below the ratio"
            else:
                why = "the rollout's noise is not known in the same shape, or is no larger than rounding"
            skipped["step's direction", why] += 1
    for (test, why), count in skipped.items():
        outcome.remarks.append(f"The test of the {test} does not apply to {counted(count, 'sample')}: {why}.")
