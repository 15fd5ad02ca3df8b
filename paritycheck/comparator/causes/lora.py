"""lora-missing and lora-scale: an adapter that one side lacks, or applies at another scale."""

from dataclasses import replace

import numpy as np

from paritycheck.comparator.causes import lora_merge, weights
from paritycheck.comparator.evidence.case import Case, rounding_level
from paritycheck.comparator.evidence.views import Half, Unit, View
from paritycheck.numerics.casts import fit_scale, relative_distance
from paritycheck.numerics.dtypes import widen
from paritycheck.result import Finding

FACTORS = ("lora_A", "lora_B")


def explain(case: Case, view: View, unit: Unit) -> Finding | None:
    halves = unit.left, unit.right
    if unit.left.module is None or unit.right.module is None or not any(map(_applies, halves)):
        return None
    return (
        _missing(case, view, unit) or _scale(case, unit) or _factors(case, view, unit) or lora_merge.explain(case, unit)
    )


def _applies(half: Half) -> bool:
    """Whether an adapter changes this layer's output. One whose B is zero does not."""
    lora = half.module.lora if half.module else None
    b = half.weights.get("lora_B")
    return lora is not None and lora.state != "off" and not (b is not None and b.facts.zero)


def _is_bound(half: Half) -> bool:
    return half.module is not None and half.module.lora is not None and half.module.lora.state != "off"


def _missing(case: Case, view: View, unit: Unit) -> Finding | None:
    if _is_bound(unit.left) and _is_bound(unit.right):
        return None
    if weights.differing(unit, ["weight"]):
        # The side with no adapter has other base weights, which is what a merge before the sync looks like.
        return lora_merge.explain(case, unit) or weights.explain(case, view, unit)
    has = int(_is_bound(unit.right))
    layers = [(other.left, other.right) for other in view.units.values() if _is_bound((other.left, other.right)[has])]
    bound = sum(_is_bound(halves[1 - has]) for halves in layers)
    extent = f"It has one in {bound} of those {len(layers)} layers: the adapter is partly bound." if bound else ""
    return Finding(
        cause="lora-missing",
        site=unit.path,
        confidence="confirmed",
        summary=(
            f"The {case.sides[has]} layer applies a LoRA adapter, "
            f"and the {case.sides[1 - has]} layer has none. {extent}"
        ).strip(),
        fix=f"Load the adapter into the {case.sides[1 - has]} model, and check that every target module is bound.",
        settings=case.settings({"lora.sync": "dynamic"} if has == 0 else {}),
    )


def _scale(case: Case, unit: Unit) -> Finding | None:
    ours, theirs = (half.module.lora if half.module else None for half in (unit.left, unit.right))
    if ours is None or theirs is None:
        return None
    same_factors = all(_same_factor(unit, name) for name in FACTORS)
    if same_factors and np.isclose(ours.scale, theirs.scale, rtol=1e-7, atol=0):
        return None
    summary = f"The adapter's scale is {case.both(f'{ours.scale:g}', f'{theirs.scale:g}')}."
    if not same_factors:
        # The scale may have been folded into a factor, so fit it on the whole update.
        left, right = lora_merge.update(unit.left), lora_merge.update(unit.right)
        if left is None or right is None:
            if ours.scale == theirs.scale or not _same_factor(unit, "lora_A"):
                return None
        else:
            ratio = fit_scale(left, right) if left.shape == right.shape else np.nan
            level = rounding_level(*(half.weights["lora_B"].facts.dtype for half in (unit.left, unit.right)))
            if not (abs(ratio - 1) > level and relative_distance(left, ratio * widen(right)) <= level):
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


def _same_factor(unit: Unit, name: str) -> bool:
    ours, theirs = unit.left.weights.get(name), unit.right.weights.get(name)
    return ours is None or theirs is None or weights.same_source(ours.facts, theirs.facts)


def _factors(case: Case, view: View, unit: Unit) -> Finding | None:
    merged = any(
        half.module and half.module.lora and half.module.lora.state == "merged" for half in (unit.left, unit.right)
    )
    names = [name for name in reversed(FACTORS) if not (merged and _same_factor(unit, name))]
    finding = weights.explain(case, view, unit, names)
    if finding is not None and finding.cause == "weight-cast":
        return replace(finding, fix="Send the adapter in the dtype that the trainer's forward uses it in.")
    return finding
