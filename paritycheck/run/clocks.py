"""Put the records of several hosts on one clock, from what the hosts did and never from what their clocks say.

Only spans of time within one host are used, so no offset between two clocks can change the outcome. A trainer's ranks
take each update together. An engine's work is put as late as it can have been, while each trajectory ends before it is
trained, and none is sampled while the trainer works towards an update.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np

from paritycheck.dump.opened import Clock, Event, Folder
from paritycheck.run.ranks import merge_engine_ranks, merge_sequence_ranks
from paritycheck.run.rows import DumpRow, rows_of
from paritycheck.run.samplers import trains
from paritycheck.run.timesteps import level_of
from paritycheck.run.updates import update_times

# An engine that still overlaps its trainer after this many moves does not take turns with it.
_MOST_MOVES = 256
_SPANS_KEPT = 4096

# A beginning and an end, in nanoseconds.
Span = tuple[int, int]


@dataclass
class _Work:
    """What one host did, on its own clock."""

    folders: list[Folder] = field(default_factory=list)
    # Each trajectory, with the keys of its latents.
    sampled: list[tuple[Span, set[int]]] = field(default_factory=list)
    # When each latent was first trained.
    trained: dict[int, int] = field(default_factory=dict)
    # From the first call with grad to the update that follows it.
    training: list[Span] = field(default_factory=list)
    # When each update was taken, by the size of the job and the update's number.
    updates: dict[tuple[int, int], int] = field(default_factory=dict)
    ranks: set[tuple[int, int]] = field(default_factory=set)

    @property
    def span(self) -> Span:
        times = [event.record.time - folder.shift for folder in self.folders for event in folder.events]
        return min(times), max(times)


class Clocks:
    """It remembers each host's clock, so that a window builds on what the earlier ones have shown."""

    def __init__(self) -> None:
        self.known: dict[str, Clock] = {}
        # The latest spans of training. A window may begin amid the updates on one rollout.
        self._training: list[Span] = []

    def align(self, folders: Iterable[Folder]) -> None:
        folders = [folder for folder in folders if folder.events]
        if all(folder.clock for folder in folders):
            self.known |= {folder.process.host: folder.clock for folder in folders if folder.clock}
            return
        hosts = {folder.process.host for folder in folders}
        if len(hosts | self.known.keys()) == 1:
            self.known = dict.fromkeys(hosts, Clock())
        else:
            self._place(_work_of(folders))
        for folder in folders:
            folder.set_clock(self.known[folder.process.host])

    def _place(self, work: dict[str, _Work]) -> None:
        """The trainer's first rank keeps its clock. Every other host follows from those that are placed before it."""
        waiting = sorted(work, key=lambda host: (min(work[host].ranks, default=(math.inf,))[-1], host))
        settled = [host for host in waiting if host in self.known and work[host].ranks] or waiting[:1]
        placed = [(work[host], self.known.setdefault(host, Clock())) for host in settled]
        waiting = [host for host in waiting if host not in settled]
        samplers = Counter(key for own in work.values() for key in set().union(*(keys for _, keys in own.sampled)))
        # Samples that share their starting noise may have gone to several hosts, and either may be the one trained.
        shared = {key for key, count in samplers.items() if count > 1}
        earlier = _Work(training=self._training), Clock()
        while waiting:
            linked = ((host, _link(work[host], [*placed, earlier], shared, self.known.get(host))) for host in waiting)
            host, clock = next((each for each in linked if each[1]), (waiting[0], None))
            self.known[host] = clock or self.known.get(host) or _guess(work[host], placed)
            placed.append((work[host], self.known[host]))
            waiting.remove(host)
        self._training = sorted({*_training_of([*placed, earlier])})[-_SPANS_KEPT:]


_Placed = Sequence[tuple[_Work, Clock]]


def _training_of(placed: _Placed) -> list[Span]:
    return [(start + clock.shift, end + clock.shift) for work, clock in placed for start, end in work.training]


def _link(own: _Work, placed: _Placed, shared: set[int], before: Clock | None) -> Clock | None:
    for other, clock in placed:
        if own.ranks.isdisjoint(other.ranks) and (both := own.updates.keys() & other.updates.keys()):
            return Clock(clock.shift + median_low(other.updates[key] - own.updates[key] for key in both))
    trained: dict[int, int] = {}
    for other, clock in placed:
        for key, time in other.trained.items():
            trained[key] = min(time + clock.shift, trained.get(key, time + clock.shift))
    if found := _before_training(own, trained, _training_of(placed), shared, before):
        return found
    # A trainer that was resumed on another host may have its engine in common with the first.
    for other, clock in placed:
        if found := _before_training(other, own.trained, own.training, shared, None):
            return Clock(clock.shift - found.shift, found.leeway)
    return None


