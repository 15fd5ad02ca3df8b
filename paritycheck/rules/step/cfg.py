"""cfg: a missing branch, another guidance scale, or another formula for the guided output."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paritycheck.dump.sites import (
    GUIDED,
    OUTPUT,
)
from paritycheck.measure.case import Case, size_of
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.symptoms import (
    Symptom,
    UnequalStep,
)
from paritycheck.measure.transitions import Transition
from paritycheck.model.parts import generated
from paritycheck.numerics.guidance import fit, formulas
from paritycheck.pairing.steps import StepPair
from paritycheck.result import Finding
from paritycheck.result.entry import BEFORE_THE_DIT, Entry
from paritycheck.rules.rule import Rule
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import DumpRow, Pair

GUIDANCE_FIX = "Combine the branches of classifier-free guidance with one scale, formula and dtype on both sides."


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if isinstance(symptom, UnequalStep) and symptom.site == GUIDED:
        return _other_guidance(case, symptom.step, symptom.outputs_equal)
    return None


def _check_branches(case: Case) -> Iterator[Entry]:
    rows, lacking = case.judgement.rows, case.judgement.matching.pairing.partners.missing_branches
    if missing := [(pair, row) for pair, row in lacking if rows[pair.left] is Disposition.MISSING_BRANCH]:
        finding = replace(_missing_branch(case, missing), reaches_output=True)
        yield case.row_fault(Disposition.MISSING_BRANCH, finding, BEFORE_THE_DIT)


def _missing_branch(case: Case, missing: Sequence[tuple[Pair, DumpRow]]) -> Finding:
    pair, absent = missing[0]
    ours, theirs = pair.right.input_digests(), absent.input_digests()
    differing = [site for site in theirs if ours.get(site) != theirs[site]]
    # The prompt's embedding is the largest of the conditions.
    sizes = {site: math.prod(found.shape) for site in differing if (found := absent.site(site))}
    site = max(sizes, key=lambda site: (absent.view.role(site) == "condition", sizes[site]), default=next(iter(theirs)))
    branch = absent.record.branch or "second"
    return Finding(
        cause="cfg",
        site=site,
        confidence="confirmed",
        summary=f"The rollout ran a {branch} CFG branch that the trainer did not: for {len(missing)} judged rows, "
        f"no train row has the {branch} prompt with the same latent.",
        fix=f"Run both branches of classifier-free guidance in the trainer, and give the {branch} one the "
        f"rollout's {branch} prompt.",
    )


def _other_guidance(case: Case, step: StepPair, outputs_equal: bool) -> Finding | None:
    """Behind unequal DiT outputs, only a clearly different scale is a cause of its own."""
    guided = step.values(GUIDED)
    if guided is None or guided[0].size != guided[1].size:
        return (
            _finding("cfg", "The guided outputs differ on equal DiT outputs.", False, capture=case.capture)
            if outputs_equal
            else None
        )
    pairs = list({tuple(pair.right.input_digests().values()): pair for pair in step.pairs}.values())
    outputs = [[row.values(OUTPUT) for row in rows] for rows in zip(*((p.left, p.right) for p in pairs), strict=True)]
    shape = Transition(step.right).shape
    branches = [generated(side, shape, values) for side, values in zip(outputs, guided, strict=True)]
    # A pipeline may turn the output round before its step.
    signs = [fit(values, side).weights.sum() if side else 0 for side, values in zip(branches, guided, strict=True)]
    if outputs_equal and signs[0] * signs[1] < 0:
        return _other_sign(case, signs[0] < 0)
    if signs[1] < 0:
        branches = [[-one for one in side] for side in branches]
    if not len(branches[0]) == len(branches[1]) == 2:
        summary = "The DiT outputs are equal, and what the step is given differs."
        return _finding("unknown", summary, False, size_of(*guided)) if outputs_equal else None
    fits = [fit(values, side) for side, values in zip(branches, guided, strict=True)]
    named = [pair.right.record.branch for pair in pairs]
    positive = named.index("positive") if set(named) == {"positive", "negative"} else fits[1].positive
    scales = [float(one.weights[positive]) for one in fits]
    found = [
        next(formulas(side[positive], side[1 - positive], g, values), None)
        for side, g, values in zip(branches, scales, guided, strict=True)
    ]
    # Where the DiTs' own dtypes differ, that of the arithmetic follows from it.
    compared = 3 if branches[0][0].dtype == branches[1][0].dtype else 2
    if found[0] and found[1] and found[0][:compared] != found[1][:compared]:
        (ours, g, dtype), (theirs, h, other) = found[0], found[1]
        what = "guidance scale" if g != h else "CFG formula" if ours != theirs else "dtype of the CFG arithmetic"
        summary = (
            f"The {what} differs: "
            f"{case.both(f'{ours} in {dtype} with g = {g:g}', f'{theirs} in {other} with g = {h:g}')}."
        )
        swapped = " That is the rollout's formula with the branches swapped." if abs(g + h - 1) < 1e-6 else ""
        finding = _finding("cfg", f"{summary} Each gives its side's bits.{swapped}", True)
        fix = (
            f"Compute the {case.who[0]}'s guided output as {theirs} in {other}, with g = {h:g}, as the {case.who[1]} "
            "does. pos is the DiT's output for the prompt, and neg for the negative one."
        )
        finding = replace(finding, fix=fix)
        if g != h or "cfg" not in pairs[0].right.event.layout.parallel:
            return finding
        cause = "CFG parallelism itself changes the rounding: each rank weights its own branch before the sum."
        return replace(finding, evidence=(cause,), settings=case.settings({"engine.cfg_parallel": "false"}))
    residuals = [one.left_over for one in fits]
    level = 4 * rounding_level(*(side[0].dtype.name for side in branches))
    if max(residuals) <= level and abs(scales[0] - scales[1]) > (0.01 if outputs_equal else 0.05) * abs(scales[1]):
        return _finding("cfg", f"The fitted guidance scale is {case.both(*(f'{g:.3g}' for g in scales))}.", False)
    if not outputs_equal:
        return None
    if (residuals[0] > level) != (residuals[1] > level):
        summary = (
            f"The {case.who[residuals[1] > level]}'s guided output is no weighted "
            "sum of the branches: that side alone rescales or clips it."
        )
    else:
        summary = "The branches are equal, and they are combined in another way."
    return _finding("cfg", summary, False, size_of(*guided))


def _other_sign(case: Case, trainer_negates: bool) -> Finding:
    summary = f"The {case.who[0]}'s step is given the model's output with the other sign than the {case.who[1]}'s is."
    fix = f"{'Do not negate' if trainer_negates else 'Negate'} the model's output before the {case.who[0]}'s step."
    return Finding(cause="input-cast", site=GUIDED, confidence="confirmed", summary=summary, fix=fix)


def _finding(
    cause: str, summary: str, confirmed: bool, evidence: tuple[str, ...] = (), capture: str | None = None
) -> Finding:
    return Finding(
        cause=cause,
        site=GUIDED,
        confidence="confirmed" if confirmed else "likely",
        summary=summary,
        fix=GUIDANCE_FIX,
        evidence=evidence,
        capture=capture,
    )


RULE = Rule(
    id="cfg",
    needs="pairs",
    title="Classifier-free guidance lacks a branch, or has another scale, formula or dtype.",
    evidence="Each pass of the trainer must run every branch that the rollout ran. Between two updates, the calls "
    "with grad are one pass and those without are another. The guided output is fitted to the branches on "
    "each side; without a tap, the fit comes from the loss's residual.",
    healthy="One branch may run without grad.",
    fix="Use the formula and the scale that the finding gives.",
    checks=(_check_branches,),
    explains={40: explain},
)
