"""`--every N`: which work a process captures, decided without a word from any other.

A process that samples and trains counts its rollouts, and captures every Nth whole. An engine and a trainer that are
apart have nothing that both can count: restarts, evaluations and several updates on a rollout put any two counters out
of step, and so would a broken sync. They keep the one row in N whose key is lowest, which both know from the row.
Their counts only cut what they keep into windows, and need not agree.
"""

from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

from paritycheck.dump.schema import Unit
from paritycheck.dump.windows import is_whole, window_at

# Latents of earlier rounds that are remembered, to tell a replay of an old rollout from a fault.
_REMEMBERED = 1 << 17
# An engine whose weights never change must still end its opening, and its windows.
_CALLS_A_VERSION = 2048


class Rounds:
    def __init__(self, every: int) -> None:
        self._every = every
        self.unit: Unit = "versions"
        self.count = 0
        self.trains = False
        # The keys of rows that this round trains and an earlier one sampled. Their partners are not in its window.
        self.replayed: set[int] = set()
        self._visited: set[int] = set()
        self._earlier: dict[int, None] = {}
        self._trained = False
        # Until the unit is settled: the latents that this process has made, and whether it trains any others.
        self._made: set[int] = set()
        self._trains_others = False
        self._keys: list[int] = []
        self._last_unscored: list[int] | None = None
        self._versions: dict[int, deque[object]] = {}
        self._last_weighed: list[int] = []
        self._calls = 0

    @property
    def window(self) -> int | None:
        return window_at(self.count, self.unit, self._every)

    @property
    def fraction(self) -> float:
        """The share of rows to keep."""
        return 1.0 if is_whole(self.window or 0, self.unit) else 1 / self._every

    def call(self, keys: list[int], grad: bool) -> None:
        """A call is about to run, recorded or not."""
        self._keys = keys
        if self.unit != "rollouts" and self.count >= 2:
            return
        if grad:
            self._train(keys)
            return
        fresh = any(key not in self._visited and key not in self._earlier for key in keys)
        if fresh and self._trained and self.unit == "rollouts":
            self._next_rollout()
        if len(self._visited) < _REMEMBERED:
            self._visited.update(keys)

    def _train(self, keys: list[int]) -> None:
        self.replayed.update(key for key in keys if key in self._earlier)
        self._trained |= not self.replayed.issuperset(keys)
        # Ranks that trade samples take each other's latents for a new rollout, which shows only at the next call.
        if self.count == 0 or (self.count == 1 and self.unit == "rollouts" and not self.replayed.issuperset(keys)):
            self._trains_others |= not self._made.issuperset(keys)
            self.unit = "versions" if self._trains_others else "rollouts"

    def _next_rollout(self) -> None:
        self.count += 1
        self._earlier.update(dict.fromkeys(self._visited))
        for key in [*islice(self._earlier, max(0, len(self._earlier) - _REMEMBERED))]:
            del self._earlier[key]
        self._visited, self.replayed, self._trained = set(), set(), False

    def wrote(self, fields: Mapping[str, Any]) -> None:
        """A recompute of old log-probs looks like sampling, so sampling must be shown: by a draw, or by its side."""
        kind, grad = fields["kind"], fields.get("grad")
        self.trains |= kind == "call" and (bool(grad) or fields.get("side") == "train")
        if self.count >= 2:
            return
        unscored = kind == "call" and not grad
        if fields.get("drew") or (unscored and fields.get("side") == "rollout"):
            self._made.update(self._keys)
        elif unscored and fields.get("drew_before") and fields.get("side") is None and self._last_unscored:
            self._made.update((*self._last_unscored, *self._keys))
        self._last_unscored = self._keys if unscored else None

    def update(self) -> None:
        if self.unit != "rollouts" and self._keys:
            self.unit, self.count = "updates", self.count + 1

    def version(self, model: int, fingerprint: object, keys: list[int]) -> None:
        """The weights of a call that is recorded, in a process where no optimizer holds them."""
        recent = self._versions.setdefault(model, deque([fingerprint], 8))
        self._calls += 1
        # Never between two CFG branches.
        overdue = self._calls > _CALLS_A_VERSION and not self.trains and keys != self._last_weighed
        self._last_weighed = keys
        if overdue or fingerprint not in recent:
            self.count, self._calls = self.count + 1, 0
            # A sync changes each of a pipeline's DiTs, and is one round.
            self._versions = {model: recent}
            recent.append(fingerprint)
