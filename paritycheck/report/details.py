"""The evidence below the verdict, as sections that the terminal, Markdown and HTML reports each lay out."""

import glob
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from paritycheck.dump.sites import is_step
from paritycheck.numerics.distances import INFINITE_ULPS
from paritycheck.numerics.dtypes import short
from paritycheck.report.acceptance import accuracy_table, replay_lines
from paritycheck.report.loss import loss_lines, update_table
from paritycheck.report.windows import window_table
from paritycheck.result import Result, Site
from paritycheck.result.log_probs import StepGap
from paritycheck.result.standards import Bound
from paritycheck.words import counted

LISTED = 3
# A value near zero that changes sign is more ULPs away than this, and a bound that allows it says nothing.
USEFUL_ULPS = 1 << 14


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    # The first row is the header.
    table: Sequence[Sequence[str]] = ()
    # Lines of TOML, to be copied.
    code: Sequence[str] = ()


def sections(result: Result, limit: int) -> list[Section]:
    """`limit` caps the rows of the tables that grow with the run. JSON and HTML have all the sites."""
    found = (
        Section("Replay", list(replay_lines(result)), accuracy_table(result, limit)),
        Section("Windows", table=window_table(result, limit)),
        _entry_dtypes(result),
        _differences(result, limit),
        _log_probs(result, limit * 2),
        Section("Loss and updates", list(loss_lines(result.loss, limit)), update_table(result.loss, limit)),
        Section("Waivers", list(waiver_lines(result))),
        _tightest(result),
        Section(
            "Tolerances", [f"{s.name}: rtol {s.rtol:g}, atol {s.atol:g}" for s in result.metrics if s.rtol is not None]
        ),
        Section("Coverage", list(_coverage(result))),
        Section("Notes", _capped(result.notes, limit * 2)),
    )
    return [section for section in found if section.lines or section.table or section.code]


def _capped(lines: Sequence[str], limit: int) -> list[str]:
    return [*lines[:limit], *([f"... and {len(lines) - limit} more; --json has them all."] if lines[limit:] else [])]


def _figure(value: float | None) -> str:
    return "-" if value is None else "0" if value == 0 else f"{value:.1e}"


def _entry_dtypes(result: Result) -> Section:
    rows = [
        (entry.site, *map(short, entry.dtypes), "" if entry.dtypes[0] == entry.dtypes[1] else "differs")
        for entry in result.entry_dtypes
    ]
    return Section("Entry dtypes", table=[("site", *result.sides, ""), *rows] if rows else ())


SITE_HEADER = ("site", "exact", "elements", "max", "mean", "ULPs", "")


def site_row(site: Site) -> tuple[str, ...]:
    sizes: tuple[str, ...] = ("-",) * 4
    if (size := site.difference) is not None:
        ulps = "inf" if size.max_ulps == INFINITE_ULPS else "far" if size.max_ulps > USEFUL_ULPS else str(size.max_ulps)
        sizes = (f"{size.count}/{size.elements}", _figure(size.max_abs), _figure(size.mean_abs), ulps)
    remarks = [
        "/".join(map(short, site.dtypes)) if site.dtype_mismatches else "",
        "/".join(str(list(shape)) for shape in site.shapes) if site.shape_mismatches else "",
        "waived" if site.waived is not None else "accepted" if site.accepted else "undecided" * site.undecided,
    ]
    return (site.site, f"{site.bit_exact}/{site.compared}", *sizes, " ".join(filter(None, remarks)))


def _differences(result: Result, limit: int) -> Section:
    unequal = [site for site in result.sites if site.bit_exact < site.compared]
    if not unequal:
        return Section("Differences")
    lines = [f"{len(unequal)} of {counted(len(result.sites), 'site')} {'differs' if len(unequal) == 1 else 'differ'}."]
    if result.first_divergence:
        lines[0] += f" The first diverging site is {result.first_divergence}."
    # Those that fail come before those let pass, and those with a size before those known by their digests alone.
    ranked = sorted(range(len(unequal)), key=lambda i: (not unequal[i].fails, i > 0, not unequal[i].difference))
    shown = [unequal[index] for index in sorted(ranked[:limit])]
    if len(shown) < len(unequal):
        lines[0] += f" Here are {len(shown)}; --html and --json have all."
    lines.append(
        "A site is a place where a tensor was recorded. ULPs count steps between neighbouring values of its dtype: a "
        "few are rounding, and near zero even a tiny difference is far."
    )
    if any(site.difference is None and not site.shape_mismatches for site in shown):
        lines.append("A dash marks values that were not kept; dump with --values all to size them.")
    return Section("Differences", lines, [SITE_HEADER, *map(site_row, shown)])


