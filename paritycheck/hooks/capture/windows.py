"""Give each window a folder of its own, so that it can be read, judged and deleted alone."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from paritycheck.dump.fingerprints import key_fraction
from paritycheck.dump.schema import ENDED_FILE, Window
from paritycheck.hooks.capture.rounds import Rounds

if TYPE_CHECKING:
    from paritycheck.hooks.capture.capture import Capture


class Windows:
    def __init__(self, capture: "Capture", every: int) -> None:
        self._capture, self._every = capture, every
        self.rounds = Rounds(every)
        # The process's first folder serves its first window.
        self.is_open = True
        self._opened = 0
        # A step is tied to the calls since the step before, and a tap to the last one.
        self.recent_calls_kept = self.last_call_kept = self.calls_followed = False
        # The last update of each optimizer.
        self._updates: dict[object, Mapping[str, Any]] = {}

    def admit(self, keys: list[int], fraction: float) -> bool:
        """Turn to the window of the call that is about to run, and say whether it has rows to keep."""
        self._turn(fraction)
        replayed, fraction = self.rounds.replayed, self._capture.process.row_fraction
        kept = self.is_open and any(key_fraction(key) < fraction and key not in replayed for key in keys)
        self.recent_calls_kept = kept or (self.recent_calls_kept and not self.calls_followed)
        self.last_call_kept, self.calls_followed = kept, False
        return kept

    def _turn(self, fraction: float) -> None:
        capture, first = self._capture, self.rounds.window
        window = capture.process.window
        if window and first == (window.first if self.is_open else None):
            return
        # Another thread's call must end in the folder that it began in.
        if any(instance.open_calls for instance in list(capture.instances.values())):
            return
        if window and self.is_open:
            self.is_open = self.recent_calls_kept = False
            capture.writer.close()
        if first is None or (self.rounds.trains and self._opened == capture.settings.stop_after):
            return
        unit, trains, keep = self.rounds.unit, self.rounds.trains, capture.settings.keep
        opening = Window(every=self._every, first=first, opened=time.time_ns(), unit=unit, trains=trains, keep=keep)
        capture.describe(window=opening, row_fraction=fraction)
        self._opened += 1
        if window:
            capture.begin_folder()
            self.is_open = True
            # They say which of the window's first rows are off-policy.
            for fields in sorted(self._updates.values(), key=lambda fields: fields["time"]):
                capture.write(**fields)

    def wrote(self, fields: Mapping[str, Any]) -> None:
        rounds, window = self.rounds, self._capture.process.window
        rounds.wrote(fields)
        if fields["kind"] == "update":
            self._updates[fields["holds"]] = fields
        # Until its first update, a trainer that is apart from its engine does not know what it will count.
        unit = "updates" if fields["kind"] == "update" and rounds.unit == "versions" else rounds.unit
        if window and (window.unit, window.trains) != (unit, rounds.trains):
            self._capture.describe(window=replace(window, unit=unit, trains=rounds.trains))

    def end(self) -> None:
        """The process is ending, or its capture is. On another host, nothing else would show it."""
        if self._opened:
            with suppress(OSError):
                (self._capture.writer.path / ENDED_FILE).touch()
