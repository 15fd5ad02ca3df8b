"""cut-short: the trainer did not get to the end of its run."""

from collections.abc import Iterator

from paritycheck.dump.ending import TrainerEnd
from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule


def _words(end: TrainerEnd) -> str:
    if end.how == "running":
        return "The trainer is still running. Compare once it has ended or called paritycheck.detach(), or use `watch`"
    if end.how == "vanished":
        what = "The trainer's command was killed with `paritycheck dump` itself, or still runs on another host"
    elif end.how == "killed":
        what = "The trainer was killed, or still runs on another host"
    elif end.how == "failed":
        what = f"The trainer's command ended with exit code {end.code}" if end.code else "The trainer ended by an error"
    else:
        what = "The trainer stopped inside a round: no update follows its last passes with grad"
    return (
        f"{what}, so the rest of its run is missing. Capture a run that finishes, end it with Ctrl-C after a whole "
        "round, or call paritycheck.detach() where it is meant to end"
    )


def _check(case: Case) -> Iterator[Entry]:
    texts = dict.fromkeys(_words(end) for end in case.run.trainer_ends if end.cuts_short)
    yield from (doubt(RULE.id, text) for text in texts)


RULE = Rule(
    id="cut-short",
    effect="doubt",
    title="The trainer crashed, was killed, stopped inside a round, or is still going.",
    evidence="What it would have done next was not seen.",
    healthy="`--stop-after`, a spent budget and Ctrl-C after whole rounds pass on what is whole. So does a "
    "worker of Ray or multiprocessing that is ended after its last update.",
    fix="Capture a run that finishes.",
    checks=(_check,),
    rank=30,
)
