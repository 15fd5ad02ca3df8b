"""schedule: other sigmas, another noise level, another kind of step, or another formula for the mean."""

from collections.abc import Iterator

import numpy as np

from paritycheck.dump.sites import GUIDED, LOG_PROB, MEAN, SAMPLE, SIGMAS, STD
from paritycheck.measure.case import Case, held_in_half, size_of
from paritycheck.measure.ledger.steps import other_settings
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.symptoms import (
    Symptom,
    UnequalInput,
    UnequalStep,
)
from paritycheck.measure.modules.views import View
from paritycheck.numerics.casts import relate, relative_distance
from paritycheck.numerics.dtypes import short, widen
from paritycheck.numerics.sde import std_formulas
from paritycheck.pairing.steps import StepPair, values_of
from paritycheck.result import Confidence, Finding
from paritycheck.result.entry import AFTER_THE_STEP, Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.step.untapped import check_direction
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import timestep_of

_SETTINGS = {"sde_type": "step type", "noise_level": "noise level", "guidance_scale": "guidance scale"}


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case UnequalInput(view, index):
            return _timestep(case, view, index)
        case UnequalStep(step, site) if site in (SIGMAS, STD, MEAN):
            return {SIGMAS: _sigmas, STD: _std, MEAN: _mean}[site](case, step)
    return None


def _check_settings(case: Case) -> Iterator[Entry]:
    if step := next(filter(other_settings, case.judgement.judged_steps), None):
        yield case.row_fault(Disposition.OTHER_SETTINGS, _settings(case, step), AFTER_THE_STEP)


def _finding(site: str, summary: str, fix: str, confirmed: bool, evidence: tuple[str, ...] = ()) -> Finding:
    confidence: Confidence = "confirmed" if confirmed else "likely"
    return Finding(cause="schedule", site=site, confidence=confidence, summary=summary, fix=fix, evidence=evidence)


def _set(case: Case, name: str, value: object) -> str:
    return f"Set {name} to {value} in the {case.who[0]}'s step, as the {case.who[1]} has it."


def _settings(case: Case, step: StepPair) -> Finding:
    name, values = next(iter(other_settings(step).items()))
    summary = f"The {_SETTINGS.get(name, name)} is {case.both(*values)}."
    fix = _set(case, name, values[1])
    if name == "guidance_scale":
        return Finding(cause="cfg", site=GUIDED, confidence="confirmed", summary=summary, fix=fix)
    if name == "log_prob_no_const":
        return Finding(cause="log-prob", site=LOG_PROB, confidence="confirmed", summary=summary, fix=fix)
    return _finding(STD, summary, fix, True)


def _sigmas(case: Case, step: StepPair) -> Finding:
    used = step.values(SIGMAS)
    assert used is not None
    summary = f"Sigma and the next sigma are {case.both(*(' and '.join(f'{s:.7g}' for s in side) for side in used))}."
    tables = values_of(step.left, SIGMAS), values_of(step.right, SIGMAS)
    if tables[0] is not None and tables[1] is not None:
        shifts = fit_shift(tables[0]), fit_shift(tables[1])
        if np.array_equal(tables[0], tables[1]):
            summary += " The tables are equal, so the step index differs."
        elif (relation := relate(tables[0], tables[1])) is not None:
            summary += f" {relation.sentence(case.who)}"
        elif len(tables[0]) != len(tables[1]):
            summary += f" The tables have {case.both(len(tables[0]), len(tables[1]))} entries."
        elif shifts[0] and shifts[1] and abs(shifts[0] / shifts[1] - 1) > 0.005:
            summary += f" The fitted shift is {case.both(f'{shifts[0]:.3g}', f'{shifts[1]:.3g}')}."
    fix = f"Give the {case.who[0]}'s step the {case.who[1]}'s own sigmas, in fp32, and its index for this step."
    return _finding(SIGMAS, summary, fix, True)


def _timestep(case: Case, view: View, index: int) -> Finding | None:
    """A timestep that the rollout's schedule would give under another shift, and a round one."""
    site, values = view.plan.sites[index], view.plan.values(view.pair, index)
    if (
        not view.pair.left.view.is_timestep(site)
        or index in view.plan.taken
        or values is None
        or not (values[0].size and values[1].size)
    ):
        return None
    rows = {row.input_digests().get(site): row for row in case.rows[1]}.values()
    table = np.array(sorted({timestep_of(row) or 0.0 for row in rows}, reverse=True))
    ours, theirs = (float(widen(one).max()) for one in values)
    ours, theirs = (one / (1000 if max(ours, theirs) > 1 else 1) for one in (ours, theirs))
    shift = fit_shift(table / (1000 if table[0] > 1 else 1))
    if shift is None or not (0 < ours < 1 and 0 < theirs < 1):
        return None
    other = shift * (ours / (1 - ours)) / (theirs / (1 - theirs))
    if abs(other / shift - 1) < 0.03 or abs(other - round(other * 4) / 4) > 0.005 * other:
        return None
    summary = (
        f"{case.show(*values)}. That fits another shift of the schedule: {case.both(f'{other:.3g}', f'{shift:.3g}')}."
    )
    fix = f"Give the {case.who[0]} the {case.who[1]}'s own timesteps and sigmas, and do not compute them again."
    return _finding(site, summary, fix, False)


