"""Compare two plain tensors, a block at a time where they lie in their files as they are."""

import math
import os
from types import TracebackType

import numpy as np

from paritycheck.errors import InputError
from paritycheck.foreign.entries import Entry
from paritycheck.numerics.distances import RunningDifference, measure
from paritycheck.numerics.dtypes import DTYPES, same_bits
from paritycheck.result import Difference, Site

# Small enough to stay in a core's cache between the read and the comparison.
BLOCK_BYTES = 1 << 19
BLOCK_ELEMENTS = 1 << 18


class Reader:
    """Keeps the file that it read last open."""

    def __init__(self) -> None:
        self._file: str | None = None
        self._descriptor = -1

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._close()

    def _close(self) -> None:
        if self._file is not None:
            os.close(self._descriptor)
            self._file = None

    def read(self, entry: Entry, start: int, size: int) -> bytes:
        try:
            if entry.file != self._file:
                self._close()
                self._descriptor = os.open(entry.file, os.O_RDONLY)
                self._file = entry.file
            data = os.pread(self._descriptor, size, entry.offset + start)
        except OSError as error:
            raise InputError(f"{entry.file}: cannot be read ({error.strerror}). Copy it again.") from None
        if len(data) != size:
            raise InputError(f"{entry.file}: it shrank while it was being read. Compare again when it is complete.")
        return data

    def elements(self, entry: Entry, start: int, count: int) -> np.ndarray:
        dtype = DTYPES[entry.dtype]
        return np.frombuffer(self.read(entry, start * dtype.itemsize, count * dtype.itemsize), dtype)

    def array(self, entry: Entry) -> np.ndarray:
        if entry.load is not None:
            return entry.load()
        values = np.fromfile(entry.file, DTYPES[entry.dtype], math.prod(entry.shape), offset=entry.offset)
        return values.reshape(entry.shape)

    def element(self, entry: Entry, index: tuple[int, ...]) -> np.ndarray:
        if entry.load is not None:
            return entry.load()[index]
        return self.elements(entry, int(np.ravel_multi_index(index, entry.shape)) if index else 0, 1)[0]


def compare_entries(left: Entry, right: Entry, left_reader: Reader, right_reader: Reader) -> Site:
    if left.load is None and right.load is None:
        dtypes, shapes = (left.dtype, right.dtype), (left.shape, right.shape)
        difference = _stream(left, right, left_reader, right_reader) if left.shape == right.shape else None
    else:
        a, b = left_reader.array(left), right_reader.array(right)
        dtypes, shapes = (a.dtype.name, b.dtype.name), (a.shape, b.shape)
        difference = measure(a, b) if a.shape == b.shape and not same_bits(a, b) else None
    exact = int(difference is None and shapes[0] == shapes[1])
    return Site(
        site=left.name,
        compared=1,
        bit_exact=exact,
        dtype_mismatches=int(dtypes[0] != dtypes[1]),
        shape_mismatches=int(shapes[0] != shapes[1]),
        dtypes=dtypes,
        shapes=shapes,
        steps=() if left.step is None else ((left.step, 1, exact),),
        difference=difference,
    )


def _stream(left: Entry, right: Entry, left_reader: Reader, right_reader: Reader) -> Difference | None:
    """None for equal bits and dtypes."""
    if left.dtype == right.dtype:
        if left.digest is not None and left.digest == right.digest:
            return None
        for start in range(0, left.size, BLOCK_BYTES):
            size = min(BLOCK_BYTES, left.size - start)
            a, b = left_reader.read(left, start, size), right_reader.read(right, start, size)
            if a == b:
                continue
            if size == left.size:
                dtype = DTYPES[left.dtype]
                return measure(np.ndarray(left.shape, dtype, a), np.ndarray(left.shape, dtype, b))
            break
        else:
            return None
    tally, elements = RunningDifference(left.shape), math.prod(left.shape)
    for start in range(0, elements, BLOCK_ELEMENTS):
        count = min(BLOCK_ELEMENTS, elements - start)
        tally.add(left_reader.elements(left, start, count), right_reader.elements(right, start, count))
    return tally.difference()
