"""The words for the verdict and its causes, which every report leads with."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from paritycheck.private import shell_line
from paritycheck.report.acceptance import acceptance_line
from paritycheck.report.loss import ratio_line
from paritycheck.report.nft import nft_line
from paritycheck.report.windows import onset_lines
from paritycheck.result import PASSES, Finding, Origin, Result
from paritycheck.result.acceptance import ROUNDING
from paritycheck.result.standards import StandardCheck
from paritycheck.rules.registry import rules
from paritycheck.words import counted, listed

FIX = "Fix: "
STANDARD = "standard"
_FAILURES_NAMED = 4
_LONGEST_COMMAND = 60
_SITES_NAMED = 3
_PLACES = {"call": "The DiT is called at", "step": "The step is called at", "forward": "See the forward at"}


@dataclass(frozen=True)
class Topic:
    """A cause or a reason, with what belongs under it."""

    title: str
    # Its place, what was found and its fix; and then what bears that out.
    lines: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    # Shown whole, on a line of its own, so that it can be copied.
    command: str | None = None
    command_title: str = ""
    # The command is its fix, so the shortest report has it too.
    needs_command: bool = False
    fails: bool = True

    @property
    def texts(self) -> tuple[str, ...]:
        return (*self.lines, *self.evidence, *[self.command_title] * bool(self.command))


def headline(result: Result) -> str:
    """What follows the verdict on the first line: why the run passed, failed or could not be judged."""
    stopped = f"{result.stopped}: " if result.stopped else ""
    if result.verdict == "inconclusive":
        return stopped + next(iter(_doubts(result)), "no tensor was compared")
    if result.verdict == "mismatch":
        return stopped + _why_it_failed(result)
    tensors, checked = result.tensors, [series for series in result.metrics if series.recorded is not None]
    if not tensors.compared and checked:
        return f"{len(checked)} of {len(checked)} metric series match the standard"
    if not tensors.compared:
        return (
            "the two standards agree" if result.standard and not result.origins else stopped + "no rule found a fault"
        )
    text = f"{stopped}{tensors.bit_exact} of {counted(tensors.compared, 'tensor')} bit-exact"
    if others := tensors.compared - tensors.bit_exact:
        text += f" and the other {others} {'accepted' if any(site.accepted for site in result.sites) else 'waived'}"
    return text


def _why_it_failed(result: Result) -> str:
    tensors, first = result.tensors, next(iter(result.standing), None)
    if first is not None and first.explains_tensors:
        differ = f"{tensors.compared - tensors.bit_exact} of {counted(tensors.compared, 'tensor')} differ"
        return f"{differ}, first at {first.site}" if first.title else f"{differ}: {finding_name(first)}"
    if first is None:
        return next(
            iter(result.failures), f"{tensors.compared - tensors.bit_exact} of {tensors.compared} tensors differ"
        )
    if first.cause == STANDARD:
        return "the run does not meet its standard"
    if not result.failures:
        return f"under --strict, the warning {first.cause} is a fault"
    # The finding below has its summary already.
    return rules()[first.cause].title if result.failures[0] == first.summary else result.failures[0]


def next_step(result: Result) -> tuple[str, str] | None:
    """The command that a report ends with, and the words that lead to it."""
    if result.command:
        return "To settle it, run:", result.command
    standing = [finding for finding in result.standing if finding.cause not in ("clipped", STANDARD)]
    asked = result.acceptance is not None and ROUNDING in result.acceptance.kinds
    if asked or not standing or not all(one.is_rounding for one in standing):
        return None
    command = shell_line(["paritycheck", "compare", *result.paths, "--accept", ROUNDING])
    return "This may be only rounding, or hide a fault. To find out, run:", command


def coverage_line(result: Result) -> str | None:
    tensors, rows, loss = result.tensors, result.rows, result.loss
    if not tensors.compared:
        return None
    parts = []
    if rows.paired:
        apart = {"not judged": rows.not_judged, "unpaired": rows.unpaired_train}
        others = ", ".join(f"{number} {words}" for words, number in apart.items() if number)
        parts.append(counted(rows.paired, "row") + f" ({others})" * bool(others))
    parts += ["the step"] * bool(result.coverage.step_observed)
    parts += ["the loss's ratio"] * bool(loss and loss.ratio and loss.ratio.judged)
    parts += [counted(len(loss.updates), "update")] if loss and loss.updates else []
    text = f"Covered: {', '.join(parts) or counted(len(result.sites), 'site')}"
    if result.verdict not in PASSES:
        text += f"; {tensors.bit_exact} of {counted(tensors.compared, 'tensor')} bit-exact"
        if tensors.dtype_mismatches:
            text += f", {counted(tensors.dtype_mismatches, 'dtype mismatch', 'dtype mismatches')}"
    return text + "." + " The step was not observed." * (result.coverage.step_observed is False)


def qualifiers(result: Result) -> list[str]:
    """What the verdict must not be read without."""
    lines = [
        *onset_lines(result),
        *filter(None, [nft_line(result.nft), acceptance_line(result)]),
    ]
    if result.standard is not None:
        lines.append(_standard_line(result.standard))
        lines += [
            f"Changed since the recording: {change}" for change in result.standard.changes if result.standard.doubts
        ]
    if waived := sum(site.compared - site.bit_exact for site in result.sites if site.waived is not None):
        why = "; ".join(dict.fromkeys(waiver.reason.rstrip(".") for waiver in result.waivers if waiver.covered))
        lines.append(f"Waivers let {counted(waived, 'unequal tensor')} pass: {why}.")
    if unused := [waiver for waiver in result.waivers if not (waiver.covered or waiver.exceeded)]:
        lines.append(f"Unused waivers: {listed([f'{one.site} ({one.reason})' for one in unused])}.")
    if tolerated := sum(series.rtol is not None for series in result.metrics):
        lines.append(f"A tolerance applies to {counted(tolerated, 'metric')}.")
    if result.strict and result.warnings:
        lines.append("Under --strict, a warning is a mismatch.")
    return lines


def origin_lines(result: Result) -> list[str]:
    """What was compared."""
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


def _doubts(result: Result) -> list[str]:
    return [*result.doubts, *(result.standard.doubts if result.standard else ())]


def reasons(result: Result) -> list[str]:
    """The failures and doubts that the headline does not give. Unequal tensors and a standard have topics."""
    told = headline(result)
    return [reason for reason in (*result.failures, *_doubts(result)) if not told.endswith(reason)]


def finding_name(finding: Finding) -> str:
    name = finding.title or finding.cause
    return name if name == finding.site else f"{name} at {finding.site}"


def finding_item(number: int, finding: Finding) -> Topic:
    others = f" and {counted(len(finding.sites) - 1, 'more site')}" if len(finding.sites) > 1 else ""
    # What was seen is certain, and only a cause can be merely likely.
    title = f"{number}. {finding_name(finding)}{others}" + f", {finding.confidence}" * (finding.title is None)
    if finding.accepted:
        return Topic(f"{title}, accepted", (finding.summary,), fails=False)
    effects = [f"It explains the {counted(finding.downstream, 'tensor')} downstream."] if finding.downstream else []
    if finding.reaches_output is not None:
        effects.append(f"It {'reaches' if finding.reaches_output else 'does not reach'} the DiT's output.")
    return Topic(
        title + ", waived" * finding.waived,
        (*_place_lines(finding), finding.summary, FIX + finding.fix),
        tuple(filter(None, (_other_sites(finding), " ".join(effects), *finding.evidence))),
        finding.capture,
        "To settle it, capture the values:",
        fails=not finding.waived,
    )


def standard_item(check: StandardCheck | None) -> Topic | None:
    if check is None or not check.failures:
        return None
    lines = []
    if left := check.departure:
        lines.append(
            f"The run first left it at {left.site or 'a site that it cannot tell'} ({left.side}, {left.step})."
        )
    changes = [f"Changed since the recording: {change}" for change in check.changes]
    return Topic(
        f"Standard: {counted(len(check.failures), 'failure')}",
        (*lines, *changes[:1], *check.failures[:_FAILURES_NAMED]),
        (*check.failures[_FAILURES_NAMED:], *changes[1:]),
        check.record_command,
        "If the change is meant, record it again:",
        needs_command=True,
    )


def items(result: Result) -> list[Topic]:
    """In order of importance. Waived and accepted findings explain no failure, so they come last."""
    # The standard has a topic of its own.
    findings = (finding for finding in result.findings if finding.cause != STANDARD)
    numbered = [finding_item(number, finding) for number, finding in enumerate(findings, 1)]
    warnings = Topic(f"Warnings: {len(result.warnings)}", result.warnings, fails=False)
    return [
        *(item for item in numbered if item.fails),
        *filter(None, [standard_item(result.standard)]),
        *[warnings] * bool(result.warnings and not result.strict),
        *(item for item in numbered if not item.fails),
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
