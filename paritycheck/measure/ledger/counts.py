"""The ledger: one disposition for every captured row, step and site of both sides."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from paritycheck.dump.opened import Event
from paritycheck.pairing.stage import Pairing
from paritycheck.result import LedgerEntry
from paritycheck.run.dispositions import Disposition
from paritycheck.run.ranks import Sharded
from paritycheck.run.rows import DumpRow

What = Literal["row", "step", "site"]


@dataclass(frozen=True)
class Ledger:
    entries: tuple[LedgerEntry, ...]

    def reason(self, disposition: Disposition, side: str | None = None) -> str | None:
        """The sentence that counts the rows or steps with this fault."""
        lines = (entry for entry in self.entries if entry.disposition == disposition.key and side in (None, entry.side))
        return next((entry.evidence for entry in lines), None)

    def count(self, what: What, *dispositions: Disposition, side: str | None = None) -> int:
        keys = [disposition.key for disposition in dispositions]
        return sum(
            entry.count
            for entry in self.entries
            if entry.what == what and entry.disposition in keys and side in (None, entry.side)
        )


def entries(side: str, what: What, counts: Mapping[Disposition, int]) -> Iterator[LedgerEntry]:
    for disposition in Disposition:
        if count := counts.get(disposition, 0):
            effect, evidence = disposition.effect, disposition.evidence
            if effect in ("doubt", "fault"):
                evidence = f"{count} {side} {what}s {evidence}"
            yield LedgerEntry(
                side=side, what=what, disposition=disposition.key, effect=effect, count=count, evidence=evidence
            )


def row_entries(pairing: Pairing, known: Iterable[tuple[DumpRow, Disposition]]) -> Iterator[LedgerEntry]:
    """Count what the dumps hold, and not what the stages kept, so that nothing can drop out on the way."""
    decided = {(row.event.folder, row.record.seq, row.index): disposition for row, disposition in known}
    kept = [event for events in pairing.events for event in events]
    merged = {(event.folder, event.record.seq) for event in kept}
    joined = {(part.folder, part.record.seq) for event in kept for part in _parts(event)}
    counts: dict[tuple[str, What], Counter[Disposition]] = {
        (side, what): Counter() for side in pairing.sides for what in ("row", "step")
    }
    for side, event, whole in _captured(pairing):
        place = event.folder, event.record.seq
        if whole is None and place not in merged:
            whole = Disposition.JOINED if place in joined else Disposition.PART_MISSING
        counts[side, "row" if event.record.kind == "call" else "step"].update(
            whole or decided.get((*place, index), Disposition.NO_CALL) for index in range(len(event.digests))
        )
    for (side, what), own in counts.items():
        yield from entries(side, what, own)


def _parts(event: Event) -> Iterator[Event]:
    for line in event.grid if isinstance(event, Sharded) else ():
        for part in line:
            yield part
            yield from _parts(part)


def _captured(pairing: Pairing) -> Iterator[tuple[str, Event, Disposition | None]]:
    """Every call and step under its side's name, with its disposition where it was never up for pairing."""
    compared = {event for both in pairing.task.events for events in both for event in events}
    for place, sides in enumerate(pairing.run.split):
        for side, events in sides.events.items():
            name = side if pairing.training else pairing.sides[place]
            yield from ((name, event, None if event in compared else Disposition.OTHER_SIDE) for event in events)
        name = "rollout" if pairing.training else pairing.sides[place]
        yield from ((name, event, disposition) for event, disposition in sides.aside.items())
