"""incomplete: the dumps lack a part of the run."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    yield from (doubt(RULE.id, gap) for gap in case.run.gaps)


RULE = Rule(
    id="incomplete",
    effect="doubt",
    title="The dumps lack a part of the run.",
    evidence="Records, files or a rank's folder are missing, a process could not write, or an engine started and "
    "none of its calls was captured. The message says which.",
    fix="Copy the dump again, with every host's folders. If a process could not write, the message gives the "
    "reason, such as a full disk.",
    checks=(_check,),
    rank=10,
)
