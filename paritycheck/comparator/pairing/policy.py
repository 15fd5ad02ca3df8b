"""Which train rows count toward the verdict: those of the policy, before the next optimizer step."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Literal

from paritycheck.comparator.pairing.rows import Pair
from paritycheck.dump.reader import Event, Folder

# How far apart two hosts' clocks are trusted to be, in nanoseconds.
CLOCK_SKEW = 2_000_000_000

Order = Literal["on-policy", "off-policy", "in doubt"]


def policy_calls(calls: Iterable[Event]) -> set[Event]:
    """Calls of a model that is called with grad or held by an optimizer, with the adapters that it trains."""
    by_instance: dict[tuple[Folder, int], list[Event]] = defaultdict(list)
    for call in calls:
        by_instance[call.folder, call.record.instance].append(call)
    policy: set[Event] = set()
    for events in by_instance.values():
        adapted = [event for event in events if event.record.adapters != ()]
        if trained := {event.record.adapters for event in adapted if event.record.grad}:
            policy.update(event for event in adapted if event.record.adapters in trained)
        elif any(event.record.held for event in events):
            policy.update(adapted)
    return policy


class Timeline:
    """Tells whether an optimizer step lies between a rollout call and the train call that replays it."""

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
        self._updates = cache(_updates)
        self._call_times = cache(_call_times)
        self._first_pause = cache(self._first_pause_after)

    def order(self, pair: Pair) -> Order:
        train, rollout = pair.left.event, pair.right.event
        updates = self._updates(train.folder, train.record.instance)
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
        updates, calls = self._updates(train, instance), self._call_times(train)
        began = calls[min(bisect_left(calls, updates[count - 2] if count > 1 else 0), len(calls) - 1)]
        update, slack = updates[count - 1], self._slack[train, rollout]
        pauses = pairwise(self._call_times(rollout))
        return next((end for start, end in pauses if end - start >= update - began and end + slack >= update), math.inf)


def _updates(folder: Folder, instance: int) -> list[int]:
    updates = [event.record for event in folder.events if event.record.kind == "update"]
    # An optimizer that steps master copies holds no model's parameters; then any step may have changed this one.
    held = any(record.holds for record in updates) or any(event.record.held for event in folder.events)
    return sorted(record.time for record in updates if instance in record.holds or not held)


def _call_times(folder: Folder) -> list[int]:
    return sorted(event.record.time for event in folder.events if event.record.kind == "call")
