"""rounded-after-scoring: the rollout scores the latent that it drew, and then stores a rounded copy."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from paritycheck.dump.sites import NEXT
from paritycheck.measure.case import Case
from paritycheck.result import Confidence, Finding
from paritycheck.result.entry import Entry, fault, warning
from paritycheck.result.loss import RealRatio
from paritycheck.rules.loss.clip_range import leaves_out_one
from paritycheck.rules.loss.clipped import MOST_CLIPPED, NOTICEABLE, ways_out
from paritycheck.rules.rule import Rule

_BEFORE = "keep the latents in fp32 or round them before they are scored"


def _check(case: Case) -> Iterator[Entry]:
    gaps = [score.latent for score in case.judgement.scores if score.latent is not None]
    ratio = case.training.figures.ratio if case.training.figures else None
    # No rounding makes a NaN.
    if not math.isfinite(sum(gaps) + (ratio.ratio_abs_minus_1 if ratio else 0)):
        return
    low, high = ratio.clip if ratio else (1 - case.clip_range, 1 + case.clip_range)
    if leaves_out_one((low, high)):
        return
    if gaps:
        share = sum(not math.log(max(low, 1e-300)) <= gap <= math.log(high) for gap in gaps) / len(gaps)
    elif case.log_prob and case.log_prob.latent_clipfrac is not None and not (ratio and ratio.own_clip):
        share = case.log_prob.latent_clipfrac
    elif ratio and ratio.judged == ratio.samples and not case.other_outputs and _is_as_predicted(case):
        # With bit-exact outputs and an honest step, nothing else is left to move the ratio.
        share = ratio.clipfrac
    else:
        return
    # A trainer that recomputes its old log-probs is not moved by it.
    share = min(share, ratio.clipfrac) if ratio else share
    if share <= NOTICEABLE:
        return
    fix, settings = ways_out(case, case.training.samples, _BEFORE)
    summary = (
        f"The next latent is rounded after it was scored. That alone puts {share:.0%} of the samples outside the clip "
        f"range of {high - 1:.3g} before any update."
    )
    confidence: Confidence = "confirmed" if gaps else "likely"
    finding = Finding(cause=RULE.id, site=NEXT, confidence=confidence, summary=summary, fix=fix, settings=settings)
    if ratio and (share > MOST_CLIPPED if ratio.own_clip else _spoils_an_assumed_range(case, ratio, gaps, share)):
        yield fault(finding)
    else:
        harmless = (
            "those few are all" if ratio and ratio.own_clip else "the loss has a wider range (--clip-range), or none"
        )
        harmless += "" if ratio else ", or the trainer recomputes its old log-probs"
        yield warning(replace(finding, summary=f"{summary} It does little harm if {harmless}."))


def _is_as_predicted(case: Case) -> bool:
    return not any(sample.is_off or sample.is_askew or sample.new is not None for sample in case.training.samples)


def _spoils_an_assumed_range(case: Case, ratio: RealRatio, gaps: list[float], share: float) -> bool:
    """A stock engine rounds in this way for every trainer, so there only the loss's own range can show harm."""
    if any(row.record.request is not None for row in case.rows[1]):
        return False
    # Few samples give a share by chance. The gap is a sum of many roundings, so its mean size gives a steadier one.
    size = fmean(map(abs, gaps)) if gaps else ratio.ratio_abs_minus_1
    return max(share, math.erfc(case.clip_range / (math.sqrt(math.pi) * size))) > MOST_CLIPPED


RULE = Rule(
    id="rounded-after-scoring",
    needs="rollout",
    title="The stored latent is not the one that the rollout scored, and that alone gets samples clipped.",
    evidence="The rollout scores the latent that it drew, and then rounds it to the model's dtype. The trainer "
    "scores the rounded one, so the ratio is off although the models agree bit for bit. It is a mismatch "
    f"when the loss's real ratio shows that this puts more than {MOST_CLIPPED:.0%} of the samples outside "
    "the clip range. Where the loss's own range is not found, `--clip-range` stands in.",
    healthy="A trainer that recomputes its old log-probs, or whose range is wide enough, passes. Where the loss's "
    f"ratio was not seen, or the share is between {NOTICEABLE:.0%} and the limit, it is a warning. So is an "
    "engine's own rounding, where the loss shows no range of its own.",
    fix="Keep the latents in fp32, round them before they are scored, recompute the old log-probs, or widen the range.",
    checks=(_check,),
    rank=80,
)
