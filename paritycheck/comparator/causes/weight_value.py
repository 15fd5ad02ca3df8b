"""weight-value: a parameter or buffer is another tensor altogether."""

from dataclasses import replace

from paritycheck.comparator.evidence.adapters import suspect_weight
from paritycheck.comparator.evidence.case import Case, load_both, size_of
from paritycheck.comparator.evidence.symptoms import ModuleWeights, Symptom
from paritycheck.comparator.evidence.weights import same_source, weight_finding
from paritycheck.numerics.casts import relative_distance
from paritycheck.result import Finding


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or (name := suspect_weight(symptom.unit)) is None:
        return None
    view, unit = symptom.view, symptom.unit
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
        finding = weight_finding("weight-value", unit, name, summary, fix, confirmed=False)
        return replace(finding, capture=case.capture)
    return weight_finding("weight-value", unit, name, summary, fix, True, evidence)
