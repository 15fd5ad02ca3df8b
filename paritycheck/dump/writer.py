"""Write one process's folder. Every file appears by rename, so a kill at any moment leaves a dump that opens."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from paritycheck.dump import schema
from paritycheck.dump.fingerprints import as_bytes, digest, record_check
from paritycheck.dump.redact import redacted_layout, redacted_process
from paritycheck.dump.schema import Layout, Process, Record, Weight
from paritycheck.dump.tensor_file import DTYPE_NAMES
from paritycheck.files import write_whole

# Values are flat uint8 arrays, by their digest.
Values = Mapping[int, np.ndarray]
Pieces = Sequence[bytes | memoryview]
# Files of values that may wait for the disk.
_MOST_AHEAD = 4
_EMPTY = np.empty(0, np.uint8)
_NO_VALUES: Values = {}
_CODES = {np.dtype(name): code for code, name in DTYPE_NAMES.items() if code in ("U8", "U64", "F32")}


def _content_id(text: bytes) -> str:
    return f"{digest(memoryview(text)):016x}"


def _safetensors(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> Pieces:
    """The file in pieces. The library's writer would first copy every value, which doubles the cost of keeping it."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, array in arrays.items():
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": (end, end + array.nbytes)}
        end += array.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(as_bytes(array).data for array in arrays.values())]


@dataclass(eq=False)
class Shelf:
    """The kept tokens of one sampled latent's rows, in files that no other row needs, so that they can be deleted."""

    key: int
    files: list[Path] = field(default_factory=list)
    stored: set[int] = field(default_factory=set)
    size: int = 0


