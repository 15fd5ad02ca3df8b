"""lora-scale: an adapter is applied at another scale."""

from collections.abc import Iterator

import numpy as np

from paritycheck.measure.case import Case
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.adapters import FACTORS, is_adapted, is_bound, same_factor, update
from paritycheck.measure.modules.history import last_held
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.measure.modules.views import ModulePair
from paritycheck.numerics.casts import fit_scale, relative_distance
from paritycheck.numerics.dtypes import widen
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, warning
from paritycheck.rules.rule import Rule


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
        if ours.scale == theirs.scale and _was_shared(unit):
            return None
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


def _was_shared(unit: ModulePair) -> bool:
    """One side once held the other's B, so a swap or a lost sync says more than a fit does."""
    halves = [(half.row, half.weights["lora_B"].facts) for half in (unit.left, unit.right) if "lora_B" in half.weights]
    if len(halves) < 2 or same_factor(unit, "lora_B"):
        return False
    return any(last_held(row, own, other) for (row, own), (_, other) in zip(halves, halves[::-1], strict=True))


def _dormant_scale(case: Case) -> Iterator[Entry]:
    found: dict[str, tuple[float, float]] = {}
    for group in {group.plan: group for group in case.judgement.matching.groups}.values():
        scales = []
        for row, rename in zip((group.pairs[0].left, group.pairs[0].right), group.plan.renames, strict=True):
            weights = row.event.folder.weights(row.record.weights)
            zero = {weight.module for weight in weights if weight.name == "lora_B" and weight.zero}
            adapters = ((module.path, module.lora) for module in row.event.layout.modules if module.path in zero)
            scales.append({rename(path): lora.scale for path, lora in adapters if lora and lora.state != "off"})
        both = {path: (scale, scales[1][path]) for path, scale in scales[0].items() if path in scales[1]}
        found |= {
            path: (ours, theirs) for path, (ours, theirs) in both.items() if abs(ours - theirs) > 1e-6 * abs(ours)
        }
    if found:
        path, (ours, theirs) = next(iter(found.items()))
        summary = (
            f"The LoRA scale is {case.both(f'{ours:g}', f'{theirs:g}')} in {len(found)} layers, such as {path}. That "
            "changes nothing while B is zero. The sides will differ after the first update, unless the weight sync "
            "multiplies the difference into B."
        )
        fix = "Use one alpha / rank and one strength on both."
        yield warning(Finding(cause=RULE.id, site=path, confidence="likely", summary=summary, fix=fix), "run")


RULE = Rule(
    id="lora-scale",
    needs="rollout",
    title="The adapter has another scale, which is alpha / rank times any strength.",
    evidence="The dump records each layer's scale. A scale that was multiplied into B shows in the weights.",
    healthy="While B is zero the scale changes nothing, and a weight sync may multiply it into B later. That gets "
    "a warning.",
    fix="Set the scale that the finding gives, and send the adapter's config with it.",
    checks=(_dormant_scale,),
    explains={120: explain},
)
