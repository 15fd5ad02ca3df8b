"""How the trainer's commands ended, and where the capture stopped."""

from collections import Counter

from paritycheck.dump.ending import outcome
from paritycheck.dump.schema import Ending
from paritycheck.pairing.stage import Pairing


def trainer_endings(pairing: Pairing) -> list[Ending]:
    """A rollout that ended early can only leave rows without a partner. Engines are often ended with SIGKILL."""
    names = {event.folder.path.name for event in pairing.events[0]}
    return [
        ending
        for sides in pairing.run.split
        if any(folder.path.name in names for folder in sides.dump.folders)
        for ending in sides.dump.endings
        if ending.code is None or not names.isdisjoint(ending.folders)
    ]


def where_it_stopped(pairing: Pairing) -> str | None:
    """For the verdict's own line."""
    capped = [folder for sides in pairing.run.split for folder in sides.dump.folders if folder.capped]
    if capped:
        calls = min(sum(event.record.kind == "call" for event in folder.events) for folder in capped)
        return f"up to call {calls}, where the budget stopped the capture"
    for ending in trainer_endings(pairing):
        if (how := outcome(ending)) in ("stopped", "running"):
            calls = max(Counter(event.folder for event in pairing.events[0] if event.record.kind == "call").values())
            return f"up to call {calls}, where the run " + ("was stopped" if how == "stopped" else "has got so far")
    return None
