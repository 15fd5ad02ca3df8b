"""Where windows begin, and which are complete. Each window of each process is a process folder of its own."""

import os
import shutil
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from paritycheck.dump import schema
from paritycheck.dump.budget import Budget
from paritycheck.dump.contents import contents_of
from paritycheck.dump.living import living
from paritycheck.dump.reader import read_ending, read_process
from paritycheck.dump.schema import Ending, Process, Unit, Window
from paritycheck.errors import InputError

# The rounds that are captured whole. A trainer may take four updates on a rollout, and an engine may evaluate once.
_OPENING: dict[Unit, int] = {"rollouts": 2, "updates": 5, "versions": 3}


def _third_window(unit: Unit, every: int) -> int:
    return min(_OPENING[unit], max(2, every))


def is_whole(first: int, unit: Unit) -> bool:
    """Whether the window that begins at this round keeps every row."""
    return unit == "rollouts" or first < _OPENING[unit]


def window_at(count: int, unit: Unit, every: int) -> int | None:
    """The first round of the window that this round belongs to, or None between windows."""
    if unit == "rollouts":
        return count if count < 2 or count % every == 0 else None
    third = _third_window(unit, every)
    return min(count, 1) if count < third else max(third, count // every * every)


def next_window(first: int, unit: Unit, every: int) -> int:
    """The first round of the window after the one that begins at `first`."""
    if first == 0:
        return 1
    return _third_window(unit, every) if first == 1 and unit != "rollouts" else (first // every + 1) * every


@dataclass(frozen=True, eq=False)
class Part:
    """A process folder, of which only process.json has been read."""

    root: Path
    path: Path
    process: Process

    @property
    def window(self) -> Window:
        assert self.process.window is not None
        return self.process.window

    @property
    def owner(self) -> tuple[str, int, int]:
        """Equal among the folders of one process."""
        return self.process.host, self.process.pid, self.process.started


class Survey:
    """The folders of dumps that may still be growing. A folder that has been taken is never looked at again."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._roots = list(roots)
        self.taken: set[str] = set()
        self.endings: dict[Path, list[Ending]] = {}
        # The files in which processes that have no folder say why.
        self.markers: list[Path] = []

    def parts(self) -> list[Part]:
        parts, self.markers = [], []
        for root in self._roots:
            contents = contents_of(root, skip=self.taken)
            self.endings[root] = [*map(read_ending, contents.endings)]
            self.markers += contents.markers
            for path in contents.process_folders:
                try:
                    parts.append(Part(root, path, read_process(path)))
                except InputError:
                    # Another `watch` may have dropped it just now.
                    if path.exists():
                        raise
        return parts

    def is_closed(self, part: Part) -> bool:
        return (part.path / schema.CLOSED_FILE).exists() or self.has_ended(part)

    def has_ended(self, part: Part) -> bool:
        """Whether the folder's process is known to capture no more."""
        process, status = part.process, part.path / (schema.STATUS_STEM + schema.WHOLE)
        if (part.path / schema.ENDED_FILE).exists() or not status.exists():
            return True
        if any(part.path.name in ending.folders for ending in self.endings[part.root]):
            return True
        return process.host == socket.gethostname() and living(process) is None


def by_window(parts: Iterable[Part]) -> list[list[Part]]:
    """The ranks of each window, oldest window first. A job that is resumed keeps its name, and counts from 0 again."""
    groups: list[list[Part]] = []
    latest: dict[object, list[Part]] = {}
    for part in sorted(parts, key=lambda part: part.window.opened):
        process, window = part.process, part.window
        # A trainer's hosts may know their meeting point by different names. Engines come in many jobs of one size.
        job = process.world_size if window.trains and process.world_size > 1 else process.job
        key = job, window.trains, window.first
        if key not in latest or any(other.process.rank == process.rank for other in latest[key]):
            groups.append([])
            latest[key] = groups[-1]
        latest[key].append(part)
    return groups


class WindowCount:
    """How many windows of a running command are complete: its trainer's, or its engine's if it has no trainer."""

    def __init__(self, root: Path) -> None:
        self._survey = Survey([root])
        self._complete = {True: 0, False: 0}
        self._trains = False

    def __call__(self) -> int:
        for group in by_window(part for part in self._survey.parts() if part.process.window):
            trains = group[0].window.trains
            self._trains |= trains
            if all(map(self._survey.is_closed, group)):
                self._survey.taken.update(str(part.path) for part in group)
                self._complete[trains] += 1
        return self._complete[self._trains]


def drop(part: Part) -> None:
    """Delete a folder, and give its bytes back to the budget. No reader ever sees half of it."""
    real = part.path.resolve()
    # Each dump that holds the folder, or a link to it, must know why it is gone.
    for place in {part.path.parent.resolve() / part.path.name, real}:
        with open(place.with_name(schema.DROPPED_FILE), "a", encoding="utf-8") as names:
            names.write(place.name + "\n")
    if part.path.is_symlink():
        part.path.unlink(missing_ok=True)
    doomed = real.with_name(real.name + schema.DROPPING)
    try:
        os.rename(real, doomed)
    except FileNotFoundError:
        return
    size = sum(file.stat().st_size for file in doomed.iterdir())
    shutil.rmtree(doomed)
    Budget(real.parent, part.process.host, limit=1).spend(-size, "train" if part.window.trains else "rollout")
