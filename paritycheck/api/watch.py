"""`watch`, for the command line and Python callers."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
from typing_extensions import Unpack

from paritycheck.api.request import Request, resolve
from paritycheck.dump.contents import is_dump
from paritycheck.dump.ending import outcome
from paritycheck.dump.opened import Folder, Table
from paritycheck.dump.reader import marked_gaps, open_folder
from paritycheck.dump.schema import PAIRED_MARKER, VERDICTS_FILE
from paritycheck.dump.windows import Part, Survey, by_window, drop
from paritycheck.errors import InputError
from paritycheck.evaluate import WindowJudge
from paritycheck.policy import Options, PathLike
from paritycheck.result import Result
from paritycheck.result.windows import WindowVerdict
from paritycheck.run.windows.cut import dropped_verdicts, idle_ranks
from paritycheck.run.windows.gather import Gathered, gather
from paritycheck.run.windows.stretches import Stretch, Stretches
from paritycheck.standards.check import Target

POLL_SECONDS = 0.5
# `watch` is often started together with the `dump` that makes its folder.
PATIENCE_SECONDS = 10
_MOST_LAYOUTS = 256


def watch(
    *paths: PathLike,
    follow: bool = True,
    standard: PathLike | None = None,
    **options: Unpack[Options],
) -> Iterator[Result]:
    """Yield a result for each window of a capture under `--every`, as it completes, until the run has ended.

    `paths` are a dump with both sides, or one for each. Without `follow`, it stops at the first window that is not
    complete. A result's `numbers` is a flat dict for wandb or TensorBoard. The other options are those of `compare`.
    Under `--keep`, a window may be deleted once its result has been taken.
    """
    if not paths:
        raise InputError("Nothing to watch. Give the folder of `paritycheck dump --every N`.")
    deadline = time.monotonic() + PATIENCE_SECONDS * follow
    while not all(is_dump(Path(path)) for path in paths) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    request = resolve(paths, options, standard=standard)
    if request.subject != "dumps":
        raise InputError(f"{paths[0]}: holds no dump. Give the folder of `paritycheck dump --every N`.")
    if request.target and request.target.standard.portable is None:
        raise InputError(f"{standard}: it holds only metrics, and a window has none. Record a standard from a dump.")
    return _Watcher(request).results(follow)


def _for_a_window(target: Target | None) -> Target | None:
    """A window is a part of a run, so a standard's digests, metrics and numbers of rows do not apply to it."""
    if target is None or target.standard.portable is None:
        return None
    part = msgspec.structs.replace(target.standard.portable, rows=0, tensors=0)
    return replace(target, standard=msgspec.structs.replace(target.standard, portable=part), portable=True)


