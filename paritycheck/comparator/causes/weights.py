"""weight-cast and weight-value: a parameter or buffer, as the forward used it, is another."""

from collections.abc import Iterable
from dataclasses import replace

from paritycheck.comparator.evidence.case import Case, load_both, size_of
from paritycheck.comparator.evidence.roots import MODEL
from paritycheck.comparator.evidence.views import Half, Unit, View
from paritycheck.dump.schema import Weight
from paritycheck.numerics.casts import relate, relative_distance
from paritycheck.numerics.dtypes import is_float, short
from paritycheck.result import Cause, Finding

_HALF = ("bfloat16", "float16")


def used_as(half: Half, name: str) -> tuple[str, str | None]:
    """The dtype and digest of a weight as the arithmetic sees it: autocast casts those of linears and convolutions."""
    weight, autocast = half.weights[name].facts, half.row.record.autocast
    if autocast and half.is_matmul and is_float(weight.dtype) and weight.dtype != autocast:
        return autocast, weight.casts.get(autocast)
    return weight.dtype, weight.digest


def same_source(a: Weight, b: Weight) -> bool:
    """Whether the two are equal, or one is a cast of the other."""
    return a.shape == b.shape and (a.digest in (b.digest, b.casts.get(a.dtype)) or b.digest == a.casts.get(b.dtype))


def differing(unit: Unit, names: Iterable[str]) -> list[str]:
    shared = [name for name in names if name in unit.left.weights and name in unit.right.weights]
    comparable = [n for n in shared if unit.left.weights[n].facts.shape == unit.right.weights[n].facts.shape]
    comparable = [n for n in comparable if not unit.left.weights[n].tensor.equals(unit.right.weights[n].tensor)]
    used = {name: (used_as(unit.left, name), used_as(unit.right, name)) for name in comparable}
    return [name for name, (a, b) in used.items() if a != b and None not in (a[1], b[1])]


def explain(case: Case, view: View, unit: Unit, names: Iterable[str] | None = None) -> Finding | None:
    own = [name for name in unit.left.weights if not name.startswith("lora_")] if names is None else names
    for name in differing(unit, own):
        finding = _cast(case, unit, name) or _value(case, view, unit, name)
        a, b = unit.left.weights[name].facts, unit.right.weights[name].facts
        # A dtype alone may or may not matter, and behind another fault there is no telling.
        if a.casts.get("float32", a.digest) != b.casts.get("float32", b.digest) or (
            unit.outputs and not unit.unequal_arguments
        ):
            return finding
    return None


def _finding(
    cause: Cause, unit: Unit, name: str, summary: str, fix: str, confirmed: bool, evidence: Iterable[str] = ()
) -> Finding:
    ranks = unit.left.weights[name].ranks or unit.right.weights[name].ranks
    return Finding(
        cause=cause,
        site=unit.path or MODEL,
        confidence="confirmed" if confirmed else "likely",
        summary=summary + (f" It differs on {ranks} alone." if ranks else ""),
        fix=fix,
        evidence=tuple(evidence),
    )


def _cast(case: Case, unit: Unit, name: str) -> Finding | None:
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
    if a.buffer:
        fix = (
            "Leave buffers in the dtype they were made in: do not cast the whole model with .to(dtype) or torch_dtype=."
        )
    else:
        fix = (
            f"Load and gather it so that the forward sees the {case.sides[1]}'s "
            f"{short(b.dtype)} values; a gather rule sets one module's dtype."
        )
    summary = f"The {kind} {name}: {case.both(short(a.dtype), short(b.dtype))}. {how}"
    return _finding("weight-cast", unit, name, summary, fix, confirmed)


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


def _value(case: Case, view: View, unit: Unit, name: str) -> Finding:
    held = unit.left.weights[name], unit.right.weights[name]
    values = load_both((held[0].tensor, held[1].tensor))
    evidence = size_of(*values) if values else ()
    fix = f"Load the same checkpoint on both sides, and check that the sync sends and binds {name} of this module."
    theirs = held[1].facts
    versions = case.earlier_weights(unit.left.row)
    owner = next(
        (
            other.path
            for other in view.units.values()
            if other is not unit and name in other.left.weights and same_source(other.left.weights[name].facts, theirs)
        ),
        None,
    )
    path = held[0].facts.module
    if any(
        (old.module, old.name) == (path, name) and same_source(old, theirs) for version in versions for old in version
    ):
        summary = f"The {case.sides[1]} {name} is stale: it is the one that the {case.sides[0]} had before an update."
        fix = "The weight sync did not reach this tensor. Check that it is sent, accepted, and not served from a cache."
    elif theirs.zero != held[0].facts.zero:
        summary = f"The {case.sides[int(theirs.zero)]} {name} is all zeros, and the other is not."
    elif owner is not None:
        summary = (
            f"The {case.sides[1]} {name} is the one that the {case.sides[0]} has at {owner}: tensors are permuted."
        )
        fix = "Check the mapping from names to tensors in the sync or the loader."
    elif values is not None:
        summary = f"Its {name} differs by {relative_distance(*values):.2g} of its norm, and no cast explains it."
    else:
        summary = f"Its {name} differs, and no single cast explains it."
        finding = _finding("weight-value", unit, name, summary, fix, confirmed=False)
        return replace(finding, capture=case.capture)
    return _finding("weight-value", unit, name, summary, fix, True, evidence)
