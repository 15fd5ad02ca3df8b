"""lora-scale: an adapter is applied at another scale."""

import numpy as np

from paritycheck.comparator.evidence.adapters import FACTORS, is_adapted, is_bound, same_factor, update
from paritycheck.comparator.evidence.case import Case, rounding_level
from paritycheck.comparator.evidence.symptoms import ModuleWeights, Symptom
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
            summary = (
                f"The {case.sides[0]} update is {ratio:.4g} times the {case.sides[1]}'s, by a fit of scale * B @ A."
            )
    return Finding(
        cause="lora-scale",
        site=unit.path,
        confidence="confirmed" if same_factors else "likely",
        summary=summary,
        fix="Use one alpha / rank and one strength on both sides. An adapter sent without its config loses its alpha.",
        evidence=(f"Rank: {case.both(ours.rank, theirs.rank)}.",),
    )
