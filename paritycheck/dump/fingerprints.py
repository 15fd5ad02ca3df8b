"""The digest that decides equality, and the sketch that pairs rows."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter

import numpy as np
from xxhash import xxh3_64_intdigest

DIGEST = "xxh3-64k"
CHUNK = 1 << 16
SKETCH_SIZE = 256

Chunker = Callable[[memoryview], Sequence[memoryview]]


def digest(data: memoryview) -> int:
    """XXH3-64 of the bytes, in chunks that a GPU can hash side by side.

    Under two chunks it is plain XXH3-64. Longer data is cut every 64 KiB, the last chunk taking the remainder,
    and the digest is that of the chunks' digests, each as eight little-endian bytes.
    """
    cut = chunker(len(data))
    return xxh3_64_intdigest(data) if cut is None else join_chunks([*map(xxh3_64_intdigest, cut(data))])


@lru_cache(maxsize=256)
def chunker(size: int) -> Chunker | None:
    """What cuts data of this size into its chunks; None where it is hashed whole."""
    starts = range(0, size // CHUNK * CHUNK, CHUNK)
    return itemgetter(*map(slice, starts, [*starts[1:], size])) if len(starts) > 1 else None


def join_chunks(digests: Sequence[int]) -> int:
    return xxh3_64_intdigest(array("Q", digests))


def as_bytes(values: np.ndarray) -> np.ndarray:
    """The elements in C order, as a flat uint8 array."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def digest_array(values: np.ndarray) -> int:
    return digest(as_bytes(values).data)


@lru_cache(maxsize=64)
def sketch_positions(size: int) -> np.ndarray:
    """Where a row of `size` elements is sampled. The stride is prime, so it meets every channel of any layout."""
    return np.arange(SKETCH_SIZE, dtype=np.int64) * 2654435761 % max(size, 1)


def sketch(row: np.ndarray) -> np.ndarray:
    return row.reshape(-1)[sketch_positions(row.size)].astype(np.float32)


def row_keys(sketches: np.ndarray) -> list[int]:
    """A 64-bit key for each row, from sign bits alone: rounding and positive scaling leave it as it is."""
    return [xxh3_64_intdigest(signs.tobytes()) for signs in np.packbits(np.signbit(sketches), axis=1)]


def key_fraction(key: int) -> float:
    """The key as a point of [0, 1). Filters and budgets keep the rows below a threshold, the same on both sides."""
    return (key >> 11) / 2**53


def record_check(record: str, digests: np.ndarray, sketches: np.ndarray) -> str:
    """A checksum of all that the verdict rests on, so that damage is never taken for a mismatch or a pass."""
    return "".join(f"{digest(data):016x}" for data in (memoryview(record.encode()), digests.data, sketches.data))
