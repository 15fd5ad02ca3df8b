"""Run the captured command as a shell would: on our terminal, with our open files, hearing each signal once."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

from paritycheck.commands.console import say
from paritycheck.commands.started import GRACE_SECONDS, Started, end

# A hang-up is not among these: a trainer is often detached just so that it outlives the terminal.
_STOPPING = (signal.SIGINT, signal.SIGTERM)
_ENDING = (*_STOPPING, signal.SIGQUIT, signal.SIGHUP)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.2
# How long a detached process gets to import torch, before which no dump shows it.
_STARTING_SECONDS = 60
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
    command: Sequence[str], variables: Mapping[str, str], started: Started, done: Callable[[], bool] | None = None
) -> tuple[int, bool]:
    """The command's exit code as a shell gives it, and whether a signal told us to end it.

    It is ended, with the code 0, once `done` comes true. Then, and on Ctrl-C or SIGTERM, so is what it detached.
    """
    heard: list[int] = []
    # What is ignored, as under nohup, stays ignored in the command.
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda number, frame: heard.append(number)) for number in numbers}
    try:
        with _witness() as went_to_group:
            child = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)
            code, ctrl_c = _follow(child, heard, went_to_group, done)
        if code == 0 and done is not None:
            code = None if _follow_detached(started, heard, done) else 0
        ending = code is None or any(number in _STOPPING for number in heard)
        if code is None:
            _end(child)
        if ending and (ended := started.end(ctrl_c)):
            say(f"Ended what the command had detached: {', '.join(map(str, ended))}.")
        for line in started.left(ending):
            say(line)
        if code is None:
            return 0, False
        return 128 - code if code < 0 else code, any(number in _ENDING for number in heard)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _follow(
    child: "subprocess.Popen[bytes]",
    heard: list[int],
    went_to_group: Callable[[int], bool],
    done: Callable[[], bool] | None,
) -> tuple[int | None, bool]:
    """The command's code, or None once `done` comes true; and whether our whole group has had a SIGINT."""
    passed_on, ctrl_c = 0, False
    while True:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
        for number in heard[passed_on:]:
            passed_on += 1
            to_group = went_to_group(number)
            ctrl_c |= to_group and number == signal.SIGINT
            if child.returncode is None and not (to_group and os.getpgid(child.pid) == os.getpgrp()):
                child.send_signal(number)
        if child.returncode is not None or (done is not None and done()):
            return child.returncode, ctrl_c


def _follow_detached(started: Started, heard: list[int], done: Callable[[], bool]) -> bool:
    """A launcher may return while the trainer goes on. Returns whether `done` came true."""
    began, said = time.monotonic(), False
    while not any(number in _ENDING for number in heard):
        if done():
            return True
        if not started.goes_on(starting=time.monotonic() < began + _STARTING_SECONDS):
            break
        if not said:
            say("The command has returned, and what it started goes on. Waiting for its windows; Ctrl-C ends it.")
            said = True
        time.sleep(_POLL_SECONDS)
    return False


def _end(child: "subprocess.Popen[bytes]") -> None:
    """The command gets SIGTERM first, so that a launcher can end its own workers. Then so does what it left behind."""
    if child.returncode is not None:
        return
    descendants = psutil.Process(child.pid).children(recursive=True)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    end(descendants)
    child.kill()
    child.wait()
