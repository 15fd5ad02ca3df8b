"""An opened dump: its processes, their records, and any tensor's values."""

import glob
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from paritycheck.dump import schema
from paritycheck.dump.fingerprints import digest
from paritycheck.dump.redact import redacted_command
from paritycheck.dump.schema import Ending, Layout, Process, Record, Weight
from paritycheck.dump.small_files import damaged, decode, read_lines, read_small
from paritycheck.dump.tensor_file import TensorFile, open_file, read_span
from paritycheck.dump.tokens import ITEM_SIZES, Tokens, is_whole, unpack
from paritycheck.dump.upgrade import without_error_text
from paritycheck.model.roles import Described, view_of
from paritycheck.model.view import ModelView
from paritycheck.numerics.dtypes import DTYPES

# A file, and the offset and the length of some bytes in it.
Place = tuple[Path | str, int, int]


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


NO_TABLE = Table.of(Layout(model="", slots=()))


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
        return [*map(without_error_text, read_lines(self.path / schema.NOTES_FILE))]

    @property
    def classes(self) -> list[str]:
        return read_lines(self.path / schema.CLASSES_FILE)

    def weights(self, weights_id: str | None) -> tuple[Weight, ...]:
        # A file that the folder lacks is among its gaps.
        if weights_id is None or schema.weights_file(weights_id) not in self.files:
            return ()
        if weights_id not in self._weights:
            path = self.path / schema.weights_file(weights_id)
            self._weights[weights_id] = decode(path, open_file(path).metadata.get("weights", ""), tuple[Weight, ...])
        return self._weights[weights_id]

    def unread(self, weights_id: str | None) -> tuple[tuple[str, str], ...]:
        """The module and name of each weight that the forward had, and that capture could not read."""
        if weights_id is None or schema.weights_file(weights_id) not in self.files:
            return ()
        path = self.path / schema.weights_file(weights_id)
        return decode(path, self._open(path).metadata.get("unread", "[]"), tuple[tuple[str, str], ...])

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
        return redacted_command(decode(path, read_small(path), list[str])) if path.is_file() else None
