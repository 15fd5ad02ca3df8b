"""What a side's capture is shown to have left out. Nothing else excuses a row that lacks its partner."""

from collections.abc import Collection, Sequence

from paritycheck.comparator.pairing.rows import DumpRow
from paritycheck.comparator.pairing.timeline import CLOCK_SKEW
from paritycheck.dump.fingerprints import key_fraction
from paritycheck.dump.reader import Event, Folder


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
        own, time = row.event.folder, row.record.time
        for folder in self._capped:
            end = folder.events[-1].record.time if folder.events else folder.process.started
            skew = CLOCK_SKEW * (folder.process.host != own.process.host)
            # A process that began later ran the same work again, so its clock says nothing.
            if folder is not own and (end < time + skew or folder.process.started > time):
                return True
        return False

    @property
    def capped(self) -> bool:
        return bool(self._capped)


def is_last(call: Event) -> bool:
    """Whether its process recorded nothing after it."""
    return call.folder.events[-1].record.seq == call.record.seq


def cut_after(call: Event) -> bool:
    """Whether the budget kept out the other branch or the step that would have followed it."""
    return call.folder.capped and is_last(call)
