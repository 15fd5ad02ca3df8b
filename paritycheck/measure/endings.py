"""Where the capture stopped."""

from collections import Counter

from paritycheck.pairing.stage import Pairing


def where_it_stopped(pairing: Pairing) -> str | None:
    """For the verdict's own line."""
    capped = [folder for sides in pairing.run.split for folder in sides.dump.folders if folder.capped]
    if capped:
        calls = min(sum(event.record.kind == "call" for event in folder.events) for folder in capped)
        return f"up to call {calls}, where the budget stopped the capture"
    if any(end.how == "stopped" for end in pairing.run.trainer_ends):
        each = Counter(event.folder for event in pairing.events[0] if event.record.kind == "call")
        return f"up to call {max(each.values(), default=0)}, where the run was stopped"
    return None
