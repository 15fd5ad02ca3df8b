"""The words for the verdict and its causes, which every report leads with."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from paritycheck.report.acceptance import acceptance_line, rounding_hint
from paritycheck.report.loss import ratio_line
from paritycheck.report.windows import onset_lines
from paritycheck.result import PASSES, Finding, Origin, Result
from paritycheck.result.standards import StandardCheck
from paritycheck.words import counted

FIX = "Fix: "
_LONGEST_COMMAND = 60
_SITES_NAMED = 3
_PLACES = {"call": "The DiT is called at", "step": "The step is called at", "forward": "See the forward at"}


@dataclass(frozen=True)
class Topic:
    """A cause or a reason, with what belongs under it."""

    title: str
    lines: tuple[str, ...] = ()
    # Shown whole, on a line of its own, so that it can be copied.
    command: str | None = None


def headline(result: Result) -> str:
    """What follows the verdict on the first line."""
    tensors, rows = result.tensors, result.rows
    checked = [series for series in result.metrics if series.recorded is not None]
    if not tensors.compared and checked:
        return f"{sum(not series.failures for series in checked)} of {len(checked)} metric series match the standard"
    if not tensors.compared:
        return "no tensor was compared"
    text = f"{result.stopped}: " if result.stopped else ""
    text += f"{tensors.bit_exact} of {counted(tensors.compared, 'tensor')} bit-exact"
    if result.verdict in PASSES and (others := tensors.compared - tensors.bit_exact):
        text += f" and the other {others} {'accepted' if result.verdict == 'equivalent' else 'waived'}"
    text += f", {counted(tensors.dtype_mismatches, 'dtype mismatch', 'dtype mismatches')}"
    if tensors.shape_mismatches:
        text += f", {counted(tensors.shape_mismatches, 'shape mismatch', 'shape mismatches')}"
    if rows.paired:
        apart = {"not": rows.not_judged, "unpaired": rows.unpaired_train}
        text += f" ({counted(rows.paired, 'row')} judged{''.join(f', {n} {word}' for word, n in apart.items() if n)})"
    return text


def qualifiers(result: Result) -> list[str]:
    """What the verdict must not be read without."""
    lines = [
        *_origin_lines(result),
        *onset_lines(result),
        *filter(None, [acceptance_line(result), rounding_hint(result)]),
    ]
    if result.standard is not None:
        lines.append(_standard_line(result.standard))
    if waived := sum(site.compared - site.bit_exact for site in result.sites if site.waived is not None):
        lines.append(f"Waivers let {counted(waived, 'unequal tensor')} pass.")
    if tolerated := sum(series.rtol is not None for series in result.metrics):
        lines.append(f"A tolerance applies to {counted(tolerated, 'metric')}.")
    if result.coverage.step_observed is False:
        by_loss = result.loss and result.loss.ratio and result.loss.ratio.judged
        extent = "it was checked only through the loss" if by_loss else "the verdict covers the DiT alone"
        lines.append(f"The step was not observed, so {extent}.")
    if result.strict and result.warnings:
        lines.append("Under --strict, a warning is a mismatch.")
    return lines


def _origin_lines(result: Result) -> list[str]:
    """What was compared, kept short so that the first finding stays on the first screen."""
    if len(result.origins) < 2:
        return []
    left, right = result.origins

    def both(fact: Callable[[Origin], str]) -> str:
        return fact(left) if fact(left) == fact(right) else f"{left.side} {fact(left)}, {right.side} {fact(right)}"

    commands = both(lambda origin: textwrap.shorten(origin.command, _LONGEST_COMMAND, placeholder=" ..."))
    lines = [f"Compared {both(lambda origin: origin.model)}, run {both(lambda origin: origin.date[:10])}: {commands}"]
    if names := [name for name, version in left.libraries.items() if right.libraries.get(name, version) != version]:
        versions = "; ".join(f"{name} {left.libraries[name]} and {right.libraries[name]}" for name in names)
        lines.append(f"Versions differ ({left.side} and {right.side}): {versions}.")
    return lines


def _place_lines(finding: Finding) -> list[str]:
    sides: dict[tuple[str, str], list[str]] = defaultdict(list)
    for place in finding.places:
        sides[place.what, place.location].append(place.side)
    kinds: dict[str, list[str]] = defaultdict(list)
    for (what, location), names in sides.items():
        kinds[what].append(f"{_nearby(location)} ({', '.join(names)})")
    return [f"{_PLACES[what]} {' and '.join(places)}" for what, places in kinds.items()]


def _nearby(path: str) -> str:
    """An installed file from its package on, and any other from the current folder if it lies there."""
    return re.sub(r"^.*/(site|dist)-packages/", "", path).removeprefix(f"{Path.cwd()}/")


def _other_sites(finding: Finding) -> str:
    others = [site for site in finding.sites if site != finding.site]
    more = f", and {len(others) - _SITES_NAMED} more" * (len(others) > _SITES_NAMED)
    return f"The same holds at {', '.join(others[:_SITES_NAMED])}{more}." * bool(others)


def _standard_line(check: StandardCheck) -> str:
    if check.failures:
        return f"The standard {check.path} is not met."
    if check.doubts:
        return f"The standard {check.path} could not be judged in full."
    if check.portable:
        return f"The portable part of {check.path} is met; its bit-for-bit part was not judged."
    return f"The standard {check.path} is met ({', '.join(check.parts)})."


def reasons(result: Result) -> list[str]:
    """Failures and doubts, other than unequal tensors and the standard's failures."""
    return [*result.failures, *result.doubts, *(result.standard.doubts if result.standard else ())]


