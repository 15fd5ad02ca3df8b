"""The ratio that the loss used, for each on-policy sample."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paritycheck.dump.loss import Backward
from paritycheck.dump.opened import Folder
from paritycheck.measure.judgement import Judgement
from paritycheck.measure.loss.errors import outputs_are_equal
from paritycheck.measure.loss.samples import Reader, Sample
from paritycheck.result.loss import RealRatio

RATIO_SITE = "loss.ratio"


def samples_of(judgement: Judgement, backwards: Sequence[tuple[Folder, Backward]]) -> tuple[list[Sample], Counter[str]]:
    """The samples, and for each reason why a loss gave none, the number of such losses."""
    reader, missed = Reader(judgement), Counter[str]()
    samples = [sample for folder, backward in backwards for sample in _samples(reader, folder, backward, missed)]
    if not all(pair.left.record.grad or outputs_are_equal(pair) for pair in judgement.matching.pairs):
        samples = _loosened(samples)
    return samples, missed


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


def ratio_of(samples: Sequence[Sample], clip_range: float) -> RealRatio:
    judged = [sample for sample in samples if sample.tolerance is not None]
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
