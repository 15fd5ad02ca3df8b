"""rows-in-doubt: captured rows or steps that could be neither judged nor excused."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    return (doubt(RULE.id, line.evidence, "rows") for line in case.judgement.ledger.entries if line.effect == "doubt")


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
