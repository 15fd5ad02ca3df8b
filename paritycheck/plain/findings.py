"""What can be said of plain tensors, which come without the facts that most causes rest on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paritycheck.foreign.entries import Entry
from paritycheck.numerics.dtypes import short
from paritycheck.plain.tensors import Reader
from paritycheck.result import Finding, Site

_SEEN = {"shape": "another shape", "value": "other values"}
_INPUT = re.compile(r"inputs?(\.|$)")


@dataclass(frozen=True, slots=True)
class Unequal:
    """One pair of tensors; `site` describes that pair alone."""

    site: Site
    left: Entry
    right: Entry

    @property
    def kind(self) -> str:
        if self.site.difference is None:
            return "shape"
        if self.site.dtype_mismatches:
            return "dtype" if self.site.difference.max_ulps else "cast"
        return "value"


def plain_findings(
    unequal: Sequence[Unequal], sites: Mapping[str, Sequence[Site]], ordered: bool, left: Reader, right: Reader
) -> tuple[Finding, ...]:
    """In execution order, the first unequal tensor alone is sure to be a root. Without one, each kind is a finding."""
    kinds: dict[str, list[Unequal]] = {}
    for each in unequal[:1] if ordered else unequal:
        kinds.setdefault(each.kind, []).append(each)
    findings = []
    for first, *others in kinds.values():
        cause, summary, fix = _describe(first)
        evidence = [*_first_element(first, left, right), *(_inputs(first, sites) if ordered else ())]
        if ordered and unequal[1:]:
            evidence.append(f"Later tensors that differ too: {len(unequal) - 1}.")
        findings.append(
            Finding(
                cause=cause,
                title=_SEEN[first.kind] if cause == "unknown" else None,
                site=first.site.site,
                confidence="confirmed" if first.kind == "cast" else "likely",
                summary=summary,
                fix=fix,
                evidence=tuple(evidence),
                sites=tuple(each.site.site for each in (first, *others)),
            )
        )
    return tuple(findings)


def _describe(first: Unequal) -> tuple[str, str, str]:
    site, difference = first.site, first.site.difference
    when = "" if first.left.step is None else f"At step {first.left.step}, "
    dtypes = f"left {short(site.dtypes[0])}, right {short(site.dtypes[1])}"
    if difference is None:
        shapes = f"left {list(site.shapes[0])}, right {list(site.shapes[1])}"
        return "unknown", f"{when}{shapes}: the shapes differ.", "Save the same slice, in one layout, on both sides."
    if first.kind == "cast":
        how = "casting one side's values gives the other's bits" if difference.count else "the dtype alone differs"
        cause: str = "input-cast" if _INPUT.match(site.site) else "compute-dtype"
        return cause, f"{when}{dtypes}: {how}.", "Give this tensor the same dtype on both sides."
    size = f"{difference.count} of {difference.elements} elements differ, by up to {difference.max_abs:.3g}"
    if first.kind == "dtype":
        return "compute-dtype", f"{when}{dtypes}: {size}, more than a cast explains.", "Compute it in one dtype."
    fix = "Compare the weights and the code that produce it. For a DiT, `paritycheck dump -- COMMAND` names the cause."
    return "unknown", f"{when}{size}.", fix


def _first_element(first: Unequal, left: Reader, right: Reader) -> list[str]:
    if first.site.difference is None or (index := first.site.difference.first_index) is None:
        return []
    values = left.element(first.left, index), right.element(first.right, index)
    shown = [str(value) if value.dtype.kind != "V" and value.itemsize > 2 else repr(value.item()) for value in values]
    return [f"First at {first.site.site}{list(index) or ''}: left {shown[0]}, right {shown[1]}."]


def _inputs(first: Unequal, sites: Mapping[str, Sequence[Site]]) -> list[str]:
    """The dumper's hooks name a module's tensors `<module>.inputs.<i>` and `<module>.output`."""
    module, found, _ = first.site.site.rpartition("output")
    if found and any(name.startswith(f"{module}inputs.") for name in sites):
        return ["Its inputs are bit-exact, so the difference starts inside this module."]
    return []
