"""standard: a run does not reproduce its standard."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from paritycheck.result import Finding
from paritycheck.result.entry import Entry, doubt, fault, note
from paritycheck.rules.rule import Rule
from paritycheck.standards.check import Checked


def standard_entries(checked: Checked) -> Iterator[Entry]:
    check = checked.check
    if check.failures:
        again = f" If the change is meant, record it again: {check.record_command}" if check.record_command else ""
        finding = Finding(
            cause=RULE.id,
            site=(check.departure and check.departure.site) or RULE.id,
            confidence="confirmed",
            summary=f"The standard {check.path} is not met: {check.failures[0]}",
            fix=f"Find what changed since the recording.{again}",
            evidence=(*check.failures[1:], *check.changes),
        )
        yield replace(fault(finding, scope="standard"), is_consequence=checked.only_the_claim)
    # With no record for this class of machine, only a recording can settle it.
    command = None if "digests" in check.parts or not check.machine_class else check.record_command
    yield from (doubt(RULE.id, text, "standard", command) for text in check.doubts)
    yield from (note(RULE.id, text) for text in checked.notes)


def lapsed_entries(kinds: Sequence[str]) -> Iterator[Entry]:
    for kind in kinds:
        yield note(RULE.id, f"The standard accepts {kind}, which `--accept` does not take. Give it a waiver instead.")


RULE = Rule(
    id="standard",
    title="The run does not reproduce its standard.",
    evidence="A standard has a portable part (parity, coverage, dtypes and a bound on the log-prob gap), digests "
    "for each class of hardware and libraries, and metrics. A run on a class that was never recorded is "
    "inconclusive.",
    healthy="Bits differ between machines. `--portable` judges only what does not.",
    fix="Find what changed since the recording. If the change is meant, run the `record` command that the "
    "report prints.",
    unacceptable="a standard that may fail checks nothing. Record it again, or give a metric a tolerance",
)
