"""Open a dump, check its files, and find what it lacks."""

import glob
import itertools
import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from paritycheck.dump import schema, upgrade
from paritycheck.dump.contents import RECORD_NAME, Contents, contents_of
from paritycheck.dump.fingerprints import DIGEST, SKETCH_SIZE, digest, record_check
from paritycheck.dump.opened import NO_TABLE, Dump, Event, Folder, Table
from paritycheck.dump.redact import redacted_layout, redacted_process
from paritycheck.dump.schema import Ending, Layout, Process, Record
from paritycheck.dump.small_files import damaged, decode, read_lines, read_small
from paritycheck.dump.tensor_file import Pool, open_file
from paritycheck.dump.upgrade import without_error_text
from paritycheck.errors import InputError, too_new
from paritycheck.progress import Progress, no_progress

_NOT_STARTED = "a process could not start its capture"


def open_dump(path: Path, progress: Progress = no_progress) -> Dump:
    contents = contents_of(path)
    if not contents.is_dump:
        cause = "holds no dump" if path.exists() else "no such folder"
        raise InputError(f"{path}: {cause}. Give the folder that `paritycheck dump` wrote.")
    total, done = sum(map(_records_expected, contents.process_folders)), itertools.count(1)
    tables: dict[str, Table] = {}
    folders, gaps = [], [*contents.unreadable, *marked_gaps(contents.markers)]
    for folder_path in contents.process_folders:
        try:
            folder = open_folder(folder_path, tables, lambda: progress("reading", min(next(done), total), total))
        except (InputError, OSError):
            # `watch` may be dropping old windows.
            if folder_path.exists():
                raise
        else:
            folders.append(folder)
            gaps += folder.gaps
    endings, lost = _endings(contents, folders)
    for file, ending in zip(contents.endings, endings, strict=False):
        lost += (f"the file {name}" for name in ending.files if not os.path.exists(file.parent / name))
    lost += (f"the folder {name}" for name in _lost_folders(contents, folders, endings))
    gaps += (f"{path}: {what}, which the run wrote, is missing" for what in lost)
    return Dump(path, folders, gaps, endings)


def _endings(contents: Contents, folders: list[Folder]) -> tuple[list[Ending], list[str]]:
    """Those that the dump has, and those that it lacks. A folder that was linked in has its own where it really is."""
    found, lost = [*map(read_ending, contents.endings)], []
    for wanted, home in sorted({(name, f.path.resolve().parent) for f in folders for name in f.process.endings}):
        if not any(fnmatchcase(path.name, wanted) for path in contents.endings):
            beside = [home / name for name in os.listdir(home) if fnmatchcase(name, wanted)]
            own = {folder.path.name for folder in folders}
            for ending in map(read_ending, beside):
                found.append(msgspec.structs.replace(ending, folders=tuple(own.intersection(ending.folders))))
            lost += [] if beside else [f"the file {wanted}"]
    return found, lost


def _lost_folders(contents: Contents, folders: list[Folder], endings: list[Ending]) -> list[str]:
    # A run that is still going may have made a folder since the dump was listed, and `watch` may have dropped one.
    named = {name for roster in contents.rosters for name in _listed(roster) if not _is_there(roster.parent / name)}
    named.update(name for ending in endings for name in ending.folders)
    dropped = {*contents.dropped, *(path.with_name(schema.DROPPED_FILE) for path in contents.rosters)}
    named -= {name for names in dropped for name in read_lines(names)}
    return sorted(named - {folder.path.name for folder in folders})


def _is_there(folder: Path) -> bool:
    return os.path.exists(folder / schema.PROCESS_FILE)


def _listed(path: Path) -> list[str]:
    """A list of names that may be growing, and whose last line may be half written."""
    lines = read_small(path).decode(errors="replace").split("\n")[:-1] if path.exists() else []
    deleted = {line.removeprefix(schema.DELETED) for line in lines if line.startswith(schema.DELETED)}
    return [line for line in lines if line.removeprefix(schema.DELETED) not in deleted]


def marked_gaps(markers: Iterable[Path]) -> list[str]:
    reasons = {marker: without_error_text(" ".join(read_lines(marker))) for marker in markers}
    return [
        f"{marker}: {reason or _NOT_STARTED}"
        for marker, reason in reasons.items()
        if reason or marker.suffix == schema.INCOMPLETE
    ]


