"""Judge paired steps by value, and give every step its disposition."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from paritycheck.dump.opened import Stored
from paritycheck.dump.schema import Scalar, as_number
from paritycheck.dump.sites import DRAWN, GUIDED, LOG_PROB, MEAN, NEXT, SAMPLE, SIGMA, SIGMA_NEXT, SIGMAS, STD
from paritycheck.measure.gaps import Unexplained
from paritycheck.measure.tally import Tally
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import same_bits
from paritycheck.pairing.left_out import cut_after
from paritycheck.pairing.samples import Step
from paritycheck.pairing.sites.groups import Matching
from paritycheck.pairing.stage import Pairing
from paritycheck.pairing.steps import StepPair
from paritycheck.run.dispositions import Disposition
from paritycheck.run.neighbours import NEAR
from paritycheck.run.rows import DumpRow

_ORDER = (SAMPLE, GUIDED, SIGMAS, STD, MEAN, NEXT)
CONSULTED = (DRAWN, LOG_PROB, SIGMA, SIGMA_NEXT)


def judge_steps(step_pairs: Sequence[StepPair], tally: Tally) -> None:
    for pair in step_pairs:
        _count(pair, (site for site in dict.fromkeys([*_ORDER, *pair.left.sites]) if site not in CONSULTED), tally)


def _count(pair: StepPair, sites: Iterable[str], tally: Tally) -> None:
    for site in sites:
        if (outcome := _judge(pair, site)) is not None:
            tensors, equal = outcome
            tally.add(site, tensors, pair.step, 1, int(equal))
            pair.compared.append(site)
            if not equal:
                pair.unequal.append(site)
                if (values := pair.values(site)) is not None and values[0].shape == values[1].shape:
                    tally.measure(site, *values)


def judge_off_policy(step_pairs: Sequence[StepPair], tally: Tally) -> list[StepPair]:
    """The off-policy steps that differ where no update explains it: in what they were given, or in their settings."""

    def given(pair: StepPair) -> tuple[str, ...]:
        return (SAMPLE, SIGMAS, STD) if pair.left.event.record.drew else (SAMPLE, SIGMAS, STD, NEXT)

    def differs(pair: StepPair) -> bool:
        outcomes = (_judge(pair, site) for site in given(pair))
        return any(outcome and not outcome[1] for outcome in outcomes) or bool(other_settings(pair))

    faulty = [*filter(differs, step_pairs)]
    for pair in faulty:
        _count(pair, given(pair), tally)
    return faulty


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


def other_settings(pair: StepPair) -> dict[str, tuple[Scalar, Scalar]]:
    """The settings that both steps record, and that differ."""
    ours, theirs = pair.left.event.layout.arguments, pair.right.event.layout.arguments
    return {name: (value, theirs[name]) for name, value in ours.items() if not _agree(value, theirs.get(name, value))}


def _agree(one: Scalar, other: Scalar) -> bool:
    if (ours := as_number(one)) is not None and (theirs := as_number(other)) is not None:
        # One side may have held it in fp32.
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return str(one).casefold() == str(other).casefold()


def is_left_out(pair: StepPair, pairing: Pairing) -> bool:
    """Whether it is the first step of a sample that the budget left out, and that shares its inputs with one kept."""
    scored, stored = pair.left.site(NEXT), pair.right.site(NEXT)
    if pair.step or scored is None or stored is None or scored.digest == stored.digest:
        return False
    if not any(left_out.capped_before(pair.left.parts[0]) for left_out in pairing.left_out):
        return False
    values = pair.values(NEXT)
    return values is None or values[0].size != values[1].size or relative_distance(*values) > NEAR / 4


def step_dispositions(
    matching: Matching, pairs: Sequence[StepPair], left_out: Sequence[StepPair], gaps: Sequence[Unexplained]
) -> Iterator[tuple[DumpRow, Disposition]]:
    pairing = matching.pairing
    partner_of = {pair.recorded[0]: pair.recorded[1] for pair in matching.pairs}
    kinds = {step.event.record.kind for step in pairing.steps[1]}
    found: dict[Step, Disposition] = dict.fromkeys(pairing.steps[1], Disposition.UNTRAINED)
    for step in pairing.steps[0]:
        if not step.rows:
            found[step] = Disposition.NO_CALL
        elif not all(row in partner_of for row in step.rows):
            found[step] = Disposition.ROW_NOT_JUDGED
        elif step.event.record.kind != "step" or "step" not in kinds:
            found[step] = Disposition.UNOBSERVED
        elif any(cut_after(partner_of[row].event) for row in step.rows) or any(
            one.filtered(step.parts[0]) for one in pairing.left_out
        ):
            found[step] = Disposition.LEFT_OUT
        else:
            found[step] = Disposition.STEP_IN_DOUBT
    found |= dict.fromkeys((pair.left for pair in left_out), Disposition.LEFT_OUT)
    for pair in pairs:
        found[pair.left] = found[pair.right] = Disposition.JUDGED if pair.compared else Disposition.UNOBSERVED
    found |= dict.fromkeys((pair.left for pair in pairs if other_settings(pair)), Disposition.OTHER_SETTINGS)
    found |= dict.fromkeys((gap.pair.left for gap in gaps), Disposition.LOG_PROB)
    return ((part, disposition) for step, disposition in found.items() for part in step.parts)
