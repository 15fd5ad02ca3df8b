"""rows-in-doubt: captured rows or steps that could be neither judged nor excused."""

import shlex
from collections.abc import Iterator

from paritycheck.dump.sites import OUTPUT
from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule
from paritycheck.run.dispositions import Disposition


def _check(case: Case) -> Iterator[Entry]:
    for line in (line for line in case.judgement.ledger.entries if line.effect == "doubt"):
        command = None
        if line.disposition == Disposition.STEP_IN_DOUBT.key:
            command = case.with_a_tap
        elif line.disposition == Disposition.NOT_FINITE.key:
            command = shlex.join(["paritycheck", "show", str(case.run.dumps[0].path), OUTPUT])
        yield doubt(RULE.id, line.evidence, "rows", command)


RULE = Rule(
    id="rows-in-doubt",
    effect="doubt",
    title="Some rows or steps could be neither judged nor excused.",
    evidence="Their partner or their other branch of guidance may lie in what the dump lacks, their order with an "
    "update may be unknown, or their outputs may be NaN on both sides. The report's ledger counts them by "
    "their reason.",
    fix="The message says what settles each reason.",
    checks=(_check,),
    rank=50,
)