def _before_training(
    engine: _Work, trained: dict[int, int], training: Sequence[Span], shared: set[int], before: Clock | None
) -> Clock | None:
    used = [(span, keys & trained.keys()) for span, keys in engine.sampled if not trained.keys().isdisjoint(keys)]
    if not used:
        return None
    ends: dict[int, int] = {}
    for (_, end), keys in used:
        ends |= {key: min(end, ends.get(key, end)) for key in keys}
    latest = min(trained[key] - ends[key] - 1 for key in ends.keys() - shared or ends)
    latest = min(latest, before.shift + before.leeway) if before else latest
    shift = _taking_turns([span for span, _ in used], training, min(latest, before.shift) if before else latest)
    return Clock(shift, latest - shift, max(end for (_, end), _ in used) + shift)


def _taking_turns(sampling: Sequence[Span], training: Sequence[Span], latest: int) -> int:
    """The largest shift, up to `latest`, at which no span of sampling meets a span of training."""
    merged: list[list[int]] = []
    for start, end in sorted(training):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(end, merged[-1][1])
        else:
            merged.append([start, end])
    (starts, ends), (began, ended) = np.array(sampling).T, np.array(merged).T
    for _ in range(_MOST_MOVES):
        meets = np.minimum(np.searchsorted(ended, starts + latest), len(ended) - 1)
        overlaps = (ends + latest - began[meets])[ended[meets] >= starts + latest]
        if overlaps.max(initial=-1) < 0:
            return latest
        latest -= int(overlaps.max()) + 1
    return min(latest, int(began[0] - ends.max()) - 1)


def _guess(own: _Work, placed: _Placed) -> Clock:
    """Nothing ties this host to the others. It begins with them, or as their only engine it ends before they begin."""
    first = min(other.span[0] + clock.shift for other, clock in placed)
    alone = not own.ranks and not any(other.sampled for other, _ in placed)
    return Clock(first - own.span[alone] - 1)


def _work_of(folders: Sequence[Folder]) -> dict[str, _Work]:
    work: dict[str, _Work] = defaultdict(_Work)
    sampling, training = [], []
    for folder in folders:
        own, process, is_trainer = work[folder.process.host], folder.process, trains(folder)
        own.folders.append(folder)
        calls = [event for event in folder.events if event.record.kind == "call" and not event.record.warm_up]
        sampling += [call for call in calls if (call.record.side or ("train" if is_trainer else "rollout")) != "train"]
        learning = [call for call in calls if call.record.grad] or [c for c in calls if c.record.side == "train"]
        training += learning
        own.training += [(start - folder.shift, end - folder.shift) for start, end in _towards_updates(learning)]
        if learning:
            own.ranks.add((process.world_size, process.rank))
            updates = [event.record for event in folder.events if event.record.kind == "update"]
            # Until the first update, the first call with grad is what the ranks do together.
            for record in updates or [learning[0].record]:
                own.updates.setdefault((process.world_size, record.optimizer_steps), record.time - folder.shift)
    sampling = merge_engine_ranks(sampling)
    for row in rows_of(merge_sequence_ranks(training, sampling)):
        trained, time = work[row.event.folder.process.host].trained, row.record.time - row.event.folder.shift
        trained[row.key] = min(time, trained.get(row.key, time))
    for rows in _trajectories(sampling):
        folder = rows[0].event.folder
        span = rows[0].record.time - folder.shift, rows[-1].record.time - folder.shift
        work[folder.process.host].sampled.append((span, {row.key for row in rows}))
    return dict(work)


def _towards_updates(calls: Sequence[Event]) -> Iterator[Span]:
    """`calls` are one folder's."""
    updates = sorted(
        {time for model in {c.record.instance for c in calls} for time in update_times(calls[0].folder, model)}
    )
    rounds: dict[int, list[int]] = defaultdict(list)
    for call in calls:
        rounds[bisect_right(updates, call.record.time)].append(call.record.time)
    for count, times in rounds.items():
        yield min(times), updates[count] if count < len(updates) else max(times)


def _trajectories(calls: Sequence[Event]) -> Iterator[list[DumpRow]]:
    """The rows of each request, or else of each run of calls down the timesteps."""
    timesteps: dict[tuple[int, ...], float | None] = {}
    rows: list[DumpRow] = []
    before: float | None = None
    for call in calls:
        if not (own := rows_of([call])):
            continue
        if (key := own[0].timestep()) not in timesteps:
            timesteps[key] = level_of(own[0])
        now, request = timesteps[key], call.record.request
        if rows:
            last = rows[-1]
            falls = now is not None and before is not None and (now < before or own[-1].key == last.key)
            goes_on = falls if request is None else request == last.record.request
            if not (goes_on and call.folder is last.event.folder and call.record.weights == last.record.weights):
                yield rows
                rows = []
        rows += own
        before = now
    if rows:
        yield rows
