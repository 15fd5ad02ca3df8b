"""What a dump keeps of a tensor inside the DiT, short of its values. docs/dump-format.md is the specification.

Every row keeps a sketch of each module's output. A few rows also keep some whole tokens, and a norm for all of them.
"""

import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.schema import Slot
from paritycheck.dump.sites import GUIDED, MEAN

ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
KEPT_TOKENS, SKETCH_ELEMENTS = 8, 64
# A tensor of this many elements is kept whole. One token of a real DiT is about as large.
WHOLE = 4096
# Beyond this many tokens, neighbours share a norm.
MOST_NORMS = 1024
# The last elements of a sketch are the tensor's last, where a kernel's ragged tile lies.
_AT_THE_END = 3
# A stream this long is a video's. Its rows are large and its tokens wide, so it keeps these of the eight.
_VIDEO, _OF_A_VIDEO = 1 << 14, [0, 2, 5, 7]
_GOLDEN = (math.sqrt(5) - 1) / 2
_HEADER = _CHECK = np.dtype("<u8")


class Grid(NamedTuple):
    """A row's elements as three dimensions. A token is one place in the second, with all of the other two."""

    outer: int
    tokens: int
    inner: int

    @property
    def group(self) -> int:
        """How many tokens share a norm."""
        return -(-self.tokens // MOST_NORMS)

    @property
    def groups(self) -> int:
        return -(-self.tokens // self.group)


@lru_cache(maxsize=1024)
def grid_of(shape: tuple[int, ...], latent: tuple[int, ...]) -> Grid:
    """The tokens are the pixels of a feature map, and otherwise lie along the longest dimension before the last.

    A wrong guess costs sensitivity alone, since the replay's yardstick is cut in the same way.
    """
    if len(shape) == len(latent) >= 4 and _is_scaled(shape[-2:], latent[-2:]):
        return Grid(shape[0] * shape[1], math.prod(shape[2:]), 1)
    if len(shape) < 2:
        return Grid(1, 1, math.prod(shape))
    axis = max(range(len(shape) - 1), key=shape.__getitem__)
    return Grid(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _is_scaled(sides: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    factors = (1 << power for power in range(7))
    return any(
        all(abs(side - full / factor) < 1 for side, full in zip(sides, whole, strict=True)) for factor in factors
    )


def _spread(count: int, size: int) -> np.ndarray:
    """The first and the last place, and one in each even stretch between, so that no column of an image is favoured."""
    steps = np.arange(count)
    places = ((steps + steps * _GOLDEN % 1) / count * size).astype(np.int64)
    places[-1] = size - 1
    return places


@lru_cache(maxsize=256)
def kept_tokens(grid: Grid) -> np.ndarray:
    tokens = grid.tokens
    if tokens <= KEPT_TOKENS or grid.outer * tokens * grid.inner <= WHOLE:
        return np.arange(tokens)
    places = _spread(KEPT_TOKENS, tokens)
    return np.unique(places[_OF_A_VIDEO] if tokens > _VIDEO else places)


@lru_cache(maxsize=256)
def sketched_elements(size: int) -> np.ndarray:
    if size <= SKETCH_ELEMENTS:
        return np.arange(SKETCH_ELEMENTS) % size
    return np.concatenate([_spread(SKETCH_ELEMENTS - _AT_THE_END, size), size - 2 - np.arange(_AT_THE_END)])


def is_sketched(site: str, role: str, module: str) -> bool:
    """The modules' outputs, and what a step makes of the DiT's."""
    return role == "output" if module else role == "step" and site in (GUIDED, MEAN)


def sketch_bytes(slot: Slot) -> int:
    """Only floating tensors have a sketch."""
    has_one = is_sketched(slot.site, slot.role, slot.module) and slot.source is None and 0 not in slot.shape
    return SKETCH_ELEMENTS * ITEM_SIZES.get(slot.dtype, 0) if has_one else 0


def grouped(norms: np.ndarray, grid: Grid) -> np.ndarray:
    """The norm of each group of tokens, from that of each token."""
    if grid.group == 1:
        return norms
    return np.sqrt(np.add.reduceat(np.square(norms, dtype=np.float64), np.arange(0, grid.tokens, grid.group)))


@dataclass(frozen=True)
class Tokens:
    grid: Grid
    # The kept tokens, as [outer, kept, inner].
    values: np.ndarray
    # One for each group of tokens.
    norms: np.ndarray


def stored_size(grid: Grid, item_size: int) -> int:
    values = grid.outer * len(kept_tokens(grid)) * grid.inner * item_size
    return len(grid) * _HEADER.itemsize + values + 4 * grid.groups + _CHECK.itemsize


def pack(grid: Grid, values: memoryview, norms: memoryview) -> np.ndarray:
    """The grid, the bytes of the kept tokens, the norms in float32, and a digest of those three."""
    body = b"".join((struct.pack("<3Q", *grid), values, norms))
    return np.frombuffer(body + digest(memoryview(body)).to_bytes(_CHECK.itemsize, "little"), np.uint8)


def is_whole(data: np.ndarray) -> bool:
    body, check = data[: -_CHECK.itemsize], data[-_CHECK.itemsize :]
    return len(body) >= len(Grid._fields) * _HEADER.itemsize and digest(body.data) == int(check.view(_CHECK)[0])


def unpack(data: np.ndarray, dtype: np.dtype, size: int) -> Tokens | None:
    """None where they were cut from the same bytes in another dtype, as zeros can be."""
    start, body = len(Grid._fields) * _HEADER.itemsize, data[: -_CHECK.itemsize]
    grid = Grid(*body[:start].view(_HEADER).tolist())
    if not 0 < grid.outer * grid.tokens * grid.inner == size or len(data) != stored_size(grid, dtype.itemsize):
        return None
    end = len(body) - 4 * grid.groups
    return Tokens(grid, body[start:end].view(dtype).reshape(grid.outer, -1, grid.inner), body[end:].view("<f4"))
