"""Tell whether an update of the weights lies between a rollout call and the train call that replays it."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Literal

from paritycheck.comparator.pairing.passes import other_parameters
from paritycheck.comparator.pairing.rows import Pair
from paritycheck.dump.reader import Folder

# How far apart two hosts' clocks are trusted to be, in nanoseconds.
CLOCK_SKEW = 2_000_000_000


Order = Literal["on-policy", "off-policy", "in doubt"]


class Timeline:
    def __init__(self, pairs: Sequence[Pair]) -> None:
        # A row is trained after it was sampled, which bounds how far a rollout's clock can be behind a trainer's.
        self._slack: dict[tuple[Folder, Folder], float] = defaultdict(lambda: math.inf)
        self._uses: dict[tuple[Folder, Folder], list[tuple[int, int]]] = defaultdict(list)
        for pair in pairs:
            first = pair.members[0]
            key = pair.left.event.folder, first.event.folder
            self._slack[key] = min(self._slack[key], pair.left.record.time - first.record.time)
            self._uses[key].append((pair.left.record.time, first.record.time))
        self._newest_used = cache(self._newest_used_before)
        self.updates = cache(_updates)
        self._call_times = cache(_call_times)
        self._first_pause = cache(self._first_pause_after)

    def order(self, pair: Pair) -> Order:
        train, rollout = pair.left.event, pair.right.event
        updates = self.updates(train.folder, train.record.instance)
        count = bisect_right(updates, train.record.time)
        if count == 0:
            return "on-policy"
        # Positive when, by the clocks, the last update came after the rollout call.
        lead = updates[count - 1] - rollout.record.time
        slack = self._slack[train.folder, rollout.folder]
        skew = 0 if train.folder.process.host == rollout.folder.process.host else CLOCK_SKEW
        # This needs no clocks: the rollout had got at least this far when the trainer used it before the update.
        if rollout.record.time <= self._newest_used(train.folder, rollout.folder, updates[count - 1]):
            return "off-policy"
        if slack < -skew:
            return "in doubt"
        if lead < -skew:
            return "on-policy"
        if lead <= skew:
            return "in doubt"
        if (
            skew
            and self._first_pause(train.folder, train.record.instance, count, rollout.folder) <= rollout.record.time
        ):
            return "in doubt"
        return "off-policy"

    def _newest_used_before(self, train: Folder, rollout: Folder, update: int) -> int:
        return max((sampled for trained, sampled in self._uses[train, rollout] if trained < update), default=-1)

    def _first_pause_after(self, train: Folder, instance: int, count: int, rollout: Folder) -> float:
        """When the rollout first resumed after a pause that, on a clock far behind, could have held this update.

        Rows sampled after it would be on-policy, and leaving them out could hide a broken sync.
        """
        updates, calls = self.updates(train, instance), self._call_times(train)
        began = calls[min(bisect_left(calls, updates[count - 2] if count > 1 else 0), len(calls) - 1)]
        update, slack = updates[count - 1], self._slack[train, rollout]
        pauses = pairwise(self._call_times(rollout))
        return next((end for start, end in pauses if end - start >= update - began and end + slack >= update), math.inf)


def _updates(folder: Folder, instance: int) -> list[int]:
    updates = [event.record for event in folder.events if event.record.kind == "update"]
    if not updates:
        return updates_by_hand(folder, instance)
    # An optimizer that steps master copies holds no model's parameters; then any step may have changed this one.
    held = any(record.holds for record in updates) or any(event.record.held for event in folder.events)
    return sorted(record.time for record in updates if instance in record.holds or not held)


def updates_by_hand(folder: Folder, instance: int) -> list[int]:
    """With no optimizer, an update shows as a change of the trainer's own weights between two of its calls with grad.

    It is put as early as it can have been, so that every later rollout is judged.
    """
    calls = [event.record for event in folder.events if event.record.kind == "call"]
    trained = [record for record in calls if record.grad and record.instance == instance and record.weights]
    if any(record.held for record in trained):
        return []
    return [
        before.time + 1
        for before, after in pairwise(trained)
        if before.adapters == after.adapters and other_parameters(folder, before.weights, after.weights)
    ]


def _call_times(folder: Folder) -> list[int]:
    return sorted(event.record.time for event in folder.events if event.record.kind == "call")
