"""Run the captured command as a shell would: on our terminal, with our open files, hearing each signal once."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 30
# For each signal's number that it reads, it answers whether that signal, which it blocks, has come to it too.
_WITNESS = """
import os, signal, time
while asked := os.read(0, 1):
    time.sleep(0.05)
    os.write(1, b"y" if asked[0] in signal.sigpending() and signal.sigwait(asked) else b"n")
"""


@contextmanager
def _witness() -> Iterator[Callable[[int], bool]]:
    """Tells whether a signal went to our whole process group, as Ctrl-C does. A signal itself does not say."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def went_to_group(number: int) -> bool:
        assert witness.stdin and witness.stdout
        with suppress(BrokenPipeError):
            witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"y"

    with witness:
        yield went_to_group


def run_command(
    command: Sequence[str], variables: Mapping[str, str], done: Callable[[], bool] | None = None
) -> tuple[int, bool]:
    """The command's exit code as a shell gives it, and whether a signal told us to end it.

    It is ended, with the code 0, once `done` comes true.
    """
    heard: list[int] = []
    passed_on = 0
    # What is ignored, as under nohup, stays ignored in the command.
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda number, frame: heard.append(number)) for number in numbers}
    try:
        with _witness() as went_to_group:
            child = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)
            while True:
                with suppress(subprocess.TimeoutExpired):
                    code = child.wait(_POLL_SECONDS)
                    return 128 - code if code < 0 else code, any(number in _ENDING for number in heard)
                for number in heard[passed_on:]:
                    passed_on += 1
                    if not (went_to_group(number) and os.getpgid(child.pid) == os.getpgrp()):
                        child.send_signal(number)
                if done is not None and done():
                    _end(child)
                    return 0, False
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _end(child: "subprocess.Popen[bytes]") -> None:
    """The command gets SIGTERM first, so that a launcher can end its own workers. Then so does what it left behind."""
    descendants = psutil.Process(child.pid).children(recursive=True)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    for process in descendants:
        with suppress(psutil.Error):
            process.terminate()
    for process in psutil.wait_procs(descendants, _GRACE_SECONDS)[1]:
        with suppress(psutil.Error):
            process.kill()
    child.kill()
    child.wait()
