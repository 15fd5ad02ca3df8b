"""The JUnit report: a test case for the verdict, and one for each finding, waiver and checked metric."""

from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from paritycheck.report import terminal
from paritycheck.report.acceptance import acceptance_line
from paritycheck.report.summary import finding_item, finding_name, headline, standard_item
from paritycheck.report.text import printable
from paritycheck.result import Result

_OUTCOMES = {"parity": None, "equivalent": None, "mismatch": "failure", "inconclusive": "error"}

# The group, the name, the outcome's tag (None for a pass), and the lines that explain it.
JunitCase = tuple[str, str, str | None, Sequence[str]]


def render(result: Result) -> str:
    cases = list(_cases(result))
    totals = {"tests": len(cases)} | {
        total: sum(outcome == tag for _, _, outcome, _ in cases)
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    attributes = {"name": "paritycheck"} | {key: str(number) for key, number in totals.items()}
    # JUnit's schema counts skips on a suite alone.
    root = ElementTree.Element("testsuites", {key: value for key, value in attributes.items() if key != "skipped"})
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for group, name, outcome, lines in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=f"paritycheck.{group}", name=printable(name))
        if lines:
            detail = ElementTree.SubElement(case, outcome or "system-out")
            detail.text = "\n".join(map(printable, lines))
            if outcome:
                detail.set("message", printable(lines[0]))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _cases(result: Result) -> Iterator[JunitCase]:
    summary = f"{result.verdict.upper()}  {headline(result)[: terminal.MAX_TEXT]}"
    yield (
        "verdict",
        "parity",
        _OUTCOMES[result.verdict],
        [summary, *terminal.render(result, 120, verbose=True).split("\n")],
    )
    # The standard has a test case of its own.
    for number, finding in enumerate((one for one in result.findings if one.cause != "standard"), 1):
        outcome = "skipped" if finding.waived or finding.accepted or result.verdict != "mismatch" else "failure"
        item = finding_item(number, finding)
        yield "findings", finding_name(finding), outcome, [*item.texts, item.command or ""]
    for kind in result.acceptance.kinds if result.acceptance else ():
        yield "accepted", kind, "skipped", [acceptance_line(result) or ""]
    for waiver in result.waivers:
        state = "waived" if waiver.covered else "exceeded" if waiver.exceeded else "unused"
        yield "waivers", waiver.site, "skipped", [f"{state}: {waiver.reason}", *waiver.exceeded[:20]]
    if result.standard is not None:
        outcome_of_standard = "failure" if result.standard.failures else "error" if result.standard.doubts else None
        told = standard_item(result.standard)
        lines = [told.title, *told.texts, told.command or ""] if told else []
        lines += result.standard.doubts
        yield "standard", result.standard.path, outcome_of_standard, lines
    for series in result.metrics:
        if series.recorded is not None:
            yield "metrics", series.name, "failure" if series.failures else None, series.failures
