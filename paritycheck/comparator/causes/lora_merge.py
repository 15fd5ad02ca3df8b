"""lora-merge: one side has added the adapter into its weights, and the other applies it beside them."""

import numpy as np

from paritycheck.comparator.evidence.case import Case, rounding_level
from paritycheck.comparator.evidence.views import Half, Unit
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import cast, same_bits, short, widen
from paritycheck.result import Finding


def _load(half: Half, name: str) -> np.ndarray | None:
    return half.weights[name].tensor.load() if name in half.weights else None


def update(half: Half) -> np.ndarray | None:
    """scale * B @ A, in fp64."""
    a, b = _load(half, "lora_A"), _load(half, "lora_B")
    if a is None or b is None or half.module is None or half.module.lora is None:
        return None
    return half.module.lora.scale * widen(b) @ widen(a) if a.ndim == b.ndim == 2 and len(a) == b.shape[1] else None


def _state(half: Half) -> str:
    return half.module.lora.state if half.module and half.module.lora else "off"


def explain(case: Case, unit: Unit) -> Finding | None:
    halves = unit.left, unit.right
    if (_state(unit.left) == "active") == (_state(unit.right) == "active"):
        return None
    side = int(_state(unit.left) == "active")
    merged, plain = halves[side], halves[1 - side]
    stated = _state(merged) == "merged"
    weight, base = _load(merged, "weight"), _load(plain, "weight")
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
        summary=f"The {case.sides[side]} layer {verb} merged the adapter into its weight; "
        f"the {case.sides[1 - side]} layer "
        "adds it to the output. The two round differently once B is not zero.",
        fix='Keep the adapter unmerged on both sides: in sglang, merge_mode="dynamic" with quality="exact".',
        evidence=evidence,
        settings=case.settings({"lora.sync": "dynamic"}),
        capture=None if evidence else case.capture,
    )


def _precision(weight: np.ndarray, base: np.ndarray, delta: np.ndarray, adapter: Half) -> tuple[str, bool]:
    """Which way of merging gives the merged weight, and whether it does so bit for bit."""
    dtype = weight.dtype.name
    start = widen(cast(base, dtype))
    ways = {"in fp32, rounded once": start + delta, "in fp32, from the fp32 master weight": widen(base) + delta}
    a, b = _load(adapter, "lora_A"), _load(adapter, "lora_B")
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
