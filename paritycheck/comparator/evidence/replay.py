"""Run a linear layer or a norm again in numpy, from the recorded inputs and weights."""

import numpy as np

from paritycheck.comparator.evidence.adapters import update
from paritycheck.comparator.evidence.views import Half, ModulePair
from paritycheck.dump.schema import Module
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import cast, same_bits, widen


def nearer_side(unit: ModulePair, outputs: tuple[np.ndarray, np.ndarray]) -> tuple[float, float] | None:
    """Each output's relative distance from the exact result."""
    with np.errstate(all="ignore"):
        exact = _exact(unit.left)
    if exact is None or not exact.shape == outputs[0].shape == outputs[1].shape:
        return None
    distances = relative_distance(outputs[0], exact), relative_distance(outputs[1], exact)
    # Far from both, the module is not the plain one that its name suggests.
    return distances if min(distances) < 0.05 else None


def _operands(half: Half) -> tuple[np.ndarray | None, ...]:
    first = next(iter(half.arguments.values()), None)
    weights = (half.weights[name].tensor.load() if name in half.weights else None for name in ("weight", "bias"))
    return first[1].load() if first else None, *weights


def epsilon_of(module: Module | None) -> float | None:
    settings = module.settings if module else {}
    eps = settings.get("eps", settings.get("variance_epsilon"))
    return float(eps) if isinstance(eps, int | float) else None


def _exact(half: Half) -> np.ndarray | None:
    x, weight, bias = _operands(half)
    if x is None or (bias is not None and bias.ndim != 1):
        return None
    if "Linear" in half.class_name and weight is not None and weight.ndim == 2 and weight.shape[1] == x.shape[-1]:
        dtype = half.row.record.autocast or weight.dtype.name
        matrix = widen(cast(weight, dtype))
        if half.module and half.module.lora and half.module.lora.state == "active":
            if (delta := update(half)) is None or delta.shape != matrix.shape:
                return None
            matrix = matrix + delta
        result = widen(cast(x, dtype)) @ matrix.T
    elif half.class_name.endswith(("RMSNorm", "LayerNorm")) and (eps := epsilon_of(half.module)) is not None:
        if weight is not None and weight.shape != x.shape[-1:]:
            return None
        centred = widen(x) - (widen(x).mean(-1, keepdims=True) if half.class_name.endswith("LayerNorm") else 0)
        result = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps)
        result = result * (1 if weight is None else widen(weight))
    else:
        return None
    return result + widen(bias) if bias is not None and len(bias) == result.shape[-1] else result


def rounding_orders(unit: ModulePair, outputs: tuple[np.ndarray, np.ndarray]) -> tuple[str, str] | None:
    """For an RMS norm, how each side rounds, if a replay gives each side's bits."""
    x, weight, _ = _operands(unit.left)
    eps = epsilon_of(unit.left.module)
    if (
        not unit.left.class_name.endswith("RMSNorm")
        or x is None
        or weight is None
        or eps is None
        or weight.shape != x.shape[-1:]
    ):
        return None
    dtype, single = outputs[0].dtype.name, cast(x, "float32")
    with np.errstate(all="ignore"):
        variance = cast(np.square(widen(x)).mean(-1, keepdims=True), "float32")
        scaled = single * (1 / np.sqrt(variance + np.float32(eps)))
        ways = {
            "rounds once, after the weight": cast(scaled * cast(weight, "float32"), dtype),
            "rounds before the weight too": cast(
                cast(cast(scaled, x.dtype.name), "float32") * cast(weight, "float32"), dtype
            ),
        }
    left, right = (next((way for way, result in ways.items() if same_bits(result, output)), None) for output in outputs)
    return (left, right) if left and right else None