def fit_shift(table: np.ndarray) -> float | None:
    """The s for which the sigmas are s*u / (1 + (s - 1)*u) over evenly spaced u."""
    sigmas = widen(table)
    sigmas = sigmas[(sigmas > 0) & (sigmas <= 1)]
    if len(sigmas) < 3:
        return None
    shifts = np.geomspace(0.1, 100, 6001)[:, None]
    gaps = np.diff(sigmas / (shifts - (shifts - 1) * sigmas), axis=1)
    with np.errstate(all="ignore"):
        unevenness = np.nan_to_num(gaps.std(axis=1) / np.abs(gaps.mean(axis=1)), nan=np.inf)
    return float(shifts[unevenness.argmin(), 0]) if unevenness.min() < 0.02 else None


def _std(case: Case, step: StepPair) -> Finding:
    fix = f"Give the {case.who[0]}'s step the {case.who[1]}'s type and noise level, and add noise at the same steps."
    theirs = step.right.event.layout.arguments
    if theirs.get("sde_type") == "ode":
        return _finding(
            STD,
            "The rollout took an ODE step here, with no noise, and the trainer scores it as if it had some.",
            fix,
            True,
        )
    for name, settings in other_settings(step).items():
        if name in ("sde_type", "noise_level"):
            return _finding(
                STD, f"The {_SETTINGS[name]} is {case.both(*settings)}.", _set(case, name, settings[1]), True
            )
    values = step.values(STD)
    if values is None or not values[0].size == values[1].size == 1:
        return _finding(STD, "The noise std differs.", fix, False)
    summary = f"The noise std is {case.both(*(f'{side[0]:.7g}' for side in values))}."
    level = theirs.get("noise_level")
    if isinstance(level, float) and step.sigmas is not None:
        formulas = [_formula(case, step, side, level) for side in (0, 1)]
        if formulas[0] and formulas[0] != formulas[1]:
            summary += f" The {case.who[0]}'s std is that of {formulas[0]}"
            summary += f", and the {case.who[1]}'s that of {formulas[1]}." if formulas[1] else "."
            if formulas[1]:
                fix = f"Give the {case.who[0]}'s step the {case.who[1]}'s formula: {formulas[1]}."
            if all(str(formula).startswith("Flow-SDE") for formula in formulas):
                fix += " What stands in for a sigma of 1 is often called sigma_max."
            return _finding(STD, summary, fix, all(formulas))
        if theirs.get("sde_type", "sde") == "sde" and values[1][0] and relative_distance(*values) > 1e-4:
            summary += f" That fits a noise level of {level * values[0][0] / values[1][0]:.3g} against {level:g}."
    return _finding(STD, summary, fix, False)


def _formula(case: Case, step: StepPair, side: int, level: float) -> str | None:
    """At a sigma of 1, Flow-SDE's std can be the noise level itself, so a later step settles which formula it is."""

    def fitting(pair: StepPair) -> dict[str, str]:
        std = values_of((pair.left, pair.right)[side], STD)
        if std is None or std.size != 1 or pair.sigmas is None:
            return {}
        return std_formulas(float(std[0]), level, *widen(pair.sigmas).tolist())

    found = fitting(step)
    later = next(
        (fits for pair in case.judgement.judged_steps if pair.step > step.step and (fits := fitting(pair))), {}
    )
    name = next((name for name in found if name in later), next(iter(found), None))
    return name and f"{name}, {found[name]}"


def _mean(case: Case, step: StepPair) -> Finding:
    values = step.values(MEAN)
    fix = f"Compute the mean in fp32, outside autocast, with the {case.who[1]}'s formula and its order of operations."
    if values is None or values[0].size != values[1].size:
        return _finding(MEAN, "The step's inputs are equal, and its mean differs.", fix, False)
    relation, half = relate(*values), held_in_half(values[0])
    if relation is not None:
        return _finding(MEAN, f"The step's inputs are equal. {relation.sentence(case.who)}", fix, relation.exact)
    if half is not None and held_in_half(values[1]) is None:
        how = f"the {case.who[0]}'s mean was computed in {short(half)}"
    elif relative_distance(*values) <= rounding_level("float32"):
        how = "the mean differs by fp32 rounding: the formula has another order of operations"
    else:
        how = "the mean comes from another formula, or from other sigmas"
    return _finding(
        MEAN,
        f"The step's inputs are equal, and {how}.",
        fix,
        False,
        (*size_of(*values), *_coefficients(case, step, values)),
    )


def _coefficients(case: Case, step: StepPair, means: tuple[np.ndarray, np.ndarray]) -> tuple[str, ...]:
    inputs = [widen(values) for site in (SAMPLE, GUIDED) if (values := values_of(step.right, site)) is not None]
    if len(inputs) < 2 or any(one.size != means[0].size or not np.isfinite(one).all() for one in (*inputs, *means)):
        return ()
    fits = (np.linalg.lstsq(np.stack(inputs, axis=1), widen(mean), rcond=None)[0] for mean in means)
    return (f"Fitted means: {case.both(*(f'{a:.5g}*x {b:+.5g}*v' for a, b in fits))}.",)


RULE = Rule(
    id="schedule",
    needs="pairs",
    title="The sigmas, the step's index, the noise level, the type of step or the formula for its mean differ.",
    evidence="A step that was recorded on both sides is compared tensor by tensor, and so are its settings. An "
    "untapped trainer's step is read from its loss: before any update, the residual that the log-prob "
    "squares must be parallel to the noise that the rollout drew. That holds even where recomputed old "
    "log-probs keep the ratio at 1.",
    healthy="The std may be given with or without its factor sqrt(-dt).",
    fix="Use the rollout's sigmas and step, in fp32.",
    checks=(_check_settings, check_direction),
    explains={50: explain},
)
