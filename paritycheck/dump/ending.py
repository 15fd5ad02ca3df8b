"""Record how a captured command ended, and read what that says of its dump."""

import contextlib
import glob
import os
import signal
import socket
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from paritycheck.dump.contents import RECORD_NAME
from paritycheck.dump.schema import DROPPING, Ending

# `timeout` and these signals are how people end a loop that has no end.
_ON_PURPOSE = (124, *(128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)))


def write_ending(out: Path, code: int | None, interrupted: bool = False) -> None:
    """Once before the command starts, with no code, and once after it has ended."""
    host, pid = socket.gethostname(), os.getpid()
    folders = [
        path.name
        for path in out.glob("process-*")
        if path.suffix != DROPPING and any(map(RECORD_NAME.fullmatch, glob.iglob("*", root_dir=path)))
    ]
    draft = out / "ending.partial"
    # On a full disk the first one stays, and says that the end was not seen.
    with contextlib.suppress(OSError):
        draft.write_bytes(
            msgspec.json.encode(
                Ending(host=host, pid=pid, code=code, interrupted=interrupted, folders=tuple(sorted(folders)))
            )
        )
        draft.replace(out / f"ending-{host}-{pid}.json")


def outcome(ending: Ending) -> Literal["finished", "running", "stopped", "failed", "vanished"]:
    if ending.code is None:
        return "running" if ending.host == socket.gethostname() and psutil.pid_exists(ending.pid) else "vanished"
    return (
        "finished" if ending.code == 0 else "stopped" if ending.interrupted or ending.code in _ON_PURPOSE else "failed"
    )
