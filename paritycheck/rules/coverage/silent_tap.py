"""silent-tap: a step function that should have been recorded was not."""

from collections.abc import Iterator

from paritycheck.dump.engines import engine_of
from paritycheck.dump.hook_points import lookalike_advice, silent_steps
from paritycheck.measure.case import Case
from paritycheck.pairing.stage import Pairing
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    return (doubt(RULE.id, text, command=case.with_a_tap) for text in _silent_taps(case.judgement.matching.pairing))


def _silent_taps(pairing: Pairing) -> Iterator[str]:
    """One command may name a tap for each side, so a tap is missed only by a side that has no step."""
    fired = {event.layout.model for events in pairing.events for event in events if event.record.kind == "step"}
    for side, events in zip(pairing.sides, pairing.events, strict=True):
        folders = list(dict.fromkeys(event.folder for event in events))
        if side == "train" and not pairing.partners.noised:
            yield from silent_steps(folders)
        # An engine has its own step, and is often given the trainer's flags too.
        if all(event.record.kind != "step" and not engine_of(event.layout) for event in events):
            asked = {tap: folder for folder in folders for tap in folder.process.taps}
            for tap, folder in asked.items():
                if tap.replace(":", ".") not in fired:
                    yield (
                        f"--tap {tap} recorded nothing, so the {side} side's step was not seen. "
                        f"{lookalike_advice(folder)}"
                    )


RULE = Rule(
    id="silent-tap",
    effect="doubt",
    title="A step function that should have been recorded was not.",
    evidence="The function that `--tap` names, or that a known trainer has, has another name or was never called.",
    fix="The message lists the functions that look like a step. Give the right one to `--tap`.",
    checks=(_check,),
    rank=40,
)