class Writer:
    def __init__(self, root: Path, process: Process, label: str = "process") -> None:
        self.path = root / f"{label}-{process.host}-{process.pid}-{os.urandom(4).hex()}"
        self.seq = 0
        self.bytes_written = 0
        # The digests whose values are in this folder.
        self.stored: set[int] = set()
        self._written: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "paritycheck")
        self._ahead: deque[Future[None]] = deque()
        self._numbers = itertools.count()
        self.path.mkdir(parents=True)
        self._status = self.path / (schema.STATUS_STEM + schema.WHOLE)
        self._status.touch()
        self._count = self.path / schema.COUNT_FILE
        self._count.touch()
        self._listed = {schema.PROCESS_FILE}
        (self.path / schema.FILES_FILE).touch()
        self._roster = root / schema.ROSTERS.replace("*", f"{process.host}-{process.pid}")
        self._endings = tuple(sorted(path.name for path in root.glob(schema.ENDINGS)))
        self.describe(process)

    def describe(self, process: Process) -> None:
        process = msgspec.structs.replace(redacted_process(process), endings=self._endings)
        self._write(schema.PROCESS_FILE, [msgspec.json.format(msgspec.json.encode(process))])

    def add_line(self, name: str, text: str) -> None:
        """Append to the folder's notes or classes."""
        _append(self.path / name, text)
        self._list(name)

    def add_file(self, name: str, content: bytes) -> None:
        self._write(name, [content])

    def end(self, suffix: str, reason: str) -> None:
        """Mark the capture capped or incomplete. The rename works on a full disk, where the reason may be lost."""
        self._status = self._status.rename(self._status.with_suffix(suffix))
        with contextlib.suppress(OSError):
            _append(self._status, reason)

    def close(self) -> None:
        """Say that a window is complete."""
        self._catch_up()
        self._thread.shutdown()
        (self.path / schema.CLOSED_FILE).touch()

    def layout(self, layout: Layout) -> str:
        text = msgspec.json.encode(redacted_layout(layout))
        layout_id = _content_id(text)
        if layout_id not in self._written:
            self._write(schema.layout_file(layout_id), [text])
            self._written.add(layout_id)
        return layout_id

    def weights(self, weights: tuple[Weight, ...], values: Values, unread: Sequence[tuple[str, str]] = ()) -> str:
        """`unread` has the module and name of each weight that the forward had, and that could not be read."""
        metadata = {"weights": msgspec.json.encode(weights).decode()}
        if unread:
            metadata["unread"] = msgspec.json.encode(unread).decode()
        weights_id = _content_id("".join(metadata.values()).encode())
        if weights_id not in self._written:
            self._write(schema.weights_file(weights_id), self._with_new({}, values, metadata))
            self._written.add(weights_id)
        elif values:
            self.write_ahead(values)
        return weights_id

    def record(
        self,
        record: Record,
        digests: np.ndarray = _EMPTY,
        sketches: np.ndarray = _EMPTY,
        values: Values = _NO_VALUES,
        site_sketches: np.ndarray = _EMPTY,
    ) -> None:
        """Write the record numbered `self.seq`: uint64 digests of [rows, columns], float32 sketches of [rows, 256]."""
        text = msgspec.json.encode(record).decode()
        metadata = {"record": text, "check": record_check(text, as_bytes(digests), as_bytes(sketches))}
        arrays = {"digests": digests, "sketches": sketches}
        if site_sketches.size:
            arrays[schema.SITE_SKETCHES] = site_sketches
            metadata[schema.SITE_SKETCHES] = f"{digest(as_bytes(site_sketches).data):016x}"
        self._write(schema.record_file(record.seq), self._with_new(arrays, values, metadata), listed=False)
        if not self.seq:
            _append(self._roster, self.path.name)
        self.seq += 1
        os.truncate(self._count, self.seq)

    def write_ahead(self, values: Values, shelf: Shelf | None = None) -> None:
        """Write values before their record, on a thread, so that the disk works while the model does."""
        self._catch_up(leaving=_MOST_AHEAD - 1)
        number = next(self._numbers)
        if shelf is None:
            path, pieces = self.path / schema.values_file(number), self._with_new({}, values, {})
        else:
            path = self.path / schema.sample_file(shelf.key, number)
            pieces = _safetensors({schema.tokens_name(key): data for key, data in values.items()}, {})
            shelf.files.append(path)
            shelf.stored.update(values)
            shelf.size += sum(map(len, pieces))
        self._ahead.append(self._thread.submit(self._put, path.name, pieces, listed=True))
        self.bytes_written += sum(map(len, pieces))

    def _shared(self, key: int) -> Path:
        return self.path.parent / schema.WEIGHTS_FOLDER / schema.shared_file(key)

    def has_shared(self, key: int) -> bool:
        return self._shared(key).exists()

    def share(self, key: int, values: Callable[[], np.ndarray]) -> int:
        """Store a weight for the whole run, unless another process is doing so. Returns the bytes written."""
        path = self._shared(key)
        path.parent.mkdir(exist_ok=True)
        claim = path.with_suffix(".claim")
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            return 0
        try:
            pieces = () if path.exists() else _safetensors({f"{key:016x}": values()}, {})
            if pieces:
                write_whole(path, pieces, quick=True)
        finally:
            claim.unlink()
        return sum(map(len, pieces))

    def clear(self, shelf: Shelf) -> None:
        self._catch_up()
        for path in shelf.files:
            _append(self.path / schema.FILES_FILE, schema.DELETED + path.name)
            path.unlink(missing_ok=True)
        self.bytes_written -= shelf.size

    def _catch_up(self, leaving: int = 0) -> None:
        """Wait for the thread, and raise what it met."""
        while len(self._ahead) > leaving:
            self._ahead.popleft().result()

    def _with_new(self, arrays: dict[str, np.ndarray], values: Values, metadata: dict[str, str]) -> Pieces:
        new = {f"{key:016x}": data for key, data in values.items() if key not in self.stored}
        self.stored.update(values)
        return _safetensors(arrays | new, metadata)

    def _write(self, name: str, pieces: Pieces, listed: bool = True) -> None:
        # No record appears before its values have.
        self._catch_up()
        self._put(name, pieces, listed)
        self.bytes_written += sum(map(len, pieces))

    def _put(self, name: str, pieces: Pieces, listed: bool) -> None:
        """Records are counted and not listed."""
        write_whole(self.path / name, pieces, quick=True)
        if listed:
            self._list(name)

    def _list(self, name: str) -> None:
        if name not in self._listed:
            _append(self.path / schema.FILES_FILE, name)
            self._listed.add(name)


def _append(path: Path, line: str) -> None:
    with open(path, "a", encoding="utf-8", errors="replace") as file:
        file.write(" ".join(line.split()) + "\n")
