"""weight-cast: a parameter or buffer, as the forward used it, is a cast of the other side's."""

from paritycheck.comparator.evidence.adapters import FACTORS, suspect_weight
from paritycheck.comparator.evidence.case import Case, load_both
from paritycheck.comparator.evidence.symptoms import ModuleWeights, Symptom
from paritycheck.comparator.evidence.weights import weight_finding
from paritycheck.dump.schema import Weight
from paritycheck.numerics.casts import relate
from paritycheck.numerics.dtypes import short
from paritycheck.result import Finding

_HALF = ("bfloat16", "float16")


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or (name := suspect_weight(symptom.unit)) is None:
        return None
    unit = symptom.unit
    held = unit.left.weights[name], unit.right.weights[name]
    a, b = held[0].facts, held[1].facts
    confirmed = True
    how = _cast_by_digests(case, a, b)
    if how is None:
        values = load_both((held[0].tensor, held[1].tensor))
        if values is None or (relation := relate(*values)) is None:
            return None
        how, confirmed = relation.sentence(case.sides), relation.exact
    kind = "buffer" if a.buffer else "parameter"
    if name in FACTORS:
        fix = "Send the adapter in the dtype that the trainer's forward uses it in."
    elif a.buffer:
        fix = (
            "Leave buffers in the dtype they were made in: do not cast the whole model with .to(dtype) or torch_dtype=."
        )
    else:
        fix = f"Load and gather it so that the forward sees the {case.sides[1]}'s {short(b.dtype)} values."
        if case.is_training and a.dtype != b.dtype and unit.path:
            fix += (
                f" Under FSDP2, give it a fully_shard call of its own, with param_dtype=torch.{b.dtype}; for "
                f'paritycheck\'s apply_fsdp2 that is the gather rule {{"{unit.path}": "{short(b.dtype)}"}}.'
            )
    summary = f"The {kind} {name}: {case.both(short(a.dtype), short(b.dtype))}. {how}"
    return weight_finding("weight-cast", unit, name, summary, fix, confirmed)


def _cast_by_digests(case: Case, a: Weight, b: Weight) -> str | None:
    if a.dtype != b.dtype and "float32" in a.casts and a.casts["float32"] == b.casts.get("float32"):
        return "The values are equal; the dtype alone differs."
    for side, source, target in ((1, b, a), (0, a, b)):
        for dtype in _HALF:
            wide = target.casts.get("float32")
            if (target.dtype == dtype and source.casts.get(dtype) == target.digest) or (
                wide and source.round_trips.get(dtype) == wide
            ):
                return (
                    f"Value rounded: the {case.sides[side]} value, cast to {short(dtype)}, "
                    f"gives the {case.sides[1 - side]} bits."
                )
    return None
