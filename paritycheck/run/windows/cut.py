"""Cut a whole dump into its windows."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from paritycheck.dump.opened import Dump, Folder
from paritycheck.dump.schema import VERDICTS_FILE
from paritycheck.dump.windows import Part, by_window
from paritycheck.errors import InputError
from paritycheck.result.windows import WindowVerdict
from paritycheck.run.windows.gather import Gathered, gather
from paritycheck.run.windows.stretches import Stretches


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


class Cut:
    """Iterate over it for the windows, in their order. A dump that was captured without `--every` has none."""

    def __init__(self, dumps: Sequence[Dump]) -> None:
        self._dumps = dumps
        self._folders: dict[Part, Folder] = {
            Part(dump.path, folder.path, folder.process): folder for dump in dumps for folder in dump.folders
        }
        self._stretches = Stretches(self._folders.__getitem__)

    def __iter__(self) -> Iterator[Gathered]:
        windowed = [part for part in self._folders if part.process.window]
        trained, idle = [part for part in windowed if part.window.trains], idle_ranks(self._folders)
        self._stretches.add((part for part in windowed if trained and not part.window.trains), lambda part: True)
        for group in by_window(trained):
            gaps: dict[Path, list[str]] = {dump.path: [] for dump in self._dumps}
            yield (window := gather(group, self._stretches, self._folders.__getitem__, idle, gaps))
            self._stretches.leave_behind(window.used)

    @property
    def engine_went_on(self) -> bool:
        """Whether the engine captured a whole stretch after the last one that was trained."""
        return self._stretches.went_on_alone
