"""A byte budget that all the processes of a run share, with half of it for each side."""

import itertools
import os
from pathlib import Path
from typing import Literal

from paritycheck.dump.schema import Side

Account = Side | Literal["weights"]
_ACCOUNTS: tuple[Account, ...] = ("train", "rollout", "weights")
_UNIT = 4096
# A side's sample of tokens grows until this share of its part is used.
_SAMPLE_UNTIL = 0.25
# Values thin out between the first two shares. Up to the third, a sampled latent may still displace another.
_THIN_FROM, _THIN_UNTIL, _VALUES_UNTIL = 0.5, 0.7, 0.9
_HALVINGS = 4
# The end is left to the digests, which are all that a verdict on the bits needs.
_SKETCHES_UNTIL = 0.95
# The weights that the run stores once may take this share of the whole.
_WEIGHTS_UNTIL = 0.75
# Other hosts' ledgers are looked for once in this many charges.
_LOOK_EVERY = 16


class Budget:
    """Each host has a ledger for each account, which grows by one byte for each unit spent.

    Appending is atomic within a host, even on a network's file system, so the sizes add up to the total with no lock.
    """

    def __init__(self, root: Path, host: str, limit: int, only: Side | None = None) -> None:
        """`only` is the side of a dump that will hold no other."""
        self._root, self._host, self._limit, self._only = root, host, limit, only
        self._side: Side = only or "rollout"
        self._own = 0
        self._owed = dict.fromkeys(_ACCOUNTS, 0)
        self._used = dict.fromkeys(_ACCOUNTS, 0)
        self._ledgers: dict[str, Account] = {}
        self._charges = itertools.count()
        self._count()

    def _ledger(self, account: Account) -> str:
        return os.path.join(self._root, f"budget-{account}-{self._host}.ledger")

    def spend(self, size: int, account: Account | None = None) -> None:
        """By default, from this process's side. A size below zero is that of deleted files."""
        self._own += size * (account is None)
        account = account or self._side
        units, self._owed[account] = divmod(self._owed[account] + size, _UNIT)
        if units:
            ledger = os.open(self._ledger(account), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                if units < 0:
                    os.ftruncate(ledger, max(0, os.fstat(ledger).st_size + units))
                else:
                    os.write(ledger, bytes(units))
            finally:
                os.close(ledger)
        self._count()

    def trains(self) -> None:
        """This process is a trainer's. If it also samples, all that it writes counts as the trainer's."""
        if self._side != "train":
            own = self._own
            self.spend(-own)
            self._side = "train"
            self.spend(own)

    def _count(self) -> None:
        if not next(self._charges) % _LOOK_EVERY:
            for account in _ACCOUNTS:
                found = map(str, self._root.glob(f"budget-{account}-*.ledger"))
                self._ledgers |= dict.fromkeys((self._ledger(account), *found), account)
        used = dict(self._owed)
        for path, account in self._ledgers.items():
            used[account] += os.stat(path).st_size * _UNIT if os.path.exists(path) else 0
        self._used = used

    @property
    def _part(self) -> int:
        """Rollouts come first, so they must leave the trainer's half. A dump that has none is the trainer's alone."""
        alone = self._only or (self._side == "train" and self._used["rollout"] < _UNIT)
        return max(1, (self._limit - self._used["weights"]) // (1 if alone else 2))

    @property
    def _progress(self) -> float:
        return self._used[self._side] / self._part

    @property
    def spent(self) -> bool:
        return self._progress >= 1 or sum(self._used.values()) >= self._limit

    @property
    def keeps_sketches(self) -> bool:
        return self._progress < _SKETCHES_UNTIL

    @property
    def room_for_values(self) -> int:
        return max(0, int(self._part * _VALUES_UNTIL) - self._used[self._side])

    @property
    def room_for_tokens(self) -> int:
        return max(0, int(self._part * _SAMPLE_UNTIL) - self._used[self._side])

    @property
    def room_for_weights(self) -> int:
        return max(0, int(self._limit * _WEIGHTS_UNTIL) - sum(self._used.values()))

    @property
    def value_fraction(self) -> float:
        """Rows whose key lies below this keep their values. It only falls, so the sides share the lowest keys."""
        progress = (self._progress - _THIN_FROM) / (_THIN_UNTIL - _THIN_FROM)
        if progress < 0:
            return 1.0
        return 0.0 if progress >= 1 else 0.5 ** (1 + int(progress * _HALVINGS))
