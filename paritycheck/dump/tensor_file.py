"""Read safetensors files without the library's numpy reader, which fails on fp8."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from paritycheck.errors import InputError

DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


class Item(msgspec.Struct, frozen=True, gc=False):
    """A header entry. The defaults let `__metadata__` pass through the same decoder."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


_ITEMS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEM = msgspec.json.Decoder(Item)
_LARGEST_BLOCK = 64 << 20


class Pool:
    """Memory for many small arrays that live equally long. numpy gets huge pages for large blocks alone."""

    def __init__(self) -> None:
        self._free, self._taken = np.empty(0, np.uint8), 0

    def take(self, size: int) -> np.ndarray:
        if size > len(self._free):
            self._free = np.empty(max(size, min(self._taken, _LARGEST_BLOCK)), np.uint8)
        part, self._free = self._free[:size], self._free[size:]
        self._taken += size
        return part


@dataclass(frozen=True, slots=True)
class TensorFile:
    path: Path | str
    metadata: dict[str, str]
    items: dict[str, Item]
    data_start: int

    def span(self, name: str) -> tuple[int, int]:
        """A tensor's offset in the file, and its size."""
        begin, end = self.items[name].data_offsets
        return self.data_start + begin, end - begin

    def read(self, name: str) -> np.ndarray:
        """A tensor's bytes."""
        return read_span(self.path, *self.span(name))

    def read_into(self, pool: Pool, *names: str) -> list[np.ndarray]:
        buffers = [(offset, pool.take(size)) for offset, size in map(self.span, names)]
        _fill(self.path, buffers)
        return [data for _, data in buffers]


def open_file(path: Path | str) -> TensorFile:
    try:
        with safe_open(path, "numpy") as valid:
            metadata = valid.metadata() or {}
        with open(path, "rb", buffering=0) as file:
            size = int.from_bytes(file.read(8), "little")
            header = _ITEMS.decode(file.read(size))
        items = {name: _ITEM.decode(raw) for name, raw in header.items() if name != "__metadata__"}
    except (SafetensorError, OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path}: not a whole safetensors file ({error}). Copy or write it again.") from None
    return TensorFile(path, metadata, items, 8 + size)


def read_span(path: Path | str, offset: int, size: int) -> np.ndarray:
    """Read, where a mapping would grow the resident set with every byte compared."""
    data = np.empty(size, np.uint8)
    _fill(path, [(offset, data)])
    return data


def _fill(path: Path | str, buffers: Iterable[tuple[int, np.ndarray]]) -> None:
    """Each buffer comes with its offset in the file."""
    try:
        with open(path, "rb") as file:
            for offset, data in buffers:
                file.seek(offset)
                if file.readinto(data.data) != len(data):
                    raise InputError(f"{path}: it shrank while it was being read. Compare again when it is complete.")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Copy it again.") from None
