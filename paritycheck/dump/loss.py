"""What a dump holds of the loss, the gradients and the updates. docs/dump-format.md lists the files.

They lie beside a process's records, and take no part in their numbering or in a standard's digests.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.opened import Folder
from paritycheck.dump.schema import MAX_JSON_BYTES, Count, Hex, Shape
from paritycheck.dump.small_files import damaged

# The elements kept of each row of a residual, and watched in each weight.
SAMPLED = 1024
# An average of a weight is stuck if it moves under this share of the elements that lag. Fewer than these show nothing.
LEAST_MOVED, _FEWEST_LAGGING = 0.25, 8

_NAME = re.compile(r"loss-(\d{8,})-([0-9a-f]{16})\.json")
Size = Annotated[float, Meta(ge=0)]
# Which constants, one for each sample, were broadcast against all the samples: the advantages or the old log-probs.
Crossing = Literal["advantage", "old"]
# What an optimizer does about the rounding of half-precision weights: nothing, carry it over, or round by chance.
Rounding = Literal["plain", "carried", "stochastic"]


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
    # float32: for each row, the constant that the log-prob multiplies the squares by. Empty where there is none.
    factors: bytes = b""

    def __post_init__(self) -> None:
        rows, kept = self.shape[0], min(self.row_size, SAMPLED)
        if not (rows and kept) or (len(self.sampled), len(self.mean_squares)) != (4 * rows * kept, 4 * rows):
            raise ValueError("a residual does not fit its shape")
        if len(self.factors) not in (0, 4 * rows):
            raise ValueError("a residual's factors do not fit its rows")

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
    # float64: that gradient, which is the sample's advantage times a negative factor. Older dumps have none.
    gradients: bytes = b""
    # The loss multiplies it by a tensor of constants. A loss that was written only to probe a model does not.
    weighted: bool = False
    # Only a clamp or a cast lies between the difference and the exponential. GRPO-Guard, for one, scales it.
    plain: bool
    # The log-prob is a mean over the latent, not a sum.
    averaged: bool
    # The bounds of the clamp that the loss puts on it.
    clip: tuple[float, float] | None
    residuals: tuple[Residual, ...]
    # Whether a sample's loss is the larger of its clipped and its unclipped form, and whether one's is the smaller.
    takes: tuple[bool, bool] = (False, False)

    def __post_init__(self) -> None:
        if (
            not self.pulled
            or len(self.values) != 8 * len(self.pulled)
            or len(self.gradients) not in (0, len(self.values))
        ):
            raise ValueError("a ratio's values do not fit its length")


class Term(Struct, frozen=True, kw_only=True):
    """A term of the loss that depends on recorded calls, other than the ratio's."""

    square: bool
    # The RMS of the difference between the two things that it compares, where it is such a term.
    size: float | None = None
    # That of its weight in the loss. It is 0 for a weight of zero, and for weights of both signs.
    sign: Annotated[int, Meta(ge=-1, le=1)]


class Recomputed(Struct, frozen=True, kw_only=True):
    """The checkpoints whose activations were compared with those of their forward."""

    blocks: Count
    # The largest relative distance of an activation, and the coarsest dtype among them.
    distance: Size
    dtype: str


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
    # The first record that follows it.
    seq: Count | None = None
    # None where the graph does not show them.
    terms: tuple[Term, ...] | None = None
    # The sum of the terms that have no graph, where the loss adds any and its other terms could be computed again.
    constant: float | None = None
    crossed: Crossing | None = None
    recomputed: Recomputed | None = None
    # What the update's earlier passes had made was cleared before this one.
    afresh: bool = False

    @property
    def policy_ratios(self) -> list[Ratio]:
        """A KL term may have an exponential of the ratio's form. The ratio is the one that is clipped."""
        ratios = self.ratios
        return [each for each in ratios if each.clip] or [each for each in ratios if each.plain] or list(ratios)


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


class Clip(Struct, frozen=True, kw_only=True):
    """A call of torch's `clip_grad_norm_` after an update's last backward pass."""

    limit: float
    # What it multiplied the gradient by, and what the gradient was multiplied by from then until the step.
    factor: float
    later: float


class Accumulation(Struct, frozen=True, kw_only=True):
    """A few elements of a few weights' gradients, followed through the backward passes of one update."""

    passes: Count
    # The passes that did not begin where the last had ended: with nothing, with a multiple, or with something else.
    cleared: Count
    rescaled: Count
    changed: Count
    dtype: str
    # For each weight, its parameter group in the optimizer.
    groups: Annotated[tuple[Count, ...], Meta(min_length=1)]
    # float32, [4, weights, elements]: the sum of what the passes added, what the last one left, what the first one
    # found from before the last step, and what the optimizer was given.
    elements: bytes
    clips: tuple[Clip, ...] = ()

    def __post_init__(self) -> None:
        if not self.elements or len(self.elements) % (16 * len(self.groups)):
            raise ValueError("the followed elements do not fit their weights")


class Masters(Struct, frozen=True, kw_only=True):
    """Where an optimizer steps copies of the weights: the elements that are not their copy's, rounded."""

    compared: Count
    unequal: Count


class Drift(Struct, frozen=True, kw_only=True):
    """How the weights moved between the last step and this one, in units of the last step."""

    size: Size
    # The part of that which lies against the last step: 1 takes it back.
    undone: float


class Average(Struct, frozen=True, kw_only=True):
    """A half-precision copy of the trained weights that has moved since the last update, in sampled elements."""

    model: Count
    adapter: str
    dtype: str
    # For each weight: the elements that lay several last bits from the trained weight, and those of them that moved.
    lagging: tuple[tuple[Count, Count], ...]
    # It is a cast of the trained weights, or of an average in fp32. That is only looked into where it seems stuck.
    is_cast: bool = False

    @property
    def stuck(self) -> list[tuple[int, int]]:
        """Empty unless a fair part of the weights that lag is stuck. LoRA's B starts at zero, so at first it moves."""
        shown = [(behind, moved) for behind, moved in self.lagging if behind >= _FEWEST_LAGGING]
        stuck = [(behind, moved) for behind, moved in shown if moved < LEAST_MOVED * behind]
        return stuck if 3 * len(stuck) >= len(shown) else []


class Optimizer(Struct, frozen=True, kw_only=True):
    # Only for Adam and AdamW.
    eps: float | None = None
    maximizes: bool = False
    # This step made its state, or it keeps none.
    began: bool = False
    stateless: bool = False
    # None where it has no weights in half precision, or its steps do not show it.
    rounding: Rounding | None = None


class Update(Struct, frozen=True, kw_only=True, tag="update"):
    """A step of one optimizer. Steps with no backward pass between them have one number."""

    number: Count
    # The first record that follows its gradient's calls.
    seq: Count
    weights: tuple[Trained, ...]
    optimizer: Optimizer = Optimizer()
    # The cosine between the sampled elements' change and their gradient.
    slope: float | None = None
    # Of the sampled elements that had a gradient, were not zero and changed: those that went towards zero, and all.
    shrunk: tuple[Count, Count] = (0, 0)
    accumulation: Accumulation | None = None
    masters: Masters | None = None
    drift: Drift | None = None
    averages: tuple[Average, ...] = ()
    # The trained DiTs' weights that have a gradient, and that no optimizer holds; and those that another one does.
    unheld: tuple[str, ...] = ()
    waiting: tuple[str, ...] = ()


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
