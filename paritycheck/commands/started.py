"""The processes that a captured command started. Some leave its tree, as all those under `ray start` do."""

import os
import re
import signal
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from paritycheck.dump.contents import contents_of
from paritycheck.dump.living import living
from paritycheck.dump.reader import read_process
from paritycheck.dump.schema import CLOSED_FILE, Process
from paritycheck.errors import InputError
from paritycheck.hooks.boot.variable import VARIABLE

GRACE_SECONDS = 30
_POLL_SECONDS = 0.05
# A scheduler may start a worker again in place of one that was ended.
_SWEEPS = 3


def end(processes: Iterable[psutil.Process]) -> None:
    """SIGTERM, then SIGKILL. psutil signals no process that has only inherited the id."""
    processes = list(processes)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.Error):
                stop(process)
        processes = _outlasting(processes)


def _outlasting(processes: list[psutil.Process]) -> list[psutil.Process]:
    """`psutil.wait_procs` would wait for zombies, which a container's first process may never clear away."""
    deadline = time.monotonic() + GRACE_SECONDS
    while (processes := [*filter(_runs, processes)]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return processes


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _handles_ctrl_c(process: psutil.Process) -> bool:
    """Whether a Ctrl-C at our terminal has reached a handler of this process, which may be saving a checkpoint."""
    with suppress(OSError):
        masks = dict(re.findall(r"Sig(Cgt|Blk):\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text()))
        handled = int(masks.get("Cgt", "0"), 16) & ~int(masks.get("Blk", "0"), 16)
        return os.getpgid(process.pid) == os.getpgrp() and bool(handled >> (signal.SIGINT - 1) & 1)
    return False


class Started:
    """A process is this run's if its folder has the run's token, and it is still the process that wrote the folder."""

    def __init__(self, out: Path, run: str) -> None:
        self._out, self._run = out, run
        self._read: set[str] = set()
        # `watch` may drop every folder of a process that goes on.
        self._seen: dict[tuple[str, int, int], Process] = {}
        self._trainers: set[tuple[str, int, int]] = set()

    def look(self) -> list[Process]:
        """Every process that the dump has shown so far, this run's or not."""
        for folder in contents_of(self._out, skip=self._read).process_folders:
            with suppress(InputError):
                process = read_process(folder)
                key = process.host, process.pid, process.started
                self._seen[key] = process
                if process.window and process.window.trains and process.run == self._run:
                    self._trainers.add(key)
                # A folder is described again when its first call shows that the process trains.
                if key in self._trainers or (folder / CLOSED_FILE).exists():
                    self._read.add(str(folder))
        return list(self._seen.values())

    def captured(self) -> list[psutil.Process]:
        ours = (process for process in self.look() if process.run == self._run and process.born is not None)
        return list({found.pid: found for found in map(living, ours) if found}.values())

    def goes_on(self, starting: bool) -> bool:
        """Whether windows may still come, after the command itself has returned."""
        running = self.captured()
        if self._trainers:
            return any(living(self._seen[key]) for key in self._trainers)
        return bool(running) or (starting and any(self._carriers()))

    def end(self, after_ctrl_c: bool = False) -> list[int]:
        """End the captured processes and their children, and return the ids of the former."""
        if after_ctrl_c:
            _outlasting([*filter(_handles_ctrl_c, self.captured())])
        ended: list[int] = []
        for _ in range(_SWEEPS):
            found = [process for process in self.captured() if process.pid not in ended]
            children = []
            for process in found:
                with suppress(psutil.Error):
                    children += process.children(recursive=True)
            end({*found, *children})
            ended += [process.pid for process in found]
        return ended

    def left(self, ending: bool) -> list[str]:
        """What still runs. `ending` says that the run was to end, so that other hosts' processes may not have."""
        seen, here = self.look(), socket.gethostname()
        running = {found.pid: found for found in (*map(living, seen), *self._carriers()) if found}
        names = []
        for pid, process in sorted(running.items()):
            with suppress(psutil.Error):
                if not any(parent.pid in running for parent in process.parents()):
                    below = len(process.children(recursive=True))
                    # A process may have put anything in its title, so it is named by its program's file.
                    names.append(f"{pid} ({Path(process.exe()).name}{f', and {below} below it' if below else ''})")
        lines = [f"Left running on this host: {', '.join(names)}. End them when you are done with them."] * bool(names)
        for host in sorted({process.host for process in seen} - {here}) if ending else ():
            ids = ", ".join(map(str, sorted({process.pid for process in seen if process.host == host})))
            lines.append(f"Not ended, and perhaps still running on {host}: {ids}. End them there.")
        return lines

    def _carriers(self) -> Iterator[psutil.Process]:
        """Those that inherited this run's settings, such as Ray's daemons. They are named, and never ended."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if self._run in process.environ().get(VARIABLE, ""):
                    yield process
