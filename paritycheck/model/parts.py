"""The part of a model's latent input, or of its output, that is generated.

An editing model takes reference tokens or channels beside the latent, and a model with a learned variance returns
twice the channels. The step sees only the generated part of either.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paritycheck.numerics.dtypes import cast, is_float, widen
from paritycheck.numerics.guidance import fit

# A learned variance doubles one axis of the output.
_MOST_GROWTH = 2
_MOST_PARTS = 8
# A latent is at least this share of an input that also holds its sources.
_LEAST_SHARE = 1 / 16


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _other_axes(one: Sequence[int], other: Sequence[int]) -> list[int]:
    return [axis for axis, (ours, theirs) in enumerate(zip(one, other, strict=True)) if ours != theirs]


def fits(output: Sequence[int], latent: Sequence[int]) -> bool:
    """Whether an output of this shape can be a prediction for the latent, or for a part of it."""
    if math.prod(output) == 1:
        return False
    if math.prod(output) == math.prod(latent):
        return True
    if len(output) != len(latent):
        output, latent = squeezed(output), squeezed(latent)
    axes = _other_axes(output, latent) if len(output) == len(latent) else []
    # A packed editing model may return fewer tokens, and fewer channels too.
    shrinks = len(axes) == 2 == len(squeezed(output)) and all(output[axis] < latent[axis] for axis in axes)
    return shrinks or (len(axes) == 1 and output[axes[0]] <= _MOST_GROWTH * latent[axes[0]])


@dataclass(frozen=True)
class Part:
    """A range along one axis of a tensor that is seen in `shape`."""

    shape: tuple[int, ...]
    axis: int
    start: int
    length: int

    def of(self, values: np.ndarray) -> np.ndarray:
        """Flat."""
        return values.reshape(self.shape).take(range(self.start, self.start + self.length), self.axis).reshape(-1)


def parts_of(whole: Sequence[int], wanted: Sequence[int]) -> list[Part]:
    """The ranges of a tensor that have the wanted shape: the first, the last, and then those between."""
    whole, wanted = squeezed(whole), squeezed(wanted)
    # The wanted part may be one frame or one channel, whose axis is gone.
    padded = [(*wanted[:axis], 1, *wanted[axis:]) for axis in range(len(whole))] if len(whole) > len(wanted) else []
    found: dict[Part, None] = {}
    for shape in padded or [wanted]:
        axes = _other_axes(whole, shape) if len(whole) == len(shape) else []
        if len(axes) == 1 and (total := whole[axes[0]]) > (length := shape[axes[0]]) > 0:
            between = range(length, total - length, length)[:_MOST_PARTS]
            found |= dict.fromkeys(Part(whole, axes[0], start, length) for start in (0, total - length, *between))
    return list(found)


def generated_part(
    outputs: Sequence[np.ndarray], shape: Sequence[int], made: np.ndarray | None, beside: Sequence[np.ndarray] = ()
) -> Part | None:
    """The range of the outputs of which `made`, such as a step's mean, is most nearly a weighted sum with `beside`."""
    parts = parts_of(outputs[0].shape, shape)
    if made is None or len(parts) < 2:
        return next(iter(parts), None)
    misfits = [fit(made, [part.of(output) for output in outputs], beside).left_over for part in parts]
    return parts[int(np.argmin(np.nan_to_num(misfits, nan=np.inf)))]


def generated(outputs: Sequence[np.ndarray | None], shape: Sequence[int], made: np.ndarray | None) -> list[np.ndarray]:
    """What the step took of each CFG branch's output, flat. Empty where that cannot be told."""
    known = [output for output in outputs if output is not None]
    if len(known) < len(outputs) or len({output.shape for output in known}) != 1:
        return []
    if known[0].size == math.prod(shape):
        return [output.reshape(-1) for output in known]
    part = generated_part(known, shape, made)
    return [part.of(output) for output in known] if part else []


@dataclass(frozen=True)
class Shared:
    """The first or the last entries along an axis. Axes of size one are not counted."""

    axis: int
    length: int
    is_first: bool


def shared_range(left: np.ndarray, right: np.ndarray) -> Shared | None:
    """Where two tensors are equal but for a cast, if the rest is another, or is on one side alone."""
    if not (is_float(left.dtype.name) and is_float(right.dtype.name)):
        return None
    ours, theirs = (widen(cast(one, "bfloat16")).squeeze() for one in (left, right))
    if ours.ndim != theirs.ndim or len(axes := _other_axes(ours.shape, theirs.shape)) > 1:
        return None
    if not axes and np.array_equal(np.sort(ours, axis=None), np.sort(theirs, axis=None)):
        return None
    for axis in axes or range(ours.ndim):
        a, b = (np.moveaxis(one, axis, 0).reshape(one.shape[axis], -1) for one in (ours, theirs))
        shorter, longer = sorted((len(a), len(b)))
        for way in (1, -1):
            equal = (a[::way][:shorter] == b[::way][:shorter]).all(axis=1)
            length = shorter if equal.all() else int(equal.argmin())
            if _LEAST_SHARE * longer <= length < longer and a[::way][:length].any():
                return Shared(axis, length, way == 1)
    return None
