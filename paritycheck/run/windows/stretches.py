"""Find the engine's folders that hold a trainer's window. The two sides cut their work at different places."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.opened import Event, Folder
from paritycheck.dump.windows import Part, by_window
from paritycheck.run.clocks import Clocks
from paritycheck.run.ranks import merge_engine_ranks

Load = Callable[[Part], Folder]


def calls_of(folders: Iterable[Folder]) -> list[Event]:
    return [event for folder in folders for event in folder.events if event.record.kind == "call"]


def sampled_keys(events: Sequence[Event]) -> set[int]:
    """The keys of whole latents, also where ranks each hold a part."""
    calls = (event for event in merge_engine_ranks(events) if event.record.kind == "call")
    return {key for call in calls for key in row_keys(call.sketches)}


@dataclass(eq=False)
class Stretch:
    """The folders of an engine's ranks for one of its windows."""

    parts: list[Part]
    closed: bool
    keys: set[int]
    # When its last call ended, on its own clock.
    until: int
    used: bool = False

    @property
    def opened(self) -> int:
        return self.parts[0].window.opened

    @property
    def host(self) -> str:
        return self.parts[0].process.host


class Stretches:
    """It holds only keys, and only of the stretches that the trainer has not yet left behind."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self.clocks = Clocks()
        self._all: dict[Stretch, None] = {}
        self._by_key: dict[int, list[Stretch]] = defaultdict(list)
        # On each host, when the oldest stretch that the last paired window used was opened.
        self._reached: dict[str, int] = {}

    def add(self, parts: Iterable[Part], is_closed: Callable[[Part], bool]) -> list[Part]:
        """Returns the folders that need not be given again. One that is still open is read anew each time."""
        for stretch in [each for each in self._all if not each.closed]:
            self._forget(stretch)
        done = []
        for group in by_window(parts):
            closed = all(map(is_closed, group))
            group.sort(key=lambda part: part.process.rank)
            folders = [*map(self._load, group)]
            self.clocks.known |= {folder.process.host: folder.clock for folder in folders if folder.clock}
            calls = calls_of(folders)
            own = (call for call in calls if call.folder.process.host == group[0].process.host)
            until = max((call.record.time - call.folder.shift for call in own), default=0)
            stretch = Stretch(group, closed, sampled_keys(calls), until)
            self._all[stretch] = None
            for key in stretch.keys:
                self._by_key[key].append(stretch)
            done += group * closed
        return done

    def _forget(self, stretch: Stretch) -> None:
        del self._all[stretch]
        for key in stretch.keys:
            self._by_key[key].remove(stretch)
            if not self._by_key[key]:
                del self._by_key[key]

    def _shifts(self, until: int) -> dict[str, int]:
        """From each host's clock to the trainer's. Of a host not yet placed, only the first stretch has begun."""
        firsts: dict[str, int] = {}
        for each in self._all:
            firsts[each.host] = min(each.opened, firsts.get(each.host, each.opened))
        known = self.clocks.known
        return {host: known[host].shift if host in known else until - opened for host, opened in firsts.items()}

    def holding(self, keys: set[int], until: int) -> list[Stretch]:
        """Those with these latents. Time only chooses among several that have the same one, as under a fixed seed."""
        shifts = self._shifts(until)
        found = {self._by_key[key][0]: None for key in keys if len(self._by_key.get(key, ())) == 1}
        for key in keys:
            if (holders := self._by_key.get(key)) and not any(key in stretch.keys for stretch in found):
                begun = [each for each in holders if each.opened + shifts[each.host] <= until]
                first = min(holders, key=lambda each: each.opened + shifts[each.host])
                found[max(begun, key=lambda each: each.opened + shifts[each.host], default=first)] = None
        return list(found)

    def running_at(self, since: int, until: int) -> list[Stretch]:
        """Each engine's latest. It has the partner of a row whose latent a fault has changed."""
        shifts = self._shifts(until)
        latest = {each.parts[0].owner: each for each in self._all if each.opened + shifts[each.host] <= until}
        return [each for each in latest.values() if each.until + shifts[each.host] >= since or not each.closed]

    def sampled_for(self, since: int, until: int) -> list[Stretch]:
        """For a trainer that noises its samples afresh: each engine's last two before its window, and those within."""
        shifts = self._shifts(until)
        earlier: dict[object, list[Stretch]] = defaultdict(list)
        within: list[Stretch] = []
        for each in sorted(self._all, key=lambda each: each.opened):
            if (opened := each.opened + shifts[each.host]) <= until:
                (earlier[each.parts[0].owner] if opened < since else within).append(each)
        return [*(each for own in earlier.values() for each in own[-2:]), *within]

    def leave_behind(self, used: Sequence[Stretch]) -> list[Stretch]:
        """Forget, and return, what had ended on its host before all that the last two paired windows used."""
        reached: dict[str, int] = {}
        for stretch in used:
            stretch.used = True
            reached[stretch.host] = min(stretch.opened, reached.get(stretch.host, stretch.opened))
        limits = {host: min(opened, self._reached.get(host, 0)) for host, opened in reached.items()}
        self._reached |= reached
        behind = [each for each in self._all if each.closed and each.until < limits.get(each.host, 0)]
        for stretch in behind:
            self._forget(stretch)
        return behind

    @property
    def went_on_alone(self) -> bool:
        """Whether the engine captured a whole stretch after the last one that was trained."""
        shifts = self._shifts(0)
        last = max((each.opened + shifts[each.host] for each in self._all if each.used), default=-math.inf)
        return any(each.keys and each.opened + shifts[each.host] > last for each in self._all)
