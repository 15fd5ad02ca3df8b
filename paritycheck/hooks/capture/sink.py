"""Where a process's observers write: its folders, its budget, and the marks that say what is missing from them."""

import atexit
import contextlib
import dataclasses
import os
import threading
import time
from pathlib import Path
from typing import Any, Literal

import torch
from msgspec.structs import replace

from paritycheck.dump import schema
from paritycheck.dump.budget import Budget
from paritycheck.dump.engines import ENGINES_FILE
from paritycheck.dump.writer import Writer
from paritycheck.hooks.boot.interrupts import raise_if_from_handler
from paritycheck.hooks.boot.settings import Settings, encode
from paritycheck.hooks.boot.variable import abandon, warn
from paritycheck.hooks.capture.places import caller
from paritycheck.hooks.capture.process import describe, device_name, libraries, place_in_job
from paritycheck.hooks.capture.sample import MOST_LATENTS, Sample
from paritycheck.hooks.capture.windows import Windows
from paritycheck.private import error_line

# What can be missing while calls are still recorded. Without calls, nothing later could be judged.
Evidence = Literal["the steps", "the loss and its gradients", "the updates"]
STEPS: Evidence = "the steps"
LOSS: Evidence = "the loss and its gradients"
UPDATES: Evidence = "the updates"


class Sink:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # What `close` runs, last in first out.
        self.on_close = contextlib.ExitStack()
        # How tensors of each shape are cut into rows, kept for `hooks.tensors`.
        self.forms: dict[object, Any] = {}
        # A forked child keeps its parent's observers, and needs a folder of its own.
        self.needs_folder = True
        self.stopped = False
        self.windows: Windows | None = None
        atexit.register(self.end_windows)
        self.on_close.callback(atexit.unregister, self.end_windows)
        self.on_close.callback(self.end_windows)

    def open_folder(self) -> None:
        self.needs_folder = self.stopped = False
        self.lock = threading.RLock()
        self.optimizer_steps = 0
        self._lines: dict[str, str] = {}
        # Why each observer that has failed did so.
        self.lost: dict[Evidence, str] = {}
        self.windows = None if self.settings.every is None else Windows(self.settings, self.settings.every)
        try:
            self.process = describe(self.settings)
            self._begin_folder()
            self.budget = Budget(Path(self.settings.out), self.process.host, self.settings.budget, self.settings.side)
        except OSError as error:
            raise_if_from_handler(error)
            self.stopped = True
            abandon(error_line(error), encode(self.settings))

    def _begin_folder(self) -> None:
        """A folder needs no other process's: it has its own layouts and values."""
        self.writer = Writer(Path(self.settings.out), self.process)
        self.sample = Sample(self.writer, MOST_LATENTS[self.settings.values])
        # Layout ids by what they were made from, so that a layout is encoded once.
        self.layouts: dict[object, str] = {}
        self._charged = 0
        for text, name in self._lines.items():
            # An engine's folder without calls would read as an engine whose DiT was never seen.
            if name != ENGINES_FILE:
                self.writer.add_line(name, text)
        for reason in self.lost.values():
            self.writer.end(schema.INCOMPLETE, reason)

    def close(self) -> None:
        """Stop without marking the dump."""
        self.stopped = True
        self.on_close.close()

    def end_windows(self) -> None:
        """The process is ending, or its capture is. On another host, nothing else would show it."""
        if not self.needs_folder and self.windows and self.windows.opened:
            with contextlib.suppress(OSError):
                (self.writer.path / schema.ENDED_FILE).touch()

    def turn_window(self, windows: Windows, row_fraction: float) -> None:
        """Move to the folder of the window that the process has reached, or to none between windows."""
        window = self.process.window
        if windows.is_in(window):
            return
        if window and windows.is_open:
            windows.leave()
            self.writer.close()
        if (opening := windows.opening()) is None:
            return
        self.describe(window=opening, row_fraction=row_fraction)
        # The process's first folder serves its first window.
        if window:
            self._begin_folder()
            for fields in windows.enter():
                self.write(**fields)

    def settle(self, device: torch.device, row_fraction: float) -> None:
        """Complete process.json at the first call, when ranks have met and libraries are loaded."""
        if self.process.device:
            return
        rank, world_size, job = place_in_job()
        self.describe(
            rank=rank,
            world_size=world_size,
            job=job,
            libraries=self.process.libraries | libraries(device),
            device=device_name(device),
            row_fraction=row_fraction,
        )

    def describe(self, **facts: Any) -> None:
        self.process = replace(self.process, **facts)
        if self._has_folder:
            self.writer.describe(self.process)

    def add_taps(self, taps: tuple[str, ...]) -> None:
        self.settings = dataclasses.replace(self.settings, taps=tuple(dict.fromkeys((*self.settings.taps, *taps))))
        if taps and not (self.stopped or self.needs_folder):
            self.describe(taps=self.settings.taps)

    def add_line(self, name: str, text: str) -> None:
        if text not in self._lines:
            self._lines[text] = name
            if self._has_folder:
                self.writer.add_line(name, text)

    @property
    def _has_folder(self) -> bool:
        return self.windows is None or self.windows.is_open

    def write(self, *arrays: Any, **fields: Any) -> None:
        """Write a record with these fields, and with the digests, sketches and values given."""
        with self.lock:
            if self.stopped or not self._has_folder:
                return
            fields = {"time": time.time_ns(), "optimizer_steps": self.optimizer_steps, "place": caller()} | fields
            if self.windows and (window := self.windows.wrote(fields, self.process.window)):
                self.describe(window=window)
            self.writer.record(schema.Record(seq=self.writer.seq, **fields), *arrays)
            self.budget.spend(self.writer.bytes_written - self._charged)
            self._charged = self.writer.bytes_written

    def write_update(self, holds: tuple[int, ...]) -> None:
        """Count an optimizer's step, and record it unless it falls between windows."""
        self.optimizer_steps += 1
        self.write(kind="update", side=self.settings.side, holds=holds)

    @property
    def recording(self) -> bool:
        """False once stopped, and after calls that `--every` has left out."""
        return not self.stopped and (self.windows is None or self.windows.recent_calls_kept)

    def has_budget(self) -> bool:
        """Ask before an event is recorded: a capture is capped only when something is really left out."""
        if self.budget.spent and self._has_folder:
            self.stop(schema.CAPPED, f"the budget of {self.settings.budget} bytes is spent; raise it with --budget")
        return not self.stopped

    def has_room(self) -> bool:
        """Ask before recording what follows calls, such as a step."""
        if self.windows:
            self.windows.calls_followed = True
        return STEPS not in self.lost and self.recording and self.has_budget()

    def lose(self, evidence: Evidence, reason: str) -> None:
        """End one observer's part. The folder is marked, and so is each later one, and the other observers go on."""
        if evidence in self.lost:
            return
        self.lost[evidence] = reason = f"{evidence} could no longer be recorded: {reason}"
        try:
            if self._has_folder:
                self.writer.end(schema.INCOMPLETE, reason)
        except OSError:
            self.stop(schema.INCOMPLETE, reason)
        else:
            warn(f"in process {os.getpid()}, {reason}")

    def stop(self, suffix: str, reason: str) -> None:
        if self.stopped:
            return
        self.stopped = True
        try:
            self.writer.end(schema.INCOMPLETE if self.lost else suffix, reason)
        except OSError:
            abandon(reason, encode(self.settings))
        else:
            warn(f"capture has stopped in process {os.getpid()}: {reason}")
