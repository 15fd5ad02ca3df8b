"""A layer's LoRA adapter on both sides."""

import numpy as np

from paritycheck.measure.modules.views import Half, ModulePair
from paritycheck.measure.modules.weights import first_that_matters, same_source
from paritycheck.numerics.dtypes import widen

FACTORS = ("lora_A", "lora_B")


def applies(half: Half) -> bool:
    """Whether an adapter changes this layer's output. One whose B is zero does not."""
    lora = half.module.lora if half.module else None
    b = half.weights.get("lora_B")
    return lora is not None and lora.state != "off" and not (b is not None and b.facts.zero)


def is_bound(half: Half) -> bool:
    return half.module is not None and half.module.lora is not None and half.module.lora.state != "off"


def same_factor(unit: ModulePair, name: str) -> bool:
    ours, theirs = unit.left.weights.get(name), unit.right.weights.get(name)
    return ours is None or theirs is None or same_source(ours.facts, theirs.facts)


def is_adapted(unit: ModulePair) -> bool:
    """Whether both sides have the layer, and an adapter changes its output on either."""
    return unit.left.module is not None and unit.right.module is not None and any(map(applies, (unit.left, unit.right)))


def suspect_factor(unit: ModulePair) -> str | None:
    if not is_adapted(unit):
        return None
    merged = "merged" in (state_of(unit.left), state_of(unit.right))
    return first_that_matters(unit, [name for name in reversed(FACTORS) if not (merged and same_factor(unit, name))])


def suspect_weight(unit: ModulePair) -> str | None:
    """The weight to blame for an unequal output: an adapter's factor, or else any other, such as DoRA's magnitude."""
    own = [name for name in unit.left.weights if name not in FACTORS]
    return suspect_factor(unit) or first_that_matters(unit, own)


def weight_values(half: Half, name: str) -> np.ndarray | None:
    return half.weights[name].tensor.load() if name in half.weights else None


def update(half: Half) -> np.ndarray | None:
    """scale * B @ A, in fp64."""
    a, b = weight_values(half, "lora_A"), weight_values(half, "lora_B")
    if a is None or b is None or half.module is None or half.module.lora is None:
        return None
    return half.module.lora.scale * widen(b) @ widen(a) if a.ndim == b.ndim == 2 and len(a) == b.shape[1] else None


def state_of(half: Half) -> str:
    return half.module.lora.state if half.module and half.module.lora else "off"
