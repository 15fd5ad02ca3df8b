"""Tell whether an update of the weights lies between a rollout call and the train call that replays it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from statistics import median
from typing import Literal

from paritycheck.dump.opened import Folder
from paritycheck.run.rows import Pair
from paritycheck.run.updates import update_times

# An engine has paused if it made no call for this many times its usual interval.
_PAUSE = 2

Order = Literal["on-policy", "off-policy", "in doubt"]


def leeway(one: Folder, other: Folder) -> int:
    """How far the order of two folders' records is open, in nanoseconds."""
    apart = one.process.host != other.process.host
    return apart * sum(folder.clock.leeway for folder in (one, other) if folder.clock)


class Timeline:
    """The records' times are on one clock by now: see clocks.py."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._uses: dict[tuple[Folder, Folder], list[tuple[int, int]]] = defaultdict(list)
        for pair in pairs:
            self._uses[pair.left.event.folder, pair.right.event.folder].append(
                (pair.left.record.time, pair.right.record.time)
            )
        self.updates = cache(update_times)
        self._call_times = cache(_call_times)
        self._may_follow = cache(self._may_follow_update)

    def order(self, pair: Pair) -> Order:
        train, rollout = pair.left.event, pair.right.event
        updates = self.updates(train.folder, train.record.instance)
        count = bisect_right(updates, train.record.time)
        if count == 0 or updates[count - 1] < rollout.record.time:
            return "on-policy"
        if updates[count - 1] >= rollout.record.time + leeway(train.folder, rollout.folder):
            return "off-policy"
        return "in doubt" if self._may_follow(train.folder, rollout.folder, updates[count - 1]) else "off-policy"

    def _may_follow_update(self, train: Folder, rollout: Folder, update: int) -> bool:
        """Whether the engine may have waited for this update, though it did not wait for the training before it.

        A trainer that takes samples as they arrive has such an engine, and excusing its rows could hide a broken sync.
        """
        uses, calls = self._uses[train, rollout], self._call_times(rollout)
        first = min((sampled for trained, sampled in uses if trained > update), default=0)
        last = max((sampled for trained, sampled in uses if trained < update), default=None)
        if first + leeway(train, rollout) <= update or (last is not None and first <= last):
            return False
        if last is None:
            return True
        between = calls[bisect_left(calls, last) : bisect_right(calls, first)]
        return max(_intervals(between), default=0) > _PAUSE * median(_intervals(calls) or [0])


def _intervals(times: Sequence[int]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(times)]


def _call_times(folder: Folder) -> list[int]:
    return sorted(event.record.time for event in folder.events if event.record.kind == "call")
