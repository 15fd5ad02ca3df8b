"""lora-scale: an adapter is applied at another scale."""

import numpy as np

from paritycheck.measure.case import Case, rounding_level
from paritycheck.measure.modules.adapters import FACTORS, is_adapted, is_bound, same_factor, update
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.numerics.casts import fit_scale, relative_distance
from paritycheck.numerics.dtypes import widen
from paritycheck.result import Finding


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or not is_adapted(symptom.unit):
        return None
    unit = symptom.unit
    ours, theirs = (half.module.lora if half.module else None for half in (unit.left, unit.right))
    if ours is None or theirs is None or not (is_bound(unit.left) and is_bound(unit.right)):
        return None
    same_factors = all(same_factor(unit, name) for name in FACTORS)
    if same_factors and np.isclose(ours.scale, theirs.scale, rtol=1e-7, atol=0):
        return None
    summary = f"The adapter's scale is {case.both(f'{ours.scale:g}', f'{theirs.scale:g}')}."
    if not same_factors:
        # The scale may have been folded into a factor, so fit it on the whole update.
        left, right = update(unit.left), update(unit.right)
        if left is None or right is None:
            if ours.scale == theirs.scale or not same_factor(unit, "lora_A"):
                return None
        else:
            ratio = fit_scale(left, right) if left.shape == right.shape else np.nan
            level = rounding_level(*(half.weights["lora_B"].facts.dtype for half in (unit.left, unit.right)))
            if not (ratio != 0 and abs(ratio - 1) > level and relative_distance(left, ratio * widen(right)) <= level):
                return None
            summary = f"The {case.who[0]}'s update is {ratio:.4g} times the {case.who[1]}'s, by a fit of scale * B @ A."
    fix = f"Set the adapter's scale, lora_alpha / r times any strength, to {ours.scale:g} in the {case.who[1]}."
    hint = "An adapter that is sent without its config loses its alpha."
    return Finding(
        cause="lora-scale",
        site=unit.path,
        confidence="confirmed" if same_factors else "likely",
        summary=summary,
        fix=f"{fix} {hint if same_factors else 'Send A and B as they are, with no scale multiplied in.'}",
        evidence=(f"Rank: {case.both(ours.rank, theirs.rank)}.",),
    )
