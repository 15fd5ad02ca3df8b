"""Find the running process that wrote a folder. Its id alone will not do, since the system gives ids out again."""

import socket
from pathlib import Path

import psutil

from paritycheck.dump.schema import Process


def born(pid: int) -> float | None:
    """When the process began, as the kernel counts it. Linux counts ticks, which no change of the clock moves."""
    try:
        if psutil.LINUX:
            return float(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        return psutil.Process(pid).create_time()
    except (psutil.Error, OSError):
        return None


def living(process: Process) -> psutil.Process | None:
    """None if it has ended, or ran on another host."""
    if process.host != socket.gethostname() or process.pid <= 0:
        return None
    try:
        found = psutil.Process(process.pid)
        if found.status() == psutil.STATUS_ZOMBIE:
            return None
        # Of a dump that does not say when the process began, the id is all that is known.
        return found if process.born is None or born(found.pid) == process.born else None
    except (psutil.Error, OverflowError):
        return None
