"""weight-layout: the same numbers in other places, as when a fused weight is transposed, interleaved or cut wrongly."""

import numpy as np

from paritycheck.dump.sites import parent_of
from paritycheck.measure.case import Case
from paritycheck.measure.modules.adapters import suspect_weight
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.measure.modules.views import Held, ModulePair
from paritycheck.measure.modules.weights import differing, same_source, weight_finding
from paritycheck.numerics.dtypes import cast, epsilon, is_float, same_bits
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule

_FIX = (
    "Check how the loader or the sync lays this tensor out: whether it transposes it, and in which order it joins and "
    "cuts the parts of a fused weight, such as all of q before k and v, or head by head."
)


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or (name := suspect_weight(symptom.unit)) is None:
        return None
    unit = symptom.unit
    siblings = [
        other
        for other in symptom.view.units.values()
        if parent_of(other.path) == parent_of(unit.path) and differing(other, [name])
    ]
    # Whole tensors that have changed places are a fault in the names, and not in the layout.
    if any(same_source(other.left.weights[name].facts, unit.right.weights[name].facts) for other in siblings):
        return None
    for group in ([unit], siblings) if len(siblings) > 1 else ([unit],):
        held = [(other.left.weights[name], other.right.weights[name]) for other in group]
        values = _values(held)
        if _same_numbers(*values) if values else _same_sums(held):
            summary = (
                f"{_what(group, name)} the same numbers on both sides, "
                f"{_how(*values) if values else 'in other places'}."
            )
            return weight_finding("weight-layout", unit, name, summary, _FIX, confirmed=values is not None)
    return None


def _what(group: list[ModulePair], name: str) -> str:
    if len(group) == 1:
        return f"Its {name} has"
    return f"Taken together, the {name} of {', '.join(other.path.rpartition('.')[2] for other in group)} have"


def _values(held: list[tuple[Held, Held]]) -> tuple[np.ndarray, np.ndarray] | None:
    """Each side's tensors stacked, in the coarsest of their dtypes."""
    sides = [[one.tensor.load() for one in side] for side in zip(*held, strict=True)]
    arrays = [array for side in sides for array in side if array is not None and array.ndim]
    if len(arrays) < 2 * len(held) or len({array.shape[1:] for array in arrays}) > 1:
        return None
    dtype = max((a.dtype.name for a in arrays if is_float(a.dtype.name)), key=epsilon, default=arrays[0].dtype.name)
    left, right = (
        np.concatenate([cast(a, dtype) for a in part]) for part in (arrays[: len(held)], arrays[len(held) :])
    )
    return left, right


def _same_numbers(left: np.ndarray, right: np.ndarray) -> bool:
    ordered = [np.sort(np.ascontiguousarray(one).reshape(-1).view(f"u{min(one.itemsize, 8)}")) for one in (left, right)]
    return not same_bits(left, right) and np.array_equal(ordered[0], ordered[1])


def _same_sums(held: list[tuple[Held, Held]]) -> bool:
    facts = [(left.facts, right.facts) for left, right in held]
    # Tensors that differ only below bf16's precision have equal sums too.
    if any(None in (a.unordered, b.unordered) or a.casts.get("bfloat16") == b.casts.get("bfloat16") for a, b in facts):
        return False
    return sum((a.unordered or 0) - (b.unordered or 0) for a, b in facts) == 0


def _how(left: np.ndarray, right: np.ndarray) -> str:
    if left.ndim == 2 and (
        same_bits(left.T.reshape(right.shape), right) or same_bits(right.T.reshape(left.shape), left)
    ):
        return "transposed"
    for axis, words in ((0, "rows"), (-1, "columns")):
        places = {line.tobytes(): place for place, line in enumerate(np.moveaxis(left, axis, 0))}
        order = [places.get(line.tobytes()) for line in np.moveaxis(right, axis, 0)]
        if None not in order:
            run = len(order) // (1 + int(np.count_nonzero(np.diff(np.array(order)) != 1)))
            return f"with the {words} in another order, in runs of about {run}"
    return "in other places"


RULE = Rule(
    id="weight-layout",
    title="A weight has the same numbers on both sides, but transposed, interleaved or cut into other slices.",
    evidence="Any dump shows this for an adapter. Other weights need `--values all`.",
    fix="Join and cut fused weights in one order.",
    explains={150: explain},
)
