"""Write down how the process ended. A wrapper's exit code may hide it, as that of `python train.py | tee log` does."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from typing import Any, NoReturn

from msgspec.structs import replace

from paritycheck.dump.schema import ON_PURPOSE, Exit
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import Sink

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")


def _is_under_ray() -> bool:
    return "RAY_RAYLET_PID" in os.environ


def _is_worker() -> bool:
    """A worker's parent may kill it though all went well."""
    spawned = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
    return spawned or multiprocessing.parent_process() is not None or _is_under_ray()


def _exit_tells() -> bool:
    """A worker of Ray or of a pool hands its errors to its caller, so its own exit says nothing of the training."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return not _is_under_ray() and getattr(target, "__module__", None) not in _POOLS


def _exit_by(error: BaseException | None) -> Exit:
    if isinstance(error, SystemExit):
        return "clean" if not error.code else "interrupted" if error.code in ON_PURPOSE else "failed"
    return "clean" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def _uncaught() -> BaseException | None:
    """The error that ended the program. A prompt or a test runner also leaves one there, which it had caught."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    return error if trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1") else None


def install(sink: Sink, patches: Patches) -> None:
    leave, leave_now = sys.exit, os._exit
    # The last call of sys.exit, with the capture's progress by then. The program may catch it and go on.
    asked: dict[object, Exit] = {}

    def progress() -> tuple[object, int] | None:
        """None while this process has no folder."""
        writer = None if sink.needs_folder else getattr(sink, "writer", None)
        return writer and (writer.path, writer.seq)

    def describe(**facts: Any) -> None:
        # The folder may be on a full disk, or be a window that `watch` has dropped.
        if progress() is not None:
            with contextlib.suppress(OSError):
                # Between windows, the last closed folder is the one that says it.
                sink.process = replace(sink.process, **facts)
                sink.writer.describe(sink.process)

    @functools.wraps(leave)
    def noted_exit(code: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            asked.clear()
            asked[progress()] = _exit_by(SystemExit(code))
        leave(code)

    def _exit(status: int) -> NoReturn:
        try:
            if _exit_tells():
                describe(exit=_exit_by(SystemExit(status)))
        finally:
            leave_now(status)

    def at_exit() -> None:
        if _exit_tells():
            describe(exit=asked.get(progress()) or _exit_by(_uncaught()))

    def at_detach() -> None:
        atexit.unregister(at_exit)
        describe(exit=_exit_by(sys.exc_info()[1]))

    # Pickle finds a function by these two names.
    _exit.__module__, _exit.__qualname__ = "os", "_exit"
    describe(reports_exit=not _is_worker())
    patches.patch(sys, "exit", noted_exit)
    patches.patch(os, "_exit", _exit)
    atexit.register(at_exit)
    patches.undo.callback(at_detach)
