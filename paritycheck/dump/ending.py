"""Record how a captured command ended, and read what that says of its dump."""

import contextlib
import glob
import os
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from paritycheck.dump import schema
from paritycheck.dump.contents import RECORD_NAME
from paritycheck.dump.living import living
from paritycheck.dump.loss import read_loss
from paritycheck.dump.opened import Dump, Folder
from paritycheck.dump.schema import DROPPING, Ending, Process
from paritycheck.files import write_whole

How = Literal[
    "finished",
    # It is gone and could not say how, as a worker of Ray or of a pool cannot.
    "unseen",
    # The budget ended its capture.
    "capped",
    # By Ctrl-C, SIGTERM or `timeout`.
    "stopped",
    # It would have said how it ended, and did not. On another host it may still be running.
    "killed",
    "running",
    # It raised, or it or its command exited with a code other than 0.
    "failed",
    # `paritycheck dump` itself did not see the end.
    "vanished",
]


@dataclass(frozen=True)
class TrainerEnd:
    """How one of a trainer's processes ended, by all that the dump shows."""

    process: Process
    how: How
    # Of the command under `paritycheck dump`.
    code: int | None
    # It had begun to train towards an update that it did not take.
    inside_round: bool
    took_update: bool

    @property
    def cuts_short(self) -> bool:
        """Whether what was captured cannot stand for the run."""
        if self.how == "unseen":
            return self.inside_round
        if self.how == "stopped":
            return self.inside_round and not self.took_update
        return self.how in ("killed", "running", "failed", "vanished")


def write_ending(out: Path, code: int | None, interrupted: bool = False) -> None:
    """Once before the command starts, with no code, and once after it has ended."""
    host, pid = socket.gethostname(), os.getpid()
    folders = [
        path.name
        for path in out.glob("process-*")
        if path.suffix != DROPPING and any(map(RECORD_NAME.fullmatch, glob.iglob("*", root_dir=path)))
    ]
    marks = {path.name for path in out.glob(f"run-*{schema.INCOMPLETE}")} - {schema.PAIRED_MARKER}
    files = tuple(sorted(marks | {path.name for path in out.glob(schema.METRICS_FILE)}))
    ending = Ending(host=host, pid=pid, code=code, interrupted=interrupted, folders=tuple(sorted(folders)), files=files)
    # On a full disk the first one stays, and says that the end was not seen.
    with contextlib.suppress(OSError):
        write_whole(out / schema.ending_file(ending), msgspec.json.encode(ending))


def outcome(ending: Ending) -> Literal["finished", "running", "stopped", "failed", "vanished"]:
    if ending.code is None:
        return "running" if ending.host == socket.gethostname() and psutil.pid_exists(ending.pid) else "vanished"
    if ending.code == 0:
        return "finished"
    return "stopped" if ending.interrupted or ending.code in schema.ON_PURPOSE else "failed"


def trainer_ends(dump: Dump) -> list[TrainerEnd]:
    """An engine that ended early can only leave rows without a partner, and engines are often ended with SIGKILL."""
    processes: dict[object, list[Folder]] = defaultdict(list)
    for folder in dump.folders:
        processes[folder.process.host, folder.process.pid, folder.process.started].append(folder)
    return [_end(dump, folders) for folders in processes.values() if any(map(_trains, folders))]


def _trains(folder: Folder) -> bool:
    records = (event.record for event in folder.events if event.record.kind == "call")
    return any(record.grad or record.held or record.side == "train" for record in records)


def _end(dump: Dump, folders: Sequence[Folder]) -> TrainerEnd:
    last = max(folders, key=lambda folder: folder.process.window.opened if folder.process.window else 0)
    names, home = {folder.path.name for folder in folders}, last.path.resolve().parent
    # An ending lists its folders only once its command has ended.
    own = [each for each in dump.endings if each.code is None and (home / schema.ending_file(each)).exists()]
    own += (each for each in dump.endings if not names.isdisjoint(each.folders))
    ending = min(own, key=lambda ending: outcome(ending) == "finished", default=None)
    how = _how(last, ending)
    records = [event.record for folder in folders for event in folder.events]
    stepped = any(record.kind == "update" for record in records)
    # A loop with no optimizer shows its updates as new weights.
    versions = {(record.instance, record.weights) for record in records if record.kind == "call" and record.grad}
    took_update = stepped or len(versions) > len({instance for instance, _ in versions})
    has_optimizer = stepped or any(record.held for record in records)
    # Without an optimizer a last round cannot be told from a part of one, so only an early end counts.
    judged = how == "stopped" or (how == "unseen" and has_optimizer)
    inside_round = judged and schema.CLOSED_FILE not in last.files and _awaits_update(last, stepped, has_optimizer)
    return TrainerEnd(last.process, how, ending.code if ending else None, inside_round, took_update)


def _how(last: Folder, ending: Ending | None) -> How:
    process, command = last.process, ending and outcome(ending)
    if command == "failed" or command == "vanished":
        return command
    if last.capped:
        return "capped"
    if command == "stopped" or process.exit == "interrupted":
        return "stopped"
    # `--stop-after` ends a trainer once its last window is closed, and the trainer may take that for an error.
    if command == "finished" and schema.CLOSED_FILE in last.files and process.exit != "clean":
        return "unseen"
    if process.exit is not None:
        return "finished" if process.exit == "clean" else "failed"
    if ending and command == "finished":
        # No shell stands between `paritycheck dump` and its own child, or the processes of a recipe.
        is_child = (ending.host, ending.pid) == (process.host, process.parent_pid)
        if is_child or (last.path.resolve().parent / schema.RECIPE_FILE).exists():
            return "finished"
    elif command == "running":
        return "running"
    elif alive := living(process):
        # A program that compares its own dump has done all that it wants judged.
        return "finished" if alive.pid == os.getpid() else "running"
    return "killed" if process.reports_exit else "unseen"


def _awaits_update(folder: Folder, stepped: bool, has_optimizer: bool) -> bool:
    records = [event.record for event in folder.events]
    done = max((record.seq for record in records if record.kind == "update"), default=-1)
    waiting = {record.seq for record in records if record.kind == "call" and record.grad and record.seq > done}
    if not waiting:
        return False
    loss = read_loss(folder)
    # A step at a rate of zero is no update, and it ends a round all the same.
    done = max((update.seq for update in loss.updates), default=0)
    waiting = {seq for seq in waiting if seq >= done}
    if loss.backwards and (stepped or not has_optimizer):
        # An evaluation may have run with grad on, and no backward pass.
        return any(not waiting.isdisjoint(backward.calls) for backward in loss.backwards)
    return bool(waiting) and has_optimizer
