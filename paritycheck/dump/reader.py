"""Open a dump: its processes, their records, and any tensor's values."""

import glob
import itertools
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from paritycheck.dump import schema, upgrade
from paritycheck.dump.contents import RECORD_NAME, Contents, contents_of
from paritycheck.dump.fingerprints import DIGEST, SKETCH_SIZE, digest, record_check
from paritycheck.dump.redact import redacted_command, redacted_layout, redacted_process
from paritycheck.dump.schema import MAX_JSON_BYTES, Ending, Layout, Process, Record, Weight
from paritycheck.dump.tensor_file import TensorFile, open_file, read_span
from paritycheck.dump.tokens import ITEM_SIZES, Tokens, is_whole, unpack
from paritycheck.dump.upgrade import without_error_text
from paritycheck.errors import InputError, too_new
from paritycheck.model.roles import Described, view_of
from paritycheck.model.view import ModelView
from paritycheck.numerics.dtypes import DTYPES
from paritycheck.progress import Progress, no_progress

T = TypeVar("T")
# A file, and the offset and the length of some bytes in it.
Place = tuple[Path | str, int, int]

_NOT_STARTED = "a process could not start its capture"
_AGAIN = "Copy the dump again, or capture a new one."


def damaged(path: Path | str, cause: str) -> InputError:
    return InputError(f"{path}: damaged: {cause}. {_AGAIN}")


def _decode(path: Path, text: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, str(error)) from None


