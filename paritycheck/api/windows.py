"""Judge a run window by window: the part that `compare` and `watch` share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from paritycheck.dump.reader import Dump, Folder
from paritycheck.dump.schema import VERDICTS_FILE
from paritycheck.dump.windows import Part, by_window
from paritycheck.errors import InputError
from paritycheck.result import Result
from paritycheck.result.windows import WindowVerdict
from paritycheck.run.windows import history
from paritycheck.run.windows.gather import Gathered, gather
from paritycheck.run.windows.stretches import Stretches

Judge = Callable[[Sequence[Dump]], Result]


def dropped_verdicts(roots: Iterable[Path]) -> list[WindowVerdict]:
    found: dict[int, WindowVerdict] = {}
    for path in (root / VERDICTS_FILE for root in roots):
        # The last line may be half written.
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.is_file() else (), 1):
            try:
                verdict = msgspec.json.decode(line, type=WindowVerdict)
            except msgspec.DecodeError as error:
                raise InputError(f"{path}, line {number}: damaged ({error}). Delete that line.") from None
            found[verdict.time] = verdict
    return sorted(found.values(), key=lambda verdict: verdict.time)


def idle_ranks(parts: Iterable[Part]) -> list[Part]:
    """One folder for each rank that has run no DiT. A loader's workers add many more of the same."""
    idle = (part for part in parts if part.process.window is None and part.process.world_size > 1)
    return list({(part.root, part.process.world_size, part.process.rank): part for part in idle}.values())


class Judging:
    """Takes windows in their order. It remembers the one before, and nothing that grows with the run."""

    def __init__(self, judge: Judge, dropped: Sequence[WindowVerdict]) -> None:
        self._judge, self._dropped = judge, [verdict.time for verdict in dropped]
        self._number = 0
        self._before: dict[str, history.Circumstances] = {}

    def __call__(self, window: Gathered) -> Result:
        while self._dropped and self._dropped[0] <= window.parts[0].window.opened:
            self._number += self._dropped.pop(0) < window.parts[0].window.opened
        result, now = self._result(window), history.circumstances(window, self._before)
        verdict = history.sum_up(self._number, window, result, [*history.changes(self._before, now)])
        self._number += 1
        self._before |= now
        return replace(result, windows=(verdict,))

    def _result(self, window: Gathered) -> Result:
        unjudged = Result(sides=("train", "rollout"), paths=tuple(str(dump.path) for dump in window.dumps))
        gaps = tuple(gap for dump in window.dumps for gap in dump.gaps)
        nothing = history.MISSED if window.missed else history.EMPTY
        if not (window.events("train") and window.events("rollout")):
            return replace(unjudged, doubts=gaps or (nothing,))
        try:
            result = self._judge(window.dumps)
        except InputError as error:
            return replace(unjudged, doubts=(str(error),))
        rows = result.rows
        if result.verdict == "inconclusive" and not (gaps or rows.paired or rows.unpaired_train or rows.in_doubt):
            return replace(result, doubts=(nothing, *result.doubts))
        if result.verdict == "inconclusive" and rows.unpaired_train and not (gaps or rows.paired):
            # Two dumps in which no row pairs may be of different runs. A window's two sides are of one.
            unpaired = f"none of the window's {rows.unpaired_train} trained rows has a latent that was sampled"
            return replace(result, failures=(unpaired,), doubts=())
        return result


def judge_in_windows(dumps: Sequence[Dump], judge_window: Judge, judge_whole: Callable[[], Result]) -> Result:
    """Windows come first, since they show which rows the engine's capture missed."""
    folders: dict[Part, Folder] = {
        Part(dump.path, folder.path, folder.process): folder for dump in dumps for folder in dump.folders
    }
    windowed = [part for part in folders if part.process.window]
    if not any(part.window.trains for part in windowed):
        return judge_whole()
    stretches = Stretches(folders.__getitem__)
    stretches.add((part for part in windowed if not part.window.trains), lambda part: True)
    verdicts = dropped_verdicts(dump.path for dump in dumps)
    judging, idle = Judging(judge_window, verdicts), idle_ranks(folders)
    for group in by_window(part for part in windowed if part.window.trains):
        window = gather(group, stretches, folders.__getitem__, idle, {dump.path: [] for dump in dumps})
        verdicts += judging(window).windows
        stretches.leave_behind(window.used)
    ordered = sorted({verdict.time: verdict for verdict in verdicts}.values(), key=lambda verdict: verdict.number)
    return history.with_history(judge_whole(), ordered, stretches.went_on_alone)
