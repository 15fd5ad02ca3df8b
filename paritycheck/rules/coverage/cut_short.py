"""cut-short: the trainer did not get to the end of its run."""

from collections.abc import Iterator

from paritycheck.dump.ending import outcome
from paritycheck.measure.case import Case
from paritycheck.measure.endings import trainer_endings
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    pairing = case.judgement.matching.pairing
    for ending in trainer_endings(pairing) if pairing.training else ():
        if outcome(ending) in ("failed", "vanished"):
            how = (
                "was killed with `paritycheck dump` itself"
                if ending.code is None
                else f"ended with exit code {ending.code}"
            )
            yield doubt(
                RULE.id,
                f"The trainer's command {how}, so the rest of its run is missing. Capture a run that finishes, or end "
                "it with Ctrl-C or SIGTERM",
            )


RULE = Rule(
    id="cut-short",
    effect="doubt",
    title="The trainer crashed, was killed inside a round, or is still going.",
    evidence="What it would have done next was not seen.",
    healthy="`--stop-after`, a spent budget and Ctrl-C after whole rounds pass on what is whole.",
    fix="Capture a run that finishes.",
    checks=(_check,),
    rank=30,
)
