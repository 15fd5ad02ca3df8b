"""lora-merge: one side has added the adapter into its weights, and the other applies it beside them."""

import numpy as np

from paritycheck.measure.case import Case
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.adapters import is_adapted, state_of, suspect_factor, update, weight_values
from paritycheck.measure.modules.symptoms import (
    ModuleWeights,
    Symptom,
)
from paritycheck.measure.modules.views import Half
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import cast, same_bits, short, widen
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or not is_adapted(symptom.unit) or suspect_factor(symptom.unit):
        return None
    unit = symptom.unit
    halves = unit.left, unit.right
    if (state_of(unit.left) == "active") == (state_of(unit.right) == "active"):
        return None
    side = int(state_of(unit.left) == "active")
    merged, plain = halves[side], halves[1 - side]
    stated = state_of(merged) == "merged"
    weight, base = weight_values(merged, "weight"), weight_values(plain, "weight")
    delta = update(merged) if stated and update(merged) is not None else update(plain)
    evidence: tuple[str, ...] = ()
    confirmed = stated
    if weight is not None and base is not None and delta is not None and weight.shape == base.shape == delta.shape:
        exact = widen(base) + delta
        if not stated and relative_distance(weight, exact) > min(
            relative_distance(weight, base), rounding_level(weight.dtype.name)
        ):
            return None
        how, reproduced = _precision(weight, base, delta, merged if stated else plain)
        with np.errstate(all="ignore"):
            lost = np.linalg.norm(widen(weight) - exact) / np.linalg.norm(delta)
            unmoved = np.mean(widen(weight) == widen(cast(base, weight.dtype.name)))
        confirmed = stated or reproduced
        evidence = (how, f"Rounding loses {lost:.1%} of the update's norm; {unmoved:.0%} of the weights did not move.")
    verb = "has" if stated or evidence else "has other base weights and no adapter, so it has probably"
    return Finding(
        cause="lora-merge",
        site=unit.path,
        confidence="confirmed" if confirmed else "likely",
        summary=f"The {case.who[side]}'s layer {verb} merged the adapter into its weight; "
        f"the {case.who[1 - side]}'s layer "
        "adds it to the output. The two round differently once B is not zero.",
        fix=f"Keep the adapter unmerged in the {case.who[side]}. In sglang that is "
        'merge_mode="dynamic" with quality="exact"; with PEFT, call neither merge_adapter nor merge_and_unload.',
        evidence=evidence,
        settings=case.settings({"lora.sync": "dynamic"}),
        capture=None if evidence else case.capture,
    )


def _precision(weight: np.ndarray, base: np.ndarray, delta: np.ndarray, adapter: Half) -> tuple[str, bool]:
    """Which way of merging gives the merged weight, and whether it does so bit for bit."""
    dtype = weight.dtype.name
    start = widen(cast(base, dtype))
    ways = {"in fp32, rounded once": start + delta, "in fp32, from the fp32 master weight": widen(base) + delta}
    a, b = weight_values(adapter, "lora_A"), weight_values(adapter, "lora_B")
    if dtype != "float32" and a is not None and b is not None and adapter.module and adapter.module.lora:
        product = widen(cast(b, dtype)) @ widen(cast(a, dtype))
        ways[f"in {short(dtype)}"] = start + adapter.module.lora.scale * product
        ways[f"in {short(dtype)}, with the update rounded first"] = start + widen(
            cast(adapter.module.lora.scale * product, dtype)
        )
    shares = {way: float(np.mean(widen(cast(result, dtype)) == widen(weight))) for way, result in ways.items()}
    best = max(shares, key=lambda way: shares[way])
    if same_bits(cast(ways[best], dtype), weight):
        return f"Merging {best} gives the merged weight's bits.", True
    return f"Merging {best} comes nearest, with {shares[best]:.2%} of the merged weight's elements.", False


RULE = Rule(
    id="lora-merge",
    title="One side has added the adapter into its weight.",
    evidence="A merged weight is rounded, so it never matches an unmerged adapter once B is not zero. The finding "
    "gives the share of the update that is lost.",
    fix='Keep it unmerged. In sglang, use `merge_mode="dynamic"` with `quality="exact"`.',
    explains={130: explain},
)