def open_folder(path: Path, tables: dict[str, Table], on_record: Callable[[], None] = lambda: None) -> Folder:
    """`tables` holds the layouts that are read already, by their ids."""
    # The count and the list come first: a process that is still running adds to them only after the file is there.
    count, listed, folder = _count(path), _listed(path / schema.FILES_FILE), Folder(path, read_process(path))
    pool = Pool()
    for name in sorted(os.listdir(path)):
        if RECORD_NAME.fullmatch(name):
            folder.events.append(_read_event(folder, path / name, tables, pool))
            on_record()
        else:
            folder.files.append(name)
    folder.gaps = _gaps(folder, count, listed)
    return folder


def read_ending(path: Path) -> Ending:
    return decode(path, read_small(path), Ending)


def _records_expected(folder: Path) -> int:
    return _count(folder) or len(glob.glob("[0-9]*.safetensors", root_dir=folder))


def _count(folder: Path) -> int | None:
    try:
        return (folder / schema.COUNT_FILE).stat().st_size
    except OSError:
        return None


def read_process(folder: Path) -> Process:
    path = folder / schema.PROCESS_FILE
    text = read_small(path)
    version = decode(path, text, dict).get("format")
    if isinstance(version, int) and version > schema.FORMAT_VERSION:
        raise too_new(path, version, schema.FORMAT_VERSION)
    process = decode(path, text, Process)
    if version not in range(1, schema.FORMAT_VERSION + 1) or process.digest != DIGEST:
        raise damaged(path, f"unknown format {version!r} or digest {process.digest!r}")
    return redacted_process(upgrade.process(folder, process))


def _read_table(path: Path, layout_id: str) -> Table:
    text = read_small(path)
    if f"{digest(memoryview(text)):016x}" != layout_id:
        raise damaged(path, "its content no longer matches its name")
    layout = decode(path, text, Layout)
    if any(slot.source is not None and slot.source >= index for index, slot in enumerate(layout.slots)):
        raise damaged(path, "a slot refers to a later one")
    return Table.of(redacted_layout(upgrade.layout(layout)))


def _read_event(folder: Folder, path: Path, tables: dict[str, Table], pool: Pool) -> Event:
    file = open_file(path)
    text = file.metadata.get("record", "")
    record = decode(path, text, Record)
    if path.name != schema.record_file(record.seq) or (record.layout is None) != (record.kind == "update"):
        raise damaged(path, "its record does not fit its name or its kind")
    if not {"digests", "sketches"} <= file.items.keys():
        raise damaged(path, "it has no digests")
    digests, sketches = file.read_into(pool, "digests", "sketches")
    if file.metadata.get("check") != record_check(text, digests, sketches):
        raise damaged(path, "its record or digests no longer match their checksum")
    if record.layout is not None and record.layout not in tables:
        tables[record.layout] = _read_table(folder.path / schema.layout_file(record.layout), record.layout)
    table = NO_TABLE if record.layout is None else tables[record.layout]
    rows = record.batch if record.rows is None else len(record.rows)
    if (len(digests), len(sketches)) != (rows * table.width * 8, rows * SKETCH_SIZE * 4):
        raise damaged(path, "its digests do not fit its layout")
    places = range(record.batch)
    if record.shapes and (
        {*map(len, record.shapes.values())} != {len(places)} or max(record.rows or [0]) not in places
    ):
        raise damaged(path, "its shapes do not fit its batch")
    matrix = digests.view("<u8").reshape(rows, table.width)
    return Event(folder, record, table, matrix, sketches.view("<f4").reshape(rows, SKETCH_SIZE))


def _gaps(folder: Folder, count: int | None, listed: list[str]) -> list[str]:
    gaps = []
    status = folder.path / schema.STATUS_STEM
    if not (status.with_suffix(schema.WHOLE).exists() or folder.capped):
        reason = without_error_text(" ".join(read_lines(status.with_suffix(schema.INCOMPLETE))))
        gaps.append(f"{folder.path}: the capture is incomplete ({reason or 'no reason could be saved'})")
    records = [event.record for event in folder.events]
    absent = sorted({*upgrade.expected_files(folder.path, folder.process), *listed}.difference(folder.files))
    if absent := [*absent, *upgrade.lost_files(folder.path, folder.process, folder.files, records)]:
        more = f" and {len(absent) - 1} more files" * (len(absent) > 1)
        gaps.append(f"{folder.path}: it lacks {absent[0]}{more}, which its process wrote. Copy the whole dump again")
    if lost := max(count or 0, folder.events[-1].record.seq + 1 if folder.events else 0) - len(folder.events):
        gaps.append(f"{folder.path}: {lost} of its records are missing")
    return gaps
