"""Which capture this process has, and the rule that a fault in it never reaches the user's run."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from paritycheck.dump import schema
from paritycheck.hooks.boot.interrupts import raise_if_from_handler
from paritycheck.hooks.capture.capture import LOSS, STEPS, Capture, Evidence
from paritycheck.private import error_line

P = ParamSpec("P")
T = TypeVar("T")

_capture: Capture | None = None


def activate(capture: Capture | None) -> None:
    """Close the capture that there is, and put this one in its place."""
    global _capture
    closing, _capture = _capture, capture
    if closing is not None:
        closing.close()


def active() -> Capture | None:
    """The capture, whether or not it is still recording."""
    return _capture


def current() -> Capture | None:
    """The capture, unless there is none or it has stopped. A forked child gets its own folder on first use."""
    if _capture is not None and _capture.needs_folder:
        _capture.open_folder()
    return None if _capture is None or _capture.stopped else _capture


def _leave_parents_folder() -> None:
    if _capture is not None:
        _capture.needs_folder = True


os.register_at_fork(after_in_child=_leave_parents_folder)


def fail(reason: str | Exception, evidence: Evidence | None = None) -> None:
    """Mark the dump incomplete, and stop recording `evidence`. Without one, or without a disk, stop capturing."""
    if isinstance(reason, Exception):
        raise_if_from_handler(reason)
    if isinstance(reason, OSError):
        reason, evidence = f"the dump could not be written: {error_line(reason)}", None
    elif isinstance(reason, Exception):
        reason = f"a fault in the recorder: {error_line(reason)}"
    if (capture := current()) and evidence:
        capture.lose(evidence, reason)
    elif capture:
        capture.stop(schema.INCOMPLETE, reason)


def guarded(function: Callable[P, T], evidence: Evidence | None = None) -> Callable[P, T | None]:
    """For the recorder's own work: a fault in it goes to `fail`, and the function returns None."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            fail(error, evidence)
            return None

    return run


def guards_steps(function: Callable[P, T]) -> Callable[P, T | None]:
    return guarded(function, STEPS)


def guards_loss(function: Callable[P, T]) -> Callable[P, T | None]:
    return guarded(function, LOSS)


def note(text: str) -> None:
    """Leave a line in the dump for reports to show. A line is kept once; without a capture nothing happens."""
    if capture := current():
        try:
            capture.add_line(schema.NOTES_FILE, text)
        except OSError as error:
            raise_if_from_handler(error)
