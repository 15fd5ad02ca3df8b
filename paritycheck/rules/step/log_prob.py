"""log-prob: the two sides score the same next latent, around the same mean, differently."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paritycheck.dump.sites import LOG_PROB
from paritycheck.measure.case import Case
from paritycheck.measure.gaps import Unexplained
from paritycheck.numerics.dtypes import cast, short
from paritycheck.numerics.sde import HALF_LOG_2PI
from paritycheck.result import Finding
from paritycheck.result.entry import AFTER_THE_STEP, Entry
from paritycheck.rules.rule import Rule
from paritycheck.run.dispositions import Disposition
from paritycheck.words import counted

_MOST_TRIED = 256
_FIX = "Score the next latent with one formula on both sides, in fp32: the same constants, sign, and mean or sum."


def _check(case: Case) -> Iterator[Entry]:
    if gaps := case.judgement.unexplained:
        yield case.row_fault(Disposition.LOG_PROB, _finding(case, gaps), AFTER_THE_STEP + 1)


def _finding(case: Case, gaps: Sequence[Unexplained]) -> Finding:
    first = gaps[0]
    finite = [gap for gap in gaps if math.isfinite(gap.new - gap.expected)]
    if len(finite) < len(gaps):
        first = next(gap for gap in gaps if not math.isfinite(gap.new - gap.expected))
        side = case.who[math.isfinite(first.new)]
        value = first.expected if math.isfinite(first.new) else first.new
        how: str | None = f"The {side}'s log-prob is {'NaN' if math.isnan(value) else 'infinite'}, from finite tensors."
        fix = (
            "Look for a std of zero, as at an ODE step or the last sigma, and for a log or a root of a negative number."
        )
    else:
        sample = gaps[:: len(gaps) // _MOST_TRIED + 1]
        how, fix = next((words for words, model in _models(case, sample) if _fits(sample, model)), None), _FIX
    summary = f"The log-probs of {counted(len(gaps), 'sample')} differ by more than their tensors and rounding explain."
    return Finding(
        cause="log-prob",
        site=LOG_PROB,
        confidence="confirmed" if how else "likely",
        summary=f"{summary} {how or 'No constant, factor or sign explains it: look for another std or mean.'}",
        fix=fix,
        evidence=(
            f"At step {first.pair.step} it is {first.new:.7g}, where the {case.who[1]}'s formula gives "
            f"{first.expected:.7g}.",
        ),
    )


def _fits(gaps: Sequence[Unexplained], model: Callable[[Unexplained], float]) -> bool:
    # Where the formula is unknown, what is expected leaves out the rounding of the next latent.
    return all(abs(gap.new - model(gap)) <= 2e-3 * abs(gap.new - gap.expected) + 1e-6 for gap in gaps)


def _models(case: Case, gaps: Sequence[Unexplained]) -> Iterator[tuple[str, Callable[[Unexplained], float]]]:
    """Ways in which the left's log-prob may follow from the right's, the most particular first."""
    ours, theirs = case.who
    yield f"The {ours}'s log-prob has the other sign.", lambda gap: -gap.expected
    constants: dict[str, Callable[[Unexplained], float]] = {"-log(sqrt(2*pi))": lambda gap: -HALF_LOG_2PI}
    if all(gap.std for gap in gaps):
        constants["-log(std)"] = lambda gap: -math.log(gap.std or 1)
        constants["-log(std) - log(sqrt(2*pi))"] = lambda gap: -math.log(gap.std or 1) - HALF_LOG_2PI
    for words, constant in constants.items():
        for side, sign in ((theirs, 1), (ours, -1)):
            yield f"The {side}'s log-prob lacks the constant {words}.", _shifted(constant, sign)
    for dtype in ("bfloat16", "float16"):
        yield f"The {ours}'s log-prob is rounded to {short(dtype)}.", _rounded(dtype)
    if gaps[0].size:
        for summing, other, factor in ((ours, theirs, gaps[0].size), (theirs, ours, 1 / gaps[0].size)):
            words = f"The {summing} sums over the {gaps[0].size} elements, where the {other} takes their mean."
            yield words, _scaled(factor)
    # Any one sample fits some constant and some factor.
    if len({gap.expected for gap in gaps}) > 1:
        offset = gaps[0].new - gaps[0].expected
        yield (
            f"The {ours}'s log-prob is the {theirs}'s plus the constant {offset:.5g}.",
            _shifted(lambda gap: offset, 1),
        )
        if gaps[0].expected:
            factor = gaps[0].new / gaps[0].expected
            yield f"The {ours}'s log-prob is the {theirs}'s times the factor {factor:.5g}.", _scaled(factor)
    offsets = {gap.pair.step: gap.new - gap.expected for gap in gaps}
    if len({gap.expected for gap in gaps}) > len(offsets):
        step, offset = min(offsets.items())
        words = f"They differ by a constant for each step, such as {offset:.5g} at step {step}."
        yield words, _shifted(lambda gap: offsets[gap.pair.step], 1)


def _shifted(constant: Callable[[Unexplained], float], sign: int) -> Callable[[Unexplained], float]:
    return lambda gap: gap.expected + sign * constant(gap)


def _scaled(factor: float) -> Callable[[Unexplained], float]:
    return lambda gap: gap.expected * factor


def _rounded(dtype: str) -> Callable[[Unexplained], float]:
    return lambda gap: float(cast(np.array(gap.expected), dtype))


RULE = Rule(
    id="log-prob",
    needs="pairs",
    title="The two sides score the same next latent, around the same mean, differently.",
    evidence="The trainer's log-prob is held against the formula that reproduces the rollout's: a Gaussian with or "
    "without its constants, or the bare squared residual, as a mean or a sum. On equal tensors the limit "
    "is about 4e-6. If no formula fits, the gap may be ten standard deviations of what the known "
    "differences could make. The finding names the constant, factor, sign or rounding that explains it.",
    fix="Use one formula on both sides, in fp32.",
    checks=(_check,),
)