def _log_probs(result: Result, limit: int) -> Section:
    if (gap := result.log_prob) is None:
        return Section("Log-prob gaps")

    def row(step: StepGap) -> tuple[str, ...]:
        figures = (step.log_prob_mean_abs_diff, step.latent_rounding, step.model_error, step.formula_rounding)
        return (str(step.step), str(step.samples), *map(_figure, (*figures, step.approx_kl)), f"{step.clipfrac:.0%}")

    lines = [
        "The gap is the mean distance between the two sides' log-probs. It comes from rounding the next latent, from "
        f"the model's outputs, and from the step's own arithmetic. A sample is clipped beyond {gap.clip_range:g}."
    ]
    if gap.derived:
        lines.append("The trainer's log-probs are derived from its DiT outputs.")
    if gap.steps[limit:]:
        lines.append(f"Here are {limit} of {len(gap.steps)} steps; --json has all.")
    header = ("step", "samples", "gap", "rounding", "model", "arithmetic", "approx_kl", "clipped")
    return Section("Log-prob gaps", lines, [header, *map(row, gap.steps[:limit])])


def _terms(bound: Bound) -> list[str]:
    terms = {"dtypes": bound.dtypes, "max_ulps": bound.max_ulps, "max_rel": bound.max_rel}
    return [f"{key} = {json.dumps(value)}" for key, value in terms.items() if value is not None]


def waiver_lines(result: Result) -> Iterator[str]:
    for waiver in result.waivers:
        states = [f"Covers {counted(len(waiver.covered), 'site')}."] if waiver.covered else []
        if waiver.exceeded:
            states.append(f"Does not hold at {counted(len(waiver.exceeded), 'site')}, first {waiver.exceeded[0]}.")
        state = " ".join(states) or "UNUSED: no site that it names needs it."
        yield f"{waiver.site} ({', '.join(_terms(waiver))}): {waiver.reason.rstrip('.')}. {state}"


def _tightest(result: Result) -> Section:
    """Only where they cover every failing site, and those are few. A fault can hide behind a bound on many."""
    bounds, failing = result.tightest, sum(site.fails for site in result.sites)
    waivers = [*map(_as_waiver, bounds)] if len(bounds) == failing <= LISTED else []
    code = [
        line
        for waiver in waivers
        for line in (
            "[[waivers]]",
            f"site = {json.dumps(waiver.site, ensure_ascii=False)}",
            *_terms(waiver),
            'reason = "..."',
        )
    ]
    lines = [f"The tightest waivers that would pass {counted(len(bounds), 'site')}, for --config FILE:"]
    return Section("To waive this", lines if code else (), code=code)


def _as_waiver(bound: Bound) -> Bound:
    useless = bound.max_rel and (bound.max_ulps or 0) > USEFUL_ULPS
    return replace(bound, site=glob.escape(bound.site), max_ulps=None if useless else bound.max_ulps)


def _coverage(result: Result) -> Iterator[str]:
    rows, coverage = result.rows, result.coverage
    if result.tensors.compared:
        over = f", over {counted(rows.paired, 'judged row')}" if rows.paired else ""
        yield f"{counted(len(result.sites), 'site')} compared{over}."
    for (side, what), entries in groupby(result.ledger, lambda entry: (entry.side, entry.what)):
        if what in ("row", "step"):
            counts = {entry.disposition: entry.count for entry in entries}
            listed = ", ".join(f"{number} {disposition}" for disposition, number in counts.items())
            yield f"{counted(sum(counts.values()), f'{side} {what}')}: {listed}."
    if rows.ambiguous:
        yield f"Of the rows with no partner, {rows.ambiguous} had several candidates."
    left_out = {
        **{f"on the {side} side alone": names for side, names in zip(result.sides, coverage.one_sided, strict=True)},
        "with one name and two meanings": coverage.incomparable,
        "sharded, with no values kept": coverage.sharded,
    }
    for why, names in left_out.items():
        if names:
            # The step's sites are few, and each of them matters.
            shown = list(dict.fromkeys([*names[:LISTED], *filter(is_step, names)]))
            examples = ", ".join(shown) + ", ..." * (len(shown) < len(names))
            yield f"Not compared: {counted(len(names), 'site')} {why} ({examples})."
