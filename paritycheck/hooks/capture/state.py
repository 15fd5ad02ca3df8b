"""This process's capture: its folder, its budget, and the rule that a fault in it never reaches the user's run."""

import contextlib
import functools
import os
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from msgspec.structs import replace

from paritycheck.dump import schema
from paritycheck.dump.budget import Budget
from paritycheck.dump.writer import Writer
from paritycheck.hooks.boot.settings import Capture, encode
from paritycheck.hooks.boot.startup import abandon, warn

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
T = TypeVar("T")


class State:
    def __init__(self, capture: Capture, process: schema.Process) -> None:
        self.capture = capture
        self.process = process
        self.writer = Writer(Path(capture.out), process)
        self.budget = Budget(Path(capture.out), process.host, capture.budget)
        self.lock = threading.RLock()
        self.stopped = False
        self.optimizer_steps = 0
        # Layout ids by what they were made from, so that a layout is encoded once.
        self.layouts: dict[object, str] = {}
        self._lines: set[str] = set()
        self._charged = 0

    def settle(self, device: "torch.device", row_fraction: float) -> None:
        """Complete process.json at the first call, when ranks have met and libraries are loaded."""
        from paritycheck.hooks.capture import process as process_module

        if self.process.device:
            return
        rank, world_size, job = process_module.place_in_job()
        self.process = replace(
            self.process,
            rank=rank,
            world_size=world_size,
            job=job,
            libraries=self.process.libraries | process_module.libraries(),
            device=process_module.device_name(device),
            row_fraction=row_fraction,
        )
        self.writer.describe(self.process)

    def add_line(self, name: str, text: str) -> None:
        if text not in self._lines:
            self._lines.add(text)
            self.writer.add_line(name, text)

    def write(self, *arrays: Any, **fields: Any) -> None:
        """Write a record with these fields, and with the digests, sketches and values given."""
        with self.lock:
            if self.stopped:
                return
            steps = self.optimizer_steps
            self.writer.record(
                schema.Record(seq=self.writer.seq, time=time.time_ns(), optimizer_steps=steps, **fields), *arrays
            )
            self.budget.spend(self.writer.bytes_written - self._charged)
            self._charged = self.writer.bytes_written

    def has_room(self) -> bool:
        """Ask before an event is recorded: a capture is capped only when something is really left out."""
        if self.budget.spent:
            self.stop(schema.CAPPED, f"the budget of {self.capture.budget} bytes is spent; raise it with --budget")
        return not self.stopped

    def stop(self, suffix: str, reason: str) -> None:
        if self.stopped:
            return
        self.stopped = True
        try:
            self.writer.end(suffix, reason)
        except OSError:
            abandon(reason, encode(self.capture))
        else:
            warn(f"capture has stopped in process {os.getpid()}: {reason}")


_capture: Capture | None = None
_state: State | None = None


def begin(capture: Capture) -> None:
    global _capture, _state
    _capture, _state = capture, None
    current()


def end() -> None:
    """Stop without marking the dump. The hooks stay, and pass everything through."""
    global _capture, _state
    _capture = _state = None


def capture() -> Capture | None:
    return _capture


def current() -> State | None:
    """The capture, unless there is none or it has stopped. A forked child gets its own folder on first use."""
    global _capture, _state
    if _state is None and _capture is not None:
        from paritycheck.hooks.capture.process import describe

        try:
            _state = State(_capture, describe(_capture))
        except OSError as error:
            abandon(str(error), encode(_capture))
            _capture = None
    return None if _state is None or _state.stopped else _state


def _forget_parent() -> None:
    global _state
    _state = None


os.register_at_fork(after_in_child=_forget_parent)


def fail(reason: str | Exception) -> None:
    """Stop capturing, and mark the dump incomplete."""
    if isinstance(reason, OSError):
        reason = f"the dump could not be written: {reason}"
    elif isinstance(reason, Exception):
        place = traceback.extract_tb(reason.__traceback__)[-1]
        reason = f"a fault in the recorder: {reason!r} at {Path(place.filename).name}:{place.lineno}"
    if state := current():
        state.stop(schema.INCOMPLETE, reason)


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """For the recorder's own work: a fault in it ends the capture, and the function returns None."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            fail(error)
            return None

    return run


def note(text: str) -> None:
    """Leave a line in the dump for reports to show. A line is kept once; without a capture nothing happens."""
    if state := current():
        with contextlib.suppress(OSError):
            state.add_line(schema.NOTES_FILE, text)
