"""Parameters and buffers, as the forward used them."""

from collections.abc import Iterable

from paritycheck.dump.schema import Weight
from paritycheck.measure.modules.roots import MODEL
from paritycheck.measure.modules.views import Half, ModulePair
from paritycheck.numerics.dtypes import is_float
from paritycheck.result import Finding


def used_as(half: Half, name: str) -> tuple[str, str | None]:
    """The dtype and digest of a weight as the arithmetic sees it: autocast casts those of linears and convolutions."""
    weight, autocast = half.weights[name].facts, half.autocast
    if autocast and is_float(weight.dtype) and weight.dtype != autocast:
        return autocast, weight.casts.get(autocast)
    return weight.dtype, weight.digest


def same_source(a: Weight, b: Weight) -> bool:
    """Whether the two are equal, or one is a cast of the other."""
    return a.shape == b.shape and (a.digest in (b.digest, b.casts.get(a.dtype)) or b.digest == a.casts.get(b.dtype))


def differing(unit: ModulePair, names: Iterable[str]) -> list[str]:
    shared = [name for name in names if name in unit.left.weights and name in unit.right.weights]
    comparable = [n for n in shared if unit.left.weights[n].facts.shape == unit.right.weights[n].facts.shape]
    comparable = [n for n in comparable if not unit.left.weights[n].tensor.equals(unit.right.weights[n].tensor)]
    used = {name: (used_as(unit.left, name), used_as(unit.right, name)) for name in comparable}
    return [name for name, (a, b) in used.items() if a != b and None not in (a[1], b[1])]


def first_that_matters(unit: ModulePair, names: Iterable[str]) -> str | None:
    for name in differing(unit, names):
        a, b = unit.left.weights[name].facts, unit.right.weights[name].facts
        # A dtype alone may or may not matter, and behind another fault there is no telling.
        if a.casts.get("float32", a.digest) != b.casts.get("float32", b.digest) or (
            unit.outputs and not unit.unequal_arguments
        ):
            return name
    return None


def weight_finding(
    cause: str, unit: ModulePair, name: str, summary: str, fix: str, confirmed: bool, evidence: Iterable[str] = ()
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
