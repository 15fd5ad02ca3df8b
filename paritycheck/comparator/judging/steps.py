"""Judge paired steps by value."""

import math
from collections.abc import Sequence
from dataclasses import replace

from paritycheck.comparator.judging.tally import Tally
from paritycheck.comparator.pairing.steps import StepPair
from paritycheck.dump.reader import Stored
from paritycheck.dump.sites import DRAWN, GUIDED, LOG_PROB, MEAN, NEXT, SAMPLE, SIGMA, SIGMA_NEXT, SIGMAS, STD
from paritycheck.numerics.dtypes import same_bits

_ORDER = (SAMPLE, GUIDED, SIGMAS, STD, MEAN, NEXT)
_NOT_JUDGED = (DRAWN, LOG_PROB, SIGMA, SIGMA_NEXT)


def judge_steps(step_pairs: Sequence[StepPair], tally: Tally) -> None:
    for pair in step_pairs:
        for site in dict.fromkeys([*_ORDER, *pair.left.sites]):
            if site not in _NOT_JUDGED and (outcome := _judge(pair, site)) is not None:
                tensors, equal = outcome
                tally.add(site, tensors, pair.step, 1, int(equal))
                pair.compared.append(site)
                if not equal:
                    pair.unequal.append(site)
                    if (values := pair.values(site)) is not None and values[0].shape == values[1].shape:
                        tally.measure(site, *values)


def _judge(pair: StepPair, site: str) -> tuple[tuple[Stored, Stored], bool] | None:
    if site == SIGMAS:
        if (values := pair.values(site)) is None:
            return None
        both = Stored("float32", (2,), 0, pair.left.event.folder)
        return (both, both), same_bits(*values)
    ours, theirs = pair.left.site(site), pair.right.site(site)
    if (
        ours is None
        or theirs is None
        or (site == NEXT and pair.left.event.record.drew and not pair.right.event.record.drew)
    ):
        return None
    if math.prod(ours.shape) == math.prod(theirs.shape):
        ours = replace(ours, shape=theirs.shape)
    if ours.equals(theirs):
        return (ours, theirs), True
    # These two have more than one right reading.
    if site in (STD, NEXT) and (values := pair.values(site)) is not None:
        return (ours, theirs), same_bits(*values)
    if site == NEXT and pair.right.site(DRAWN) is None and pair.right.event.record.drew != pair.left.event.record.drew:
        # A budget has dropped the values, and without them the sampler's own rounding cannot be allowed for.
        return None
    return (ours, theirs), False