def _read_small(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_JSON_BYTES) + 1)
    except OSError as error:
        raise damaged(path, error.strerror or "unreadable") from None
    if len(data) > MAX_JSON_BYTES:
        raise damaged(path, f"larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    return data


def _lines(path: Path) -> list[str]:
    return _read_small(path).decode(errors="replace").splitlines() if path.exists() else []


@dataclass(frozen=True, eq=False)
class Table:
    """A layout, with the column of the digest matrix that each slot reads."""

    layout: Layout
    columns: np.ndarray
    width: int
    # Tables that the comparator has made from this one.
    derived: dict[tuple, "Table"] = field(default_factory=dict)

    @staticmethod
    def of(layout: Layout) -> "Table":
        columns: list[int] = []
        width = 0
        for slot in layout.slots:
            columns.append(width if slot.source is None else columns[slot.source])
            width += slot.source is None
        return Table(layout, np.array(columns, dtype=np.intp), width)

    @cached_property
    def index(self) -> dict[str, int]:
        """The first slot of each site."""
        return {slot.site: position for position, slot in reversed(list(enumerate(self.layout.slots)))}

    @cached_property
    def view(self) -> ModelView:
        """As capture stored it, or else as the same rules give it for the recorded slots."""
        if self.layout.view is not None:
            return self.layout.view
        boundary = {slot.site: slot for slot in self.layout.slots if not slot.module}.values()
        inputs, outputs = (
            tuple(Described(slot.site, slot.dtype, slot.shape) for slot in boundary if slot.role == role)
            for role in ("input", "output")
        )
        return view_of(inputs, outputs)


@dataclass(frozen=True, slots=True)
class Stored:
    """One row at one slot, or a weight. Its digest is always there, and its values where they were kept."""

    dtype: str
    shape: tuple[int, ...]
    digest: int
    folder: "Folder"
    file: Path | None = None

    def equals(self, other: "Stored") -> bool:
        return self.digest == other.digest and self.dtype == other.dtype and self.shape == other.shape

    @property
    def kept(self) -> bool:
        """Whether its values are in the dump. They are not read."""
        return self.folder.has_value(self.digest)

    @property
    def has_tokens(self) -> bool:
        return self.folder.place_of(schema.tokens_name(self.digest)) is not None

    def tokens(self) -> Tokens | None:
        """The few tokens that a sampled row keeps in place of its values."""
        place = self.folder.place_of(schema.tokens_name(self.digest))
        if place is None or self.dtype not in ITEM_SIZES:
            return None
        data = read_span(*place)
        if not is_whole(data):
            raise damaged(place[0], f"the kept tokens of {self.digest:016x} no longer match their checksum")
        return unpack(data, DTYPES[self.dtype], math.prod(self.shape))

    def load(self) -> np.ndarray | None:
        data = self.folder.value(self.digest, self.file)
        if data is None or self.dtype not in DTYPES:
            return None
        if len(data) != math.prod(self.shape) * DTYPES[self.dtype].itemsize:
            raise damaged(self.file or self.folder.path, f"a value does not fit its shape {list(self.shape)}")
        return data.view(DTYPES[self.dtype]).reshape(self.shape)


@dataclass(eq=False, slots=True)
class Event:
    """A record with its arrays. Rows are numbered among those kept; `position` gives their place in the batch."""

    folder: "Folder"
    record: Record
    table: Table
    digests: np.ndarray
    sketches: np.ndarray
    _path: Path | None = field(default=None, init=False)

    @property
    def layout(self) -> Layout:
        return self.table.layout

    @property
    def path(self) -> Path:
        self._path = self._path or self.folder.path / schema.record_file(self.record.seq)
        return self._path

    def position(self, row: int) -> int:
        return row if self.record.rows is None else self.record.rows[row]

    def tensor(self, row: int, slot_index: int) -> Stored:
        slot = self.layout.slots[slot_index]
        value = int(self.digests[row, self.table.columns[slot_index]])
        shapes = self.record.shapes.get(slot.site)
        return Stored(slot.dtype, shapes[self.position(row)] if shapes else slot.shape, value, self.folder, self.path)

    def site(self, row: int, site: str) -> Stored | None:
        slot_index = self.table.index.get(site)
        return None if slot_index is None else self.tensor(row, slot_index)


_NO_TABLE = Table.of(Layout(model="", slots=()))


@dataclass(frozen=True)
class Clock:
    """Where a host's time lies on the trainer's clock, in nanoseconds."""

    shift: int = 0
    # How much later its work may have been, if it did not take turns with the trainer.
    leeway: int = 0
    # When it had sampled the last row that was trained. None for a host that is not known as an engine's.
    trained_until: int | None = None


@dataclass(eq=False)
class Folder:
    """One process's part of a dump."""

    path: Path
    process: Process
    events: list[Event] = field(default_factory=list)
    # The names of its other files when it was opened.
    files: list[str] = field(default_factory=list)
    # Why some of its records or files are missing.
    gaps: list[str] = field(default_factory=list)
    # How to make the values that are in no file, such as those put together from shards.
    assembled: dict[int, Callable[[], np.ndarray]] = field(default_factory=dict)
    # The calls, by `seq`, that train a rollout which the other side did not capture.
    missed: set[int] = field(default_factory=set)
    # Set once the hosts of a run are on one clock. Its records' times then have the shift added.
    clock: Clock | None = None
    _weights: dict[str, tuple[Weight, ...]] = field(default_factory=dict)
    _recent: dict[Path, TensorFile] = field(default_factory=dict)

    @property
    def shift(self) -> int:
        return self.clock.shift if self.clock else 0

    def set_clock(self, clock: Clock) -> None:
        for event in self.events if clock.shift != self.shift else ():
            event.record = msgspec.structs.replace(event.record, time=event.record.time + clock.shift - self.shift)
        self.clock = clock

    @property
    def capped(self) -> bool:
        """The byte budget ended this capture early."""
        return (self.path / (schema.STATUS_STEM + schema.CAPPED)).exists()

    @property
    def notes(self) -> list[str]:
        return [*map(without_error_text, _lines(self.path / schema.NOTES_FILE))]

    @property
    def classes(self) -> list[str]:
        return _lines(self.path / schema.CLASSES_FILE)

    def weights(self, weights_id: str | None) -> tuple[Weight, ...]:
        # A file that the folder lacks is among its gaps.
        if weights_id is None or schema.weights_file(weights_id) not in self.files:
            return ()
        if weights_id not in self._weights:
            path = self.path / schema.weights_file(weights_id)
            self._weights[weights_id] = _decode(path, open_file(path).metadata.get("weights", ""), tuple[Weight, ...])
        return self._weights[weights_id]

    def unread(self, weights_id: str | None) -> tuple[tuple[str, str], ...]:
        """The module and name of each weight that the forward had, and that capture could not read."""
        if weights_id is None or schema.weights_file(weights_id) not in self.files:
            return ()
        path = self.path / schema.weights_file(weights_id)
        return _decode(path, self._open(path).metadata.get("unread", "[]"), tuple[tuple[str, str], ...])

    def has_value(self, wanted: int) -> bool:
        return (
            wanted in self.assembled or f"{wanted:016x}" in self._places or schema.shared_file(wanted) in self._shared
        )

    def place_of(self, name: str) -> Place | None:
        """Where a sampled tensor's tokens lie."""
        return self._sampled.get(name)

    @cached_property
    def sampled_keys(self) -> set[str]:
        """The keys, in hex, of the latents whose rows keep tokens."""
        return {name.split("-")[1] for name in self.files if fnmatchcase(name, schema.SAMPLES)}

    def stored(self, weight: Weight) -> Stored:
        return Stored(weight.dtype, weight.shape, int(weight.digest, 16), self)

    def value(self, wanted: int, likely_file: Path | None) -> np.ndarray | None:
        """The bytes with this digest. A process stores each value once, in the first file that had it."""
        if wanted in self.assembled:
            return self.assembled[wanted]()
        name = f"{wanted:016x}"
        if likely_file is not None and name in (file := self._open(likely_file)).items:
            place = (file.path, *file.span(name))
        elif name in self._places:
            place = self._places[name]
        elif schema.shared_file(wanted) in self._shared:
            file = open_file(self._shared_folder / schema.shared_file(wanted))
            if name not in file.items:
                raise damaged(file.path, "it holds another weight than its name says")
            place = (file.path, *file.span(name))
        else:
            return None
        data = read_span(*place)
        if digest(data.data) != wanted:
            raise damaged(place[0], f"the stored value {name} no longer matches its digest")
        return data

    def _open(self, path: Path) -> TensorFile:
        if path not in self._recent:
            if len(self._recent) >= 4:
                del self._recent[next(iter(self._recent))]
            self._recent[path] = open_file(path)
        return self._recent[path]

    @cached_property
    def _places(self) -> dict[str, Place]:
        # macOS adds a hidden companion to each file that it copies.
        files = map(open_file, self.path.glob("[!.]*.safetensors"))
        return {name: (file.path, *file.span(name)) for file in files for name in file.items if len(name) == 16}

    @cached_property
    def _sampled(self) -> dict[str, Place]:
        files = map(open_file, self.path.glob(schema.SAMPLES))
        return {name: (file.path, *file.span(name)) for file in files for name in file.items}

    @cached_property
    def _shared_folder(self) -> Path:
        return self.path.resolve().parent / schema.WEIGHTS_FOLDER

    @cached_property
    def _shared(self) -> set[str]:
        return {*glob.glob("weight-*.safetensors", root_dir=self._shared_folder)}


@dataclass(frozen=True, eq=False)
class Dump:
    path: Path
    folders: list[Folder]
    # Why some of the run is missing from the dump; empty for a whole one.
    gaps: list[str]
    endings: list[Ending] = field(default_factory=list)

    @property
    def command(self) -> list[str] | None:
        """The words that make `paritycheck dump` capture the same command again."""
        path = self.path / schema.COMMAND_FILE
        return redacted_command(_decode(path, _read_small(path), list[str])) if path.is_file() else None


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
    named -= {name for names in dropped for name in _lines(names)}
    return sorted(named - {folder.path.name for folder in folders})


def _is_there(folder: Path) -> bool:
    return os.path.exists(folder / schema.PROCESS_FILE)


def _listed(path: Path) -> list[str]:
    """A list of names that may be growing, and whose last line may be half written."""
    lines = _read_small(path).decode(errors="replace").split("\n")[:-1] if path.exists() else []
    deleted = {line.removeprefix(schema.DELETED) for line in lines if line.startswith(schema.DELETED)}
    return [line for line in lines if line.removeprefix(schema.DELETED) not in deleted]


def marked_gaps(markers: Iterable[Path]) -> list[str]:
    reasons = {marker: without_error_text(" ".join(_lines(marker))) for marker in markers}
    return [
        f"{marker}: {reason or _NOT_STARTED}"
        for marker, reason in reasons.items()
        if reason or marker.suffix == schema.INCOMPLETE
    ]


def open_folder(path: Path, tables: dict[str, Table], on_record: Callable[[], None] = lambda: None) -> Folder:
    """`tables` holds the layouts that are read already, by their ids."""
    # The count and the list come first: a process that is still running adds to them only after the file is there.
    count, listed, folder = _count(path), _listed(path / schema.FILES_FILE), Folder(path, read_process(path))
    for name in sorted(os.listdir(path)):
        if RECORD_NAME.fullmatch(name):
            folder.events.append(_read_event(folder, path / name, tables))
            on_record()
        else:
            folder.files.append(name)
    folder.gaps = _gaps(folder, count, listed)
    return folder


def read_ending(path: Path) -> Ending:
    return _decode(path, _read_small(path), Ending)


def _records_expected(folder: Path) -> int:
    return _count(folder) or len(glob.glob("[0-9]*.safetensors", root_dir=folder))


def _count(folder: Path) -> int | None:
    try:
        return (folder / schema.COUNT_FILE).stat().st_size
    except OSError:
        return None


def read_process(folder: Path) -> Process:
    path = folder / schema.PROCESS_FILE
    text = _read_small(path)
    version = _decode(path, text, dict).get("format")
    if isinstance(version, int) and version > schema.FORMAT_VERSION:
        raise too_new(path, version, schema.FORMAT_VERSION)
    process = _decode(path, text, Process)
    if version not in range(1, schema.FORMAT_VERSION + 1) or process.digest != DIGEST:
        raise damaged(path, f"unknown format {version!r} or digest {process.digest!r}")
    return redacted_process(upgrade.process(folder, process))


def _read_table(path: Path, layout_id: str) -> Table:
    text = _read_small(path)
    if f"{digest(memoryview(text)):016x}" != layout_id:
        raise damaged(path, "its content no longer matches its name")
    layout = _decode(path, text, Layout)
    if any(slot.source is not None and slot.source >= index for index, slot in enumerate(layout.slots)):
        raise damaged(path, "a slot refers to a later one")
    return Table.of(redacted_layout(upgrade.layout(layout)))


def _read_event(folder: Folder, path: Path, tables: dict[str, Table]) -> Event:
    file = open_file(path)
    text = file.metadata.get("record", "")
    record = _decode(path, text, Record)
    if path.name != schema.record_file(record.seq) or (record.layout is None) != (record.kind == "update"):
        raise damaged(path, "its record does not fit its name or its kind")
    if not {"digests", "sketches"} <= file.items.keys():
        raise damaged(path, "it has no digests")
    digests, sketches = file.read("digests"), file.read("sketches")
    if file.metadata.get("check") != record_check(text, digests, sketches):
        raise damaged(path, "its record or digests no longer match their checksum")
    if record.layout is not None and record.layout not in tables:
        tables[record.layout] = _read_table(folder.path / schema.layout_file(record.layout), record.layout)
    table = _NO_TABLE if record.layout is None else tables[record.layout]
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
        reason = without_error_text(" ".join(_lines(status.with_suffix(schema.INCOMPLETE))))
        gaps.append(f"{folder.path}: the capture is incomplete ({reason or 'no reason could be saved'})")
    records = [event.record for event in folder.events]
    absent = sorted({*upgrade.expected_files(folder.path, folder.process), *listed}.difference(folder.files))
    if absent := [*absent, *upgrade.lost_files(folder.path, folder.process, folder.files, records)]:
        more = f" and {len(absent) - 1} more files" * (len(absent) > 1)
        gaps.append(f"{folder.path}: it lacks {absent[0]}{more}, which its process wrote. Copy the whole dump again")
    if lost := max(count or 0, folder.events[-1].record.seq + 1 if folder.events else 0) - len(folder.events):
        gaps.append(f"{folder.path}: {lost} of its records are missing")
    return gaps