def finding_item(number: int, finding: Finding) -> Topic:
    others = f" and {counted(len(finding.sites) - 1, 'more site')}" if len(finding.sites) > 1 else ""
    title = f"{number}. {finding.cause} at {finding.site}{others}, {finding.confidence}"
    if finding.accepted:
        return Topic(f"{title}, accepted", (finding.summary,))
    effects = [f"It explains the {counted(finding.downstream, 'tensor')} downstream."] if finding.downstream else []
    if finding.reaches_output is not None:
        effects.append(f"It {'reaches' if finding.reaches_output else 'does not reach'} the DiT's output.")
    lines = [*_place_lines(finding), finding.summary, FIX + finding.fix, _other_sites(finding)]
    lines += [" ".join(effects), *finding.evidence]
    if finding.capture:
        lines.append("To settle it, capture the values:")
    return Topic(title + (", waived" if finding.waived else ""), tuple(filter(None, lines)), finding.capture)


def standard_item(check: StandardCheck | None) -> Topic | None:
    if check is None or not (check.failures or check.doubts):
        return None
    lines = []
    if left := check.departure:
        lines.append(f"The run first left it at {left.site or 'an unknown site'} ({left.side}, {left.step}).")
    lines += [f"Changed since the recording: {change}" for change in check.changes]
    lines += check.failures
    if check.record_command:
        lines.append("If the change is meant, record it again:" if check.failures else "To record this run:")
    title = f"Standard: {counted(len(check.failures), 'failure')}" if check.failures else "Standard: not judged in full"
    return Topic(title, tuple(lines), check.record_command)


def items(result: Result) -> list[Topic]:
    """In order of importance. Waived and accepted findings explain no failure, so they come last."""
    numbered = [
        (finding.waived or finding.accepted, finding_item(number, finding))
        for number, finding in enumerate(result.findings, 1)
        # The standard has a topic of its own.
        if finding.cause != "standard"
    ]
    standard = standard_item(result.standard)
    return [
        *(item for waived, item in numbered if not waived),
        *([standard] if standard else []),
        *([Topic(f"Warnings: {len(result.warnings)}", result.warnings)] if result.warnings else []),
        *(item for waived, item in numbered if waived),
    ]


def gap_line(result: Result) -> str | None:
    line = "; ".join(filter(None, (_computed_gap(result), ratio_line(result.loss))))
    return re.sub("^the ", "The ", line) or None


def _computed_gap(result: Result) -> str | None:
    if (gap := result.log_prob) is None:
        return None
    text = f"log-prob gap {gap.log_prob_mean_abs_diff:.1e}" + (" (derived)" if gap.derived else "")
    if gap.latent_rounding is None:
        return text
    text += f"; latent rounding alone gives {gap.latent_rounding:.1e}"
    hidden = (
        result.verdict != "equivalent"
        and bool(gap.model_output_max_abs_diff)
        and gap.log_prob_mean_abs_diff <= 2 * gap.latent_rounding
    )
    return text + (", so this figure hides the fault" if hidden else "")
