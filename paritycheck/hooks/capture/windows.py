"""Decide when a window begins and ends. Each has a folder of its own, to be read, judged and deleted alone."""

import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from paritycheck.dump.fingerprints import key_fraction
from paritycheck.dump.schema import Window
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.capture.rounds import Rounds


class Windows:
    def __init__(self, settings: Settings, every: int) -> None:
        self._settings, self._every = settings, every
        self.rounds = Rounds(every)
        self.is_open = True
        self.opened = 0
        # A step is tied to the calls since the step before, and a tap to the last one.
        self.recent_calls_kept = self.last_call_kept = self.calls_followed = False
        # The last update of each optimizer.
        self._updates: dict[object, Mapping[str, Any]] = {}

    def admit(self, keys: list[int], fraction: float) -> bool:
        """Whether the call that is about to run has rows to keep."""
        kept = self.is_open and any(key_fraction(key) < fraction and key not in self.rounds.replayed for key in keys)
        self.recent_calls_kept = kept or (self.recent_calls_kept and not self.calls_followed)
        self.last_call_kept, self.calls_followed = kept, False
        return kept

    def is_in(self, window: Window | None) -> bool:
        """Whether the process is still in this window, or still in the pause after it."""
        return window is not None and self.rounds.window == (window.first if self.is_open else None)

    def leave(self) -> None:
        self.is_open = self.recent_calls_kept = False

    def opening(self) -> Window | None:
        """The window that begins now, if one does."""
        rounds, keep = self.rounds, self._settings.keep
        if (first := rounds.window) is None or (rounds.trains and self.opened == self._settings.stop_after):
            return None
        self.opened += 1
        return Window(
            every=self._every, first=first, opened=time.time_ns(), unit=rounds.unit, trains=rounds.trains, keep=keep
        )

    def enter(self) -> list[Mapping[str, Any]]:
        """Returns the updates to record again, which say which of the window's first rows are off-policy."""
        self.is_open = True
        return sorted(self._updates.values(), key=lambda fields: fields["time"])

    def wrote(self, fields: Mapping[str, Any], window: Window | None) -> Window | None:
        """Take in a record. Returns the window anew if the record has changed what is known of it."""
        rounds = self.rounds
        rounds.wrote(fields)
        if fields["kind"] == "update":
            self._updates[fields["holds"]] = fields
        # Until its first update, a trainer that is apart from its engine does not know what it will count.
        unit = "updates" if fields["kind"] == "update" and rounds.unit == "versions" else rounds.unit
        if window and (window.unit, window.trains) != (unit, rounds.trains):
            return replace(window, unit=unit, trains=rounds.trains)
        return None
