"""weight-cast: a parameter or buffer, as the forward used it, is a cast of the other side's."""

from dataclasses import replace

from paritycheck.dump.schema import Weight
from paritycheck.measure.case import Case, load_both
from paritycheck.measure.modules.adapters import FACTORS, suspect_weight
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.measure.modules.weights import weight_finding
from paritycheck.numerics.casts import Relation, relate
from paritycheck.numerics.dtypes import short
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule

_HALF = ("bfloat16", "float16")


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or (name := suspect_weight(symptom.unit)) is None:
        return None
    unit = symptom.unit
    held = unit.left.weights[name], unit.right.weights[name]
    a, b = held[0].facts, held[1].facts
    relation = _cast_by_digests(a, b)
    if relation is None:
        values = load_both((held[0].tensor, held[1].tensor))
        if values is None or (relation := relate(*values)) is None:
            return None
    # A multiple of an adapter's factor is another scale or another version, and no cast.
    if name in FACTORS and relation.kind == "rescaled":
        return None
    kind = "buffer" if a.buffer else "parameter"
    summary = f"The {kind} {name}: {case.both(short(a.dtype), short(b.dtype))}. {relation.sentence(case.who)}"
    variety, fix = _fix(case, unit.path, a, b, relation)
    return replace(weight_finding(RULE.id, unit, name, summary, fix, relation.exact), kind=variety)


def _fix(case: Case, path: str, a: Weight, b: Weight, relation: Relation) -> tuple[str, str]:
    """The variety of cast, and its fix."""
    if a.name in FACTORS:
        return "adapter", "Send the adapter in the dtype that the trainer's forward uses it in."
    if a.buffer:
        return "buffer", (
            "Leave buffers in the dtype they were made in: do not cast the whole model with .to(dtype) or torch_dtype=."
        )
    if relation.kind == "rescaled":
        return "rescaled", "Load this parameter as it is on both sides, with no scale multiplied in."
    if a.dtype == b.dtype:
        side = case.who[1 - relation.source]
        return f"cast for the {side}", f"Load or send this parameter to the {side} with no cast on the way."
    fix = f"Give the {case.who[0]}'s forward this parameter in {short(b.dtype)}, with no other cast on the way."
    if case.is_training and path:
        fix += (
            f" Under FSDP2, give it a fully_shard call of its own, with param_dtype=torch.{b.dtype}; for "
            f'paritycheck\'s apply_fsdp2 that is the gather rule {{"{path}": "{short(b.dtype)}"}}.'
        )
    return f"not in {short(b.dtype)}", fix


def _cast_by_digests(a: Weight, b: Weight) -> Relation | None:
    if a.dtype != b.dtype and "float32" in a.casts and a.casts["float32"] == b.casts.get("float32"):
        return Relation("dtype alone", "")
    for side, source, target in ((1, b, a), (0, a, b)):
        for dtype in _HALF:
            wide = target.casts.get("float32")
            if (target.dtype == dtype and source.casts.get(dtype) == target.digest) or (
                wide and source.round_trips.get(dtype) == wide
            ):
                return Relation("value rounded", f"cast to {short(dtype)}", side)
    return None


RULE = Rule(
    id="weight-cast",
    title="A parameter or a buffer, as the forward pass used it, is a cast of the other side's.",
    evidence="The dump has a digest of every weight, and of its casts.",
    healthy="A cast that autocast makes anyway is no difference.",
    fix="Load it without the cast. Under FSDP, gather it in its own dtype.",
    explains={140: explain},
)
