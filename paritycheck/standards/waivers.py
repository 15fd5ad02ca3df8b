"""Let named differences pass, and work out the narrowest waivers that would."""

import math
from collections.abc import Sequence
from dataclasses import replace

from paritycheck.numerics.distances import INFINITE_ULPS
from paritycheck.numerics.dtypes import short
from paritycheck.result import Result, Site
from paritycheck.result.standards import Bound, WaiverUse
from paritycheck.standards.format import Waiver
from paritycheck.standards.metrics import round_up
from paritycheck.standards.patterns import matches


def apply_waivers(result: Result, waivers: Sequence[Waiver]) -> Result:
    covered: list[list[str]] = [[] for _ in waivers]
    exceeded: list[list[str]] = [[] for _ in waivers]
    sites, failing = list(result.sites), []
    for position, site in enumerate(sites):
        if site.bit_exact == site.compared:
            continue
        objections = {
            i: _objection(waiver, site) for i, waiver in enumerate(waivers) if matches(site.site, waiver.site)
        }
        holding = next((i for i, objection in objections.items() if objection is None), None)
        if holding is None:
            failing.append(site)
            for index, objection in objections.items():
                exceeded[index].append(f"{site.site}: {objection}")
        else:
            covered[holding].append(site.site)
            sites[position] = replace(site, waived=waivers[holding].reason)
    waived = {name for names in covered for name in names}
    findings = [replace(found, waived=waived.issuperset(found.sites or (found.site,))) for found in result.findings]
    uses = [
        WaiverUse(
            site=waiver.site,
            reason=waiver.reason,
            dtypes=waiver.dtypes,
            max_ulps=waiver.max_ulps,
            max_rel=waiver.max_rel,
            covered=tuple(names),
            exceeded=tuple(objections_made),
        )
        for waiver, names, objections_made in zip(waivers, covered, exceeded, strict=True)
    ]
    return replace(
        result,
        sites=tuple(sites),
        findings=tuple(sorted(findings, key=lambda found: found.waived)),
        waivers=tuple(uses),
        tightest=tuple(bound for site in failing if (bound := _tightest(site))),
    )


def _beyond_waivers(site: Site) -> str | None:
    unequal = site.compared - site.bit_exact
    if site.shape_mismatches:
        return "its shapes differ, which no waiver covers"
    if site.mixed_dtypes or 0 < site.dtype_mismatches < unequal:
        return "its dtypes change from tensor to tensor, which no waiver covers"
    if site.difference is None or site.difference.tensors < unequal:
        return "its values were not kept; capture both sides with --values all"
    if site.difference.max_ulps == INFINITE_ULPS:
        return "a NaN or an infinity stands against a number, which no waiver covers"
    return None


def _objection(waiver: Waiver, site: Site) -> str | None:
    """Why a waiver does not hold at a site with unequal tensors."""
    if (reason := _beyond_waivers(site)) or site.difference is None:
        return reason
    difference, dtypes = site.difference, " and ".join(map(short, site.dtypes))
    if waiver.dtypes is None and site.dtype_mismatches:
        return f"its dtypes are {dtypes}, and the waiver names none"
    if waiver.dtypes is not None and {*map(short, waiver.dtypes)} != {*map(short, site.dtypes)}:
        return f"its dtypes are {dtypes}"
    if waiver.max_ulps is None and waiver.max_rel is None and difference.max_ulps:
        return f"its values are {difference.max_ulps} ULPs from an exact cast"
    if waiver.max_ulps is not None and difference.max_ulps > waiver.max_ulps:
        return f"it needs max_ulps = {difference.max_ulps}"
    if waiver.max_rel is not None and not difference.max_rel <= waiver.max_rel:
        return f"it needs max_rel = {round_up(difference.max_rel):g}"
    return None


def _tightest(site: Site) -> Bound | None:
    if _beyond_waivers(site) or site.difference is None:
        return None
    dtypes = (short(site.dtypes[0]), short(site.dtypes[1])) if site.dtype_mismatches else None
    if dtypes and not site.difference.max_ulps:
        return Bound(site=site.site, dtypes=dtypes)
    max_rel = round_up(site.difference.max_rel) if math.isfinite(site.difference.max_rel) else None
    return Bound(site=site.site, dtypes=dtypes, max_ulps=site.difference.max_ulps, max_rel=max_rel)
