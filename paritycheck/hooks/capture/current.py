"""Which sink this process has, and the rule that an observer's fault never reaches the user's run."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from paritycheck.dump import schema
from paritycheck.hooks.boot.interrupts import raise_if_from_handler
from paritycheck.hooks.capture.sink import LOSS, STEPS, UPDATES, Evidence, Sink
from paritycheck.private import error_line

P = ParamSpec("P")
T = TypeVar("T")

_sink: Sink | None = None


def activate(sink: Sink | None) -> None:
    """Close the sink that there is, and put this one in its place."""
    global _sink
    closing, _sink = _sink, sink
    if closing is not None:
        closing.close()


def active() -> Sink | None:
    """The sink, whether or not it is still recording."""
    return _sink


def current() -> Sink | None:
    """The sink, unless there is none or it has stopped. A forked child gets its own folder on first use."""
    if _sink is not None and _sink.needs_folder:
        _sink.open_folder()
    return None if _sink is None or _sink.stopped else _sink


def _leave_parents_folder() -> None:
    if _sink is not None:
        _sink.needs_folder = True


os.register_at_fork(after_in_child=_leave_parents_folder)


def fail(reason: str | Exception, evidence: Evidence | None = None) -> None:
    """Mark the dump incomplete, and stop recording `evidence`. Without one, or without a disk, stop capturing."""
    if isinstance(reason, Exception):
        raise_if_from_handler(reason)
    if isinstance(reason, OSError):
        reason, evidence = f"the dump could not be written: {error_line(reason)}", None
    elif isinstance(reason, Exception):
        reason = f"a fault in the recorder: {error_line(reason)}"
    if (sink := current()) and evidence:
        sink.lose(evidence, reason)
    elif sink:
        sink.stop(schema.INCOMPLETE, reason)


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


def guards_updates(function: Callable[P, T]) -> Callable[P, T | None]:
    return guarded(function, UPDATES)


def note(text: str) -> None:
    """Leave a line in the dump for reports to show. A line is kept once; without a capture nothing happens."""
    if sink := current():
        try:
            sink.add_line(schema.NOTES_FILE, text)
        except OSError as error:
            raise_if_from_handler(error)