class _Watcher:
    def __init__(self, request: Request) -> None:
        self._roots = request.paths
        self._survey, self._stretches, self._keeper = Survey(request.paths), Stretches(self._load), _Keeper()
        self._judging = WindowJudge(request.policy, _for_a_window(request.target), dropped_verdicts(request.paths))
        self._idle: list[Part] = []
        self._tables: dict[str, Table] = {}
        # The latest folder of each trainer's process that may still be running.
        self._trainers: dict[object, Part] = {}
        self._trained_in: set[Path] = set()

    def results(self, follow: bool) -> Iterator[Result]:
        while True:
            began = time.monotonic()
            parts = self._look()
            # Known before any record is read, so that nothing can be written between the two.
            over = self._is_over()
            if over:
                parts = self._look()
            waiting = yield from self._complete_windows(parts, over)
            if over or not follow:
                return
            # A window that waits for the engine's files is read again at each try.
            time.sleep(max(POLL_SECONDS, 5 * (time.monotonic() - began) * waiting))

    def _load(self, part: Part) -> Folder:
        """The comparator keeps what it works out for each layout, so windows share theirs."""
        if len(self._tables) > _MOST_LAYOUTS:
            self._tables.clear()
        return open_folder(part.path, self._tables)

    def _look(self) -> list[Part]:
        parts = self._survey.parts()
        for part in parts:
            if part.process.window is None:
                if part.process.device:
                    self._refuse_if_captured(part)
                if self._survey.has_ended(part):
                    self._survey.taken.add(str(part.path))
        self._idle = idle_ranks((*self._idle, *parts))
        windowed = sorted((part for part in parts if part.process.window), key=lambda part: part.window.opened)
        self._trainers |= {part.owner: part for part in windowed if part.window.trains}
        return windowed

    def _refuse_if_captured(self, part: Part) -> None:
        if any(event.record.kind == "call" for event in self._load(part).events):
            raise InputError(
                f"{part.root}: it was captured without --every, so it has no windows. "
                "Use `paritycheck compare`, or capture again with --every N."
            )

    def _is_over(self) -> bool:
        """An engine may serve on after the training has ended, so only the trainers' commands count."""
        survey = self._survey
        self._trained_in.update(part.root for part in self._trainers.values())
        self._trainers = {owner: part for owner, part in self._trainers.items() if not survey.has_ended(part)}
        outcomes = [[*map(outcome, survey.endings[root])] for root in self._trained_in or self._roots]
        if self._trainers or any("running" in each for each in outcomes):
            return False
        return bool(self._trained_in) or all(outcomes)

    def _complete_windows(self, parts: Sequence[Part], over: bool) -> Generator[Result, None, bool]:
        """Returns whether a window is waiting for files that may still be on their way."""
        survey = self._survey
        groups = [g for g in by_window(p for p in parts if p.window.trains) if over or all(map(survey.is_closed, g))]
        if not groups:
            return False
        # A trainer's first folder looks like an engine's until its first call with grad.
        done = self._stretches.add((part for part in parts if not part.window.trains), survey.is_closed)
        survey.taken.update(str(part.path) for part in done)
        markers = [marker for marker in survey.markers if marker.name != PAIRED_MARKER]
        gaps = {root: marked_gaps(each for each in markers if root in each.parents) for root in self._roots}
        for group in groups:
            window = gather(group, self._stretches, self._load, self._idle, gaps)
            if group is groups[-1] and not over and self._may_be_arriving(window):
                return True
            result = self._judging(window)
            survey.taken.update(str(part.path) for part in group)
            yield result
            for part in self._keeper.after(window, result.windows[0], self._stretches.leave_behind(window.used)):
                drop(part)
                survey.taken.discard(str(part.path))
        return False

    def _may_be_arriving(self, window: Gathered) -> bool:
        """Folders from other hosts may be copied in at any pace. They get the length of one more window."""
        size = window.parts[0].process.world_size
        ranks = {part.process.rank for part in (*window.parts, *self._idle) if part.process.world_size == size}
        unfinished = any(folder.gaps for dump in window.dumps for folder in dump.folders)
        return bool(window.lacking) or unfinished or len(ranks) < size


class _Keeper:
    """`--keep`: which folders are no longer needed."""

    def __init__(self) -> None:
        self._passed: deque[tuple[WindowVerdict, list[Part], list[Stretch]]] = deque()
        # The engine's stretches that the trainer has left behind, and the folders of those that a failure rests on.
        self._behind: list[Stretch] = []
        self._evidence: set[Path] = set()

    def after(self, window: Gathered, verdict: WindowVerdict, behind: Sequence[Stretch]) -> Iterator[Part]:
        keep = window.parts[0].window.keep
        if keep is None:
            return
        if verdict.passed or verdict.outcome == "empty":
            self._passed.append((verdict, window.parts, window.stretches))
        else:
            self._evidence.update(part.path for stretch in window.stretches for part in stretch.parts)
        while len(self._passed) > keep:
            old, parts, _ = self._passed.popleft()
            # The folder that is watched may only hold the dumps, or links to their folders.
            for home in {parts[0].root.resolve(), *(part.path.resolve().parent for part in parts)}:
                with open(home / VERDICTS_FILE, "ab") as file:
                    file.write(msgspec.json.encode(replace(old, dropped=True)) + b"\n")
            yield from parts
        needed = {part.path for *_, stretches in self._passed for stretch in stretches for part in stretch.parts}
        spare, self._behind = [*self._behind, *behind], []
        for stretch in spare:
            paths = {part.path for part in stretch.parts}
            if paths & self._evidence:
                self._evidence -= paths
            elif paths & needed:
                self._behind.append(stretch)
            else:
                yield from stretch.parts
