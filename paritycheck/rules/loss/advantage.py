"""advantage: the samples do not each get their own weight in the loss."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from paritycheck.measure.case import Case
from paritycheck.measure.loss.passes import Turn
from paritycheck.result.entry import Entry, note
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import LOSS_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job

# The samples that have the weight of the first of their batch: enough for a warning, and too many for chance.
_NOTICEABLE, _BEYOND_CHANCE = 4, 8
_FEWEST_OF_ONE_SIGN = 8
_CROSSED = {
    "advantage": "The loss multiplies every sample by every sample's advantage, so each gets their mean.",
    "old": "The loss takes every sample's old log-prob from every sample's new one.",
}
_OWN = "Give each sample its own reward less the mean of its group."


def _batches(turns: Sequence[Turn]) -> list[list[list[float]]]:
    """For each timestep, the weights other than zero of the samples of each batch."""
    found: dict[tuple, dict[tuple, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for turn in turns:
        for ratio in (ratio for ratio in turn.backward.policy_ratios if ratio.gradients):
            for row, weight in zip(turn.elements(ratio), np.frombuffer(ratio.gradients, "<f8").tolist(), strict=True):
                if row is not None and weight and math.isfinite(weight):
                    found[row.timestep()][row.event.folder, row.record.seq][row.key] = weight
    return [[list(batch.values()) for batch in batches.values()] for batches in found.values()]


def _check(case: Case, job: Job) -> Iterator[Entry]:
    if crossed := next((backward.crossed for backward in job.backwards if backward.crossed), None):
        summary = f"{_CROSSED[crossed]} Tensors of shapes (n,) and (n, 1) were broadcast to (n, n)."
        yield proven(RULE, LOSS_SITE, "broadcast", summary, "Give both tensors one shape, for instance with flatten().")
        return
    read = [(b.update, ratio) for b in job.backwards for ratio in b.policy_ratios if ratio.gradients]
    weights = np.concatenate([[], *(np.frombuffer(ratio.gradients, "<f8") for _, ratio in read)])
    if not weights.any():
        if len({update for update, _ in read}) > 1:
            summary = "Every sample of every update has a weight of zero in the loss."
            yield suspected(RULE, LOSS_SITE, "zero", summary, "the rewards of each group were equal by chance", _OWN)
        return
    steps = _batches(case.training.turns[job])
    batches = max(steps, key=lambda own: sum(map(len, own)), default=[])
    samples = sum(map(len, batches))
    is_flat = all(max(batch) - min(batch) <= 1e-6 * abs(batch[0]) for own in steps for batch in own)
    # A loss's scale changes by powers of two, and a last batch may be smaller.
    values = {float(f"{math.frexp(batch[0])[0]:.4g}") for batch in batches}
    is_mixed = weights.min() < 0 < weights.max()
    varies = is_mixed or len(values) > 2
    if is_flat and not varies and not any(ratio.weighted for _, ratio in read):
        yield note(RULE.id, "The loss has no advantages: it raises the ratio of every sample alike.", "loss")
    elif is_flat and samples - len(batches) >= _NOTICEABLE:
        summary = f"In every batch, all samples have one weight in the loss ({samples} samples at one step)."
        if varies and samples - len(batches) >= _BEYOND_CHANCE:
            fix = "Keep the advantages' batch dimension: look for a mean(), an item() or an index [0] on their way."
            yield proven(RULE, LOSS_SITE, "uniform", summary, fix)
        else:
            yield suspected(RULE, LOSS_SITE, "uniform", summary, "they were chosen for their rewards beforehand", _OWN)
    elif samples >= _FEWEST_OF_ONE_SIGN and not is_mixed:
        summary = f"All {samples} samples of a step have advantages of one sign, as rewards without a baseline do."
        entry = suspected(RULE, LOSS_SITE, "one-sign", summary, "the method weights samples by their rewards", _OWN)
        # Ratios that are clipped on one side leave the samples of one sign.
        yield replace(entry, is_consequence=True)


RULE = Rule(
    id="advantage",
    needs="training",
    title="The samples do not each get their own advantage.",
    evidence="The gradient at each sample's ratio shows its advantage. It is a fault when the graph broadcasts n "
    "samples against n advantages or old log-probs, or when each batch has one weight that changes from batch to "
    f"batch, in at least {_BEYOND_CHANCE} samples beyond each batch's first. One weight for the whole run, weights of "
    f"one sign in {_FEWEST_OF_ONE_SIGN} samples or more, and no weight at all in two updates get a warning. "
    "Advantages that belong to other samples, or whose sign is turned, show only between two runs.",
    healthy="Training on the best samples alone, and weighting by rewards, give the warnings. A batch of one sample's "
    "steps passes, and a loss with no advantages at all gets a note.",
    fix="Keep one advantage for each sample, in the shape of the ratio, and subtract the group's mean.",
    checks=(for_each_job(_check),),
    rank=8,
)
