"""A process's capture: its settings, its folder and budget, what it watches, and every hook that it has set."""

import atexit
import contextlib
import dataclasses
import inspect
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from msgspec.structs import replace

from paritycheck.dump import schema
from paritycheck.dump.budget import Budget
from paritycheck.dump.engines import ENGINES_FILE
from paritycheck.dump.writer import Writer
from paritycheck.hooks.boot.imports import ImportWatcher
from paritycheck.hooks.boot.interrupts import raise_if_from_handler
from paritycheck.hooks.boot.settings import Settings, encode
from paritycheck.hooks.boot.variable import abandon, warn
from paritycheck.hooks.capture.places import caller
from paritycheck.hooks.capture.process import describe, device_name, libraries, place_in_job
from paritycheck.hooks.capture.sample import Sample
from paritycheck.hooks.capture.windows import Windows
from paritycheck.private import error_line

if TYPE_CHECKING:
    from paritycheck.hooks.engines.protocol import Engine
    from paritycheck.hooks.frameworks.taps import Taps
    from paritycheck.hooks.loss.watch import LossWatch
    from paritycheck.hooks.model.instances import Instance
    from paritycheck.hooks.model.weights import Facts
    from paritycheck.hooks.recorder.call import Opened
    from paritycheck.hooks.recorder.modules import Wrappers
    from paritycheck.hooks.tensors.forms import Form

_ABSENT = object()
# What can be missing while calls are still recorded. Without calls or updates, nothing later could be judged.
Evidence = Literal["the steps", "the loss and its gradients"]
STEPS: Evidence = "the steps"
LOSS: Evidence = "the loss and its gradients"


class Capture:
    def __init__(self, settings: Settings, imports: ImportWatcher) -> None:
        self.settings = settings
        self.imports = imports
        # What `close` runs, last in first out, to take the hooks away.
        self.undo = contextlib.ExitStack()
        self.undo.callback(imports.close)
        self.engines: tuple[Engine, ...] = ()
        self.instances: MutableMapping[Any, Instance] = weakref.WeakKeyDictionary()
        self.instance_numbers = itertools.count()
        self.opened: Opened
        self.wrappers: Wrappers
        self._followers: list[Callable[[], None]] = []
        self.taps: Taps
        self.loss: LossWatch | None = None
        # The state of torch's default generators when the last call ended.
        self.generators: list[bytes] | None = None
        self.forms: dict[object, Form] = {}
        self.weight_facts: dict[tuple[str, torch.dtype], Facts] = {}
        # A forked child keeps all of the above, and needs a folder of its own.
        self.needs_folder = True
        self.stopped = False
        self.windows: Windows | None = None
        atexit.register(self._end_windows)
        self.undo.callback(atexit.unregister, self._end_windows)
        self.undo.callback(self._end_windows)

    def open_folder(self) -> None:
        self.needs_folder = self.stopped = False
        self.lock = threading.RLock()
        self.optimizer_steps = 0
        self._lines: dict[str, str] = {}
        # Why each observer that has failed did so.
        self.lost: dict[Evidence, str] = {}
        self.windows = None if self.settings.every is None else Windows(self, self.settings.every)
        try:
            self.process = describe(self.settings)
            self.begin_folder()
            self.budget = Budget(Path(self.settings.out), self.process.host, self.settings.budget)
        except OSError as error:
            raise_if_from_handler(error)
            self.stopped = True
            abandon(error_line(error), encode(self.settings))

    def begin_folder(self) -> None:
        """A folder needs no other: it has its own layouts, weights and values."""
        self.writer = Writer(Path(self.settings.out), self.process)
        self.sample = Sample(self.writer, self.settings.budget // 4)
        # Layout ids by what they were made from, so that a layout is encoded once.
        self.layouts: dict[object, str] = {}
        self._charged = 0
        for text, name in self._lines.items():
            # An engine's folder without calls would read as an engine whose DiT was never seen.
            if name != ENGINES_FILE:
                self.writer.add_line(name, text)
        for reason in self.lost.values():
            self.writer.end(schema.INCOMPLETE, reason)

    def patch(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute of a class or module until the capture is closed."""
        self.undo.callback(_restore, owner, name, value, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def hook(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Wrap a function, and later whatever the program puts in its place.

        A replacement may call what it replaced, so `wrap` must make wrappers that can run inside each other.
        """
        ours: weakref.WeakSet[Any] = weakref.WeakSet()

        def follow() -> None:
            # A replacement that is no plain function is bound in another way than its wrapper would be.
            function = inspect.getattr_static(owner, name, None)
            if inspect.isfunction(function) and function not in ours:
                ours.add(wrapper := wrap(function))
                self.patch(owner, name, wrapper)

        follow()
        self.on_follow(follow)

    def on_follow(self, follower: Callable[[], None]) -> None:
        self._followers.append(follower)

    def follow(self) -> None:
        """Wrap again the hook points that have been replaced."""
        with self.lock:
            for follower in self._followers:
                follower()

    def close(self) -> None:
        """Stop without marking the dump, and take the hooks away."""
        self.stopped = True
        self.undo.close()

    def _end_windows(self) -> None:
        if not (self.needs_folder or self.windows is None):
            self.windows.end()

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
            if self.windows:
                self.windows.wrote(fields)
            self.writer.record(schema.Record(seq=self.writer.seq, **fields), *arrays)
            self.budget.spend(self.writer.bytes_written - self._charged)
            self._charged = self.writer.bytes_written

    def update(self, holds: tuple[int, ...]) -> None:
        """Count an optimizer's step, and record it unless it falls between windows."""
        self.optimizer_steps += 1
        self.write(kind="update", side=self.settings.side, holds=holds)
        if self.windows and (holds or not any(instance.optimizers for instance in list(self.instances.values()))):
            self.windows.rounds.update()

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


def _restore(owner: Any, name: str, ours: object, before: object) -> None:
    """A hook that something else has since wrapped stays where it is, and passes everything through."""
    if vars(owner).get(name) is not ours:
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)
