"""What a side's capture is shown to have left out. Nothing else excuses a row that lacks its partner."""

from collections.abc import Collection, Sequence

from paritycheck.dump.fingerprints import key_fraction
from paritycheck.dump.opened import Event, Folder
from paritycheck.run.rows import DumpRow


class LeftOut:
    def __init__(self, folders: Collection[Folder], unused: Sequence[Folder]) -> None:
        """`unused` are processes without records, which may have been this side's."""
        self._fraction = min((folder.process.row_fraction for folder in folders), default=1.0)
        self._capped = [folder for folder in (*folders, *unused) if folder.capped]

    def filtered(self, row: DumpRow) -> bool:
        """Whether this side keeps no row with the latent of the other side's."""
        return key_fraction(row.key) >= self._fraction or row.record.seq in row.event.folder.missed

    def capped_before(self, row: DumpRow) -> bool:
        """Whether the budget had ended a process's capture when the other side had this row."""
        own = row.event.folder
        return any(folder is not own and _ended_before(folder, own, row.record.time) for folder in self._capped)

    @property
    def thinned(self) -> bool:
        """A row filter kept only some rows."""
        return self._fraction < 1

    @property
    def capped(self) -> bool:
        return bool(self._capped)


def _ended_before(capped: Folder, other: Folder, time: int) -> bool:
    if not capped.events:
        return True
    end = capped.events[-1].record.time
    if capped.process.host == other.process.host:
        # A process that began later ran the same work again, so its clock says nothing.
        return end < time or capped.process.started + capped.shift > time
    # Another host's work is placed by the rows that were trained, and what it did after them may lie too late.
    trained_until = capped.clock.trained_until if capped.clock else None
    return trained_until is None or min(end, trained_until) < time


def is_last(call: Event) -> bool:
    """Whether its process recorded nothing after it."""
    return call.folder.events[-1].record.seq == call.record.seq


def cut_after(call: Event) -> bool:
    """Whether the budget kept out the other branch or the step that would have followed it."""
    return call.folder.capped and is_last(call)
