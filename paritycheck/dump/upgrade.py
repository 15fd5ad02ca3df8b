"""Open dumps of earlier formats as today's. No other code knows of them.

Format 1 was written by the first two releases, and the second added fields to it. Format 2 is the second release's,
under `--values sample` or `--every`.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from paritycheck.dump import schema
from paritycheck.dump.schema import Layout, Process, Record

_LOSS_NAME = re.compile(r"loss-(\d{8,})-[0-9a-f]{16}\.json")
# Earlier releases stored an error's own text in these sentences. The groups are what is kept.
_STORED_ERRORS = (
    re.compile(r"(a fault in the recorder: \w+)\(.*?( at \S+:\d+)?$"),
    re.compile(
        r"(could not be written: \[Errno -?\d+\] [A-Z][a-z /-]*(?=:|$)|could not be written(?=: (?![A-Z]\w* at ))).*()"
    ),
    re.compile(r"((?:^|could not be captured \()[A-Za-z_]\w*): .*?(\)?)$"),
    re.compile(r"(Triton did not work on \S+ \(\w+)\(.*(\)\.)$"),
)


class _Process(Struct):
    # The second release wrote it. That one counts its records, and records the loss.
    counted: bool = False


class _LossEntry(Struct):
    type: str
    calls: tuple[int, ...] = ()
    seq: int = 0


def _read(path: Path, kind: Any) -> Any:
    """None for a file that is missing or damaged. The reader reports damage when it needs the file."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.stat().st_size <= schema.MAX_JSON_BYTES:
            return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


def is_old(process: Process) -> bool:
    return process.format < schema.FORMAT_VERSION


def process(folder: Path, stored: Process) -> Process:
    """`paritycheck dump` wrote an ending wherever it wrote the command."""
    if is_old(stored) and (folder.resolve().parent / schema.COMMAND_FILE).exists():
        return replace(stored, endings=(schema.ENDINGS,))
    return stored


def layout(stored: Layout) -> Layout:
    """The first release told sglang by the DiT's module alone."""
    is_call = all(slot.role != "step" for slot in stored.slots)
    if is_call and stored.model.startswith("sglang.") and "engine" not in stored.flags:
        return replace(stored, flags=stored.flags | {"engine": "sglang"})
    return stored


def without_error_text(sentence: str) -> str:
    """A reason or a note that an earlier release stored, less the text of the error that it quotes."""
    for pattern in _STORED_ERRORS:
        sentence = pattern.sub(lambda found: found[1] + (found[2] or ""), sentence)
    return sentence


def expected_files(folder: Path, stored: Process) -> tuple[str, ...]:
    """The files by which a folder knows of its others."""
    if not is_old(stored):
        return schema.COUNT_FILE, schema.FILES_FILE
    return (schema.COUNT_FILE,) * (_read(folder / schema.PROCESS_FILE, _Process) or _Process()).counted


def lost_files(folder: Path, stored: Process, names: Sequence[str], records: Sequence[Record]) -> Iterator[str]:
    """An old folder has no list of its files. These are the missing ones that its records and its numbering show."""
    if not is_old(stored):
        return
    weights = {schema.weights_file(record.weights) for record in records if record.weights}
    yield from sorted(weights.difference(names))
    loss = {int(match[1]): match[0] for match in map(_LOSS_NAME.fullmatch, names) if match}
    # The numbers go on from one window to the next.
    first = min(loss, default=0) if stored.window else 0
    if len(loss) < max(loss, default=-1) + 1 - first or _last_loss_is_lost(folder, stored, loss, records):
        yield "loss-*.json"


def _last_loss_is_lost(folder: Path, stored: Process, loss: dict[int, str], records: Sequence[Record]) -> bool:
    """An update of the DiT left a file, unless a row filter, the budget or a compiled optimizer was in the way."""
    kept_all = stored.row_fraction == 1 and (folder / (schema.STATUS_STEM + schema.WHOLE)).exists()
    entries = (_read(folder / name, _LossEntry) for name in loss.values())
    # A compiled optimizer left a note in place of its files.
    noted = (folder / schema.NOTES_FILE).exists() and not any(each and each.type == "update" for each in entries)
    if not kept_all or noted:
        return False
    if loss:
        last = _read(folder / loss[max(loss)], _LossEntry)
        covered = max((last.seq, *last.calls)) if last else len(records)
    else:
        command = _read(folder.resolve().parent / schema.COMMAND_FILE, list[str]) or ["--no-loss"]
        covered = len(records) if "--no-loss" in command else -1
    trained = next((record.seq for record in records if record.grad and record.seq >= covered), len(records))
    return any(record.kind == "update" and record.holds and record.seq > trained for record in records)
