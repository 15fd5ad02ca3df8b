"""Let named differences pass, and work out the narrowest waivers that would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from paritycheck.numerics.distances import INFINITE_ULPS
from paritycheck.numerics.dtypes import short
from paritycheck.result import Site
from paritycheck.result.entry import Entry
from paritycheck.result.standards import Bound, WaiverUse
from paritycheck.standards.format import Waiver
from paritycheck.standards.metrics import round_up
from paritycheck.standards.patterns import matches


@dataclass(frozen=True)
class Waived:
    entries: list[Entry]
    uses: tuple[WaiverUse, ...]
    # The narrowest waivers that would let the other unequal sites pass.
    tightest: tuple[Bound, ...]


def waive(entries: Sequence[Entry], sites: Sequence[Site], waivers: Sequence[Waiver]) -> Waived:
    covered: list[list[str]] = [[] for _ in waivers]
    exceeded: list[list[str]] = [[] for _ in waivers]
    failing: list[Site] = []
    reasons: dict[str | None, str] = {}
    for site in sites:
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
            reasons[site.site] = waivers[holding].reason

    def ruled(entry: Entry) -> Entry:
        if entry.scope == "site" and entry.site in reasons:
            return replace(entry.with_effect("waived"), text=reasons[entry.site])
        if entry.scope == "tensors" and entry.finding and (not failing or reasons.keys() >= {*entry.finding.all_sites}):
            return entry.with_effect("waived")
        return entry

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
    return Waived([*map(ruled, entries)], tuple(uses), tuple(filter(None, map(_tightest, failing))))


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
