"""A byte budget that the processes of one host share."""

import os
from pathlib import Path

_UNIT = 4096
# Values thin out between these shares of the budget. What is left after that goes to digests.
_THIN_FROM, _THIN_UNTIL = 0.5, 0.9
_HALVINGS = 4


class Budget:
    """The ledger grows by one byte for each unit spent. Appending is atomic, so its size is the total, with no lock."""

    def __init__(self, root: Path, host: str, limit: int) -> None:
        self._ledger = root / f"budget-{host}.ledger"
        self._limit = limit
        self._owed = 0
        self._used = 0
        self.spend(0)

    def spend(self, size: int) -> None:
        """A size below zero is that of deleted files."""
        units, self._owed = divmod(self._owed + size, _UNIT)
        ledger = os.open(self._ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            if units < 0:
                os.ftruncate(ledger, max(0, os.fstat(ledger).st_size + units))
            else:
                os.write(ledger, bytes(units))
            self._used = os.fstat(ledger).st_size * _UNIT + self._owed
        finally:
            os.close(ledger)

    @property
    def spent(self) -> bool:
        return self._used >= self._limit

    @property
    def room_for_values(self) -> int:
        return max(0, int(self._limit * _THIN_UNTIL) - self._used)

    @property
    def value_fraction(self) -> float:
        """Rows whose key lies below this keep their values. It only falls, so the sides share the lowest keys."""
        progress = (self._used / self._limit - _THIN_FROM) / (_THIN_UNTIL - _THIN_FROM)
        if progress < 0:
            return 1.0
        return 0.0 if progress >= 1 else 0.5 ** (1 + int(progress * _HALVINGS))
