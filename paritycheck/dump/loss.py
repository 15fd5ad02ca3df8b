"""What a dump holds of the loss, the gradients and the updates. docs/loss.md describes the files.

They lie beside a process's records, and take no part in their numbering or in a standard's digests.
"""

import re
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.reader import Folder, damaged
from paritycheck.dump.schema import MAX_JSON_BYTES, Count, Hex, Shape

# The elements kept of each row of a residual, and watched in each weight.
SAMPLED = 1024

_NAME = re.compile(r"loss-(\d{8,})-([0-9a-f]{16})\.json")
Size = Annotated[float, Meta(ge=0)]


def sampled_positions(size: int) -> np.ndarray:
    """The stride is prime, so it meets every channel of any layout, and no element twice."""
    return np.arange(min(size, SAMPLED), dtype=np.int64) * 2654435761 % max(size, 1)


def weight_stride(size: int) -> int:
    """Between a weight's watched elements. It is odd, so as not to stay in one column of the usual matrices."""
    return -(-size // SAMPLED) | 1


class Residual(Struct, frozen=True, kw_only=True):
    """A tensor that a log-prob squares: the next latent less the step's mean, or a multiple of that."""

    # The records of the calls that it was computed from.
    calls: tuple[Count, ...]
    shape: Annotated[Shape, Meta(min_length=2)]
    # It is the difference itself, not yet divided by the noise's std.
    unscaled: bool
    # float32: each row at its sampled positions, and each row's mean square.
    sampled: bytes
    mean_squares: bytes

    def __post_init__(self) -> None:
        rows, kept = self.shape[0], min(self.row_size, SAMPLED)
        if not (rows and kept) or (len(self.sampled), len(self.mean_squares)) != (4 * rows * kept, 4 * rows):
            raise ValueError("a residual does not fit its shape")

    @property
    def row_size(self) -> int:
        return int(np.prod(self.shape[1:], dtype=object))


class Ratio(Struct, frozen=True, kw_only=True):
    """An exponential of a difference from a constant, with at most one element for each row of its calls."""

    calls: tuple[Count, ...]
    dtype: str
    # float64.
    values: bytes
    # A byte for each element: 1 where the loss sent it a gradient that is not zero.
    pulled: bytes
    # Only a clamp or a cast lies between the difference and the exponential. GRPO-Guard, for one, scales it.
    plain: bool
    # The log-prob is a mean over the latent, not a sum.
    averaged: bool
    # The bounds of the clamp that the loss puts on it.
    clip: tuple[float, float] | None
    residuals: tuple[Residual, ...]

    def __post_init__(self) -> None:
        if not self.pulled or len(self.values) != 8 * len(self.pulled):
            raise ValueError("a ratio's values do not fit its length")


class Backward(Struct, frozen=True, kw_only=True, tag="backward"):
    """A backward pass that reached recorded calls."""

    # The update that its gradient is for.
    update: Count
    calls: tuple[Count, ...]
    ratios: tuple[Ratio, ...] = ()
    # Why a ratio may have been missed.
    obstacle: str | None = None
    # Of the gradient at fp16 outputs, in rows that have any: the elements that were flushed to zero, and all of them.
    underflow: tuple[Count, Count] = (0, 0)


class Trained(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This process's part of one weight, at one update."""

    name: str
    # The optimizer's tensor is one of a DiT's weights. Otherwise it is a flat copy, or another model's.
    named: bool = True
    # Which part of the weight: equal on the ranks that should hold the same elements, and empty for all of it.
    shard: str = ""
    size: Count
    dtype: str
    matrix: bool = False
    # The digest is None where there is no gradient, and the norm where an element is not finite.
    gradient: Hex | None = None
    norm: Size | None = 0.0
    # The sum of the elements. Unlike the norm it has a sign, and unlike the digest it adds up over shards.
    total: float = 0.0
    rate: float | None = None
    # The rate that a scheduler scales, where there is one.
    full_rate: float | None = None
    # The step is that of one of torch's own optimizers, which do not make up for rounding.
    plain_optimizer: bool = False
    # The rest is of the sampled elements: their digests, whether all were zero, and the RMS of their change.
    before: Hex
    after: Hex
    was_zero: bool = False
    change: Size | None = 0.0
    # Those with a gradient, and of these, those that changed: as they are, cast to bfloat16, and cast to float16.
    pulled: Count = 0
    changed: tuple[Count, Count, Count] = (0, 0, 0)

    @property
    def sampled(self) -> int:
        return max(1, -(-self.size // weight_stride(self.size)))


class Update(Struct, frozen=True, kw_only=True, tag="update"):
    """A step of one optimizer. Steps with no backward pass between them have one number."""

    number: Count
    # The first record that follows its gradient's calls.
    seq: Count
    weights: tuple[Trained, ...]


def encode_entry(number: int, entry: Backward | Update) -> tuple[str, bytes]:
    """A file's name and content. The digest in the name keeps damage from being taken for a fault."""
    text = msgspec.json.encode(entry)
    return f"loss-{number:08d}-{digest(memoryview(text)):016x}.json", text


@dataclass(frozen=True)
class LossFiles:
    backwards: list[Backward]
    updates: list[Update]


_DECODER = msgspec.json.Decoder(Backward | Update)


def read_loss(folder: Folder) -> LossFiles:
    names = sorted((int(m[1]), m[2], m[0]) for m in map(_NAME.fullmatch, folder.files) if m)
    entries = []
    for _, expected, name in names:
        path = folder.path / name
        try:
            with path.open("rb") as file:
                text = file.read(min(path.stat().st_size, MAX_JSON_BYTES))
            if f"{digest(memoryview(text)):016x}" != expected:
                raise ValueError("its content no longer matches its name")
            entries.append(_DECODER.decode(text))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            # `watch` drops only the windows that it has judged and passed.
            if not folder.path.exists():
                return LossFiles([], [])
            raise damaged(path, str(error)) from None
    return LossFiles(
        [entry for entry in entries if isinstance(entry, Backward)],
        [entry for entry in entries if isinstance(entry, Update)],
    )
