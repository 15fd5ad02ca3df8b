"""Follow a few elements of a few gradients from each backward pass to the optimizer's step."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.loss import Accumulation, Clip, Masters
from paritycheck.hooks.loss.elements import Gathered, flat, spacing, spread
from paritycheck.hooks.loss.optimizers import pending_scale, weights_of
from paritycheck.hooks.model.sharding import local_shard
from paritycheck.hooks.tensors.nested import dtype_name

_PAIRS, _ELEMENTS, _MOST_CLIPS = 6, 64, 8
# Two gradients are one, but for a factor, if this share of one is left. Half precision leaves a few thousandths.
_PARALLEL = 0.02


def _few(elements: Tensor) -> Tensor:
    return elements[:: len(elements) // _ELEMENTS | 1][:_ELEMENTS]


def _size(weight: Tensor) -> int:
    shard = local_shard(weight)
    return 0 if shard is None else shard.numel()


def _is_held(weight: Tensor) -> bool:
    return weight.is_floating_point() and _size(weight) > 0


def _gradient(weight: Any) -> Tensor | None:
    # Between a forward and its backward pass, FSDP1 keeps the gradient so far in another place.
    kept = vars(weight).get("_saved_grad_shard")
    return kept if weight.grad is None else weight.grad


def _factor(target: np.ndarray, source: np.ndarray) -> float | None:
    """By which the source gives the target, if any does."""
    if not (source.any() and target.any()):
        return None
    factor = float(target @ source / (source @ source))
    return factor if np.linalg.norm(target - factor * source) <= _PARALLEL * np.linalg.norm(target) else None


def _are_parallel(rows: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    """For each row, whether it is parallel to any of the others."""
    cosines = (np.abs(rows @ each) / np.linalg.norm(rows, axis=1) / np.linalg.norm(each) for each in others)
    return np.asarray(np.fmax(*cosines) > 1 - _PARALLEL**2)


class Reading:
    """Some weights' gradients at one moment. A missing one counts as zero."""

    def __init__(self, gradients: Sequence[Tensor | None], sizes: Sequence[int]) -> None:
        found = {index: flat(gradient) for index, gradient in enumerate(gradients) if gradient is not None}
        # While FSDP1 does not sync, a gradient is whole where its weight is a shard.
        self._present = {index: each for index, each in found.items() if each is not None and len(each) == sizes[index]}
        self.is_whole = len(self._present) == len(found)
        self.dtypes = {each.dtype for each in self._present.values()}
        self._count, self._gathered = len(gradients), Gathered([*map(_few, self._present.values())])
        self._rows, self._present = list(self._present), {}

    def values(self) -> np.ndarray:
        values = np.zeros((self._count, _ELEMENTS))
        for row, array in zip(self._rows, self._gathered.arrays(), strict=True):
            values[row, : len(array)] = array
        return values.reshape(-1)


class Tally:
    """The backward passes of one update, for the weights of one optimizer. `follows` a step that was seen."""

    def __init__(self, weights: Sequence[Tensor], follows: bool) -> None:
        self.weights = [weight for weight in spread(weights, _PAIRS) if _is_held(weight)]
        if len(self.weights) < _PAIRS:
            # Under FSDP1, most weights are empty on any one rank.
            self.weights = spread([*filter(_is_held, weights)], _PAIRS)
        self._sizes = [*map(_size, self.weights)]
        self._follows, self.is_whole = follows, bool(self.weights)
        self._passes = self._cleared = self._rescaled = self._changed = 0
        self._made = self._left = self._carried = np.zeros(len(self.weights) * _ELEMENTS)
        self._clips: list[tuple[float, Reading, Reading]] = []
        self._clipped: list[Tensor | None] | None = None
        self._dtypes: set[torch.dtype] = set()

    def read(self, weights: Sequence[Tensor | None] | None = None) -> Reading:
        gradients = [None if weight is None else _gradient(weight) for weight in weights or self.weights]
        reading = Reading(gradients, self._sizes)
        self.is_whole &= reading.is_whole
        self._dtypes |= reading.dtypes
        return reading

    def add_pass(self, began: Reading) -> bool:
        """Returns whether it began afresh."""
        cleared = self._cleared
        before, after = began.values(), self.read().values()
        self.is_whole &= bool(np.isfinite([before, after]).all())
        # A pass that changes nothing trained another model, or had no gradient to give.
        if not self.is_whole or np.array_equal(before, after):
            return False
        if not self._passes:
            self._carried = before
        elif not np.array_equal(before, self._left):
            is_rescaled = _factor(before, self._left) is not None
            self._cleared += not before.any()
            self._rescaled += is_rescaled
            self._changed += bool(before.any()) and not is_rescaled
        self._passes += 1
        self._made, self._left = self._made + (after - before), after
        self._clips.clear()
        return self._cleared > cleared

    def read_clipped(self, tensors: Sequence[Tensor]) -> Reading:
        """A clip may be given the master copies, where no optimizer holds the weights themselves."""
        with np.errstate(all="ignore"):
            self._clipped = self._masters_among(tensors) if tensors else None
        return self.read(self._clipped)

    def add_clip(self, limit: float, began: Reading) -> None:
        if self._passes and math.isfinite(limit):
            self._clips[_MOST_CLIPS - 1 :] = [(limit, began, self.read(self._clipped))]

    def _masters_among(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """For each weight, the tensor of the optimizer that was given its gradient."""
        candidates = [each for each in tensors if each.grad is not None and _size(each) in self._sizes]
        given = Reading([each.grad for each in candidates], [*map(_size, candidates)]).values()
        sizes, rows = np.array([*map(_size, candidates)]), given.reshape(-1, _ELEMENTS)
        found: list[Tensor | None] = []
        for size, *own in zip(self._sizes, *(a.reshape(-1, _ELEMENTS) for a in (self._made, self._left)), strict=True):
            fits = (sizes == size) & (size >= _ELEMENTS // 4)
            near = np.flatnonzero(fits & _are_parallel(rows, own))
            # Clipping by value leaves only the signs.
            near = near if len(near) else np.flatnonzero(fits & _are_parallel(np.sign(rows), np.sign(own)))
            # Two biases that are added to each other have one gradient, and so cannot be told apart.
            found.append(candidates[near[0]] if len(near) == 1 else None)
        return found

    def record(self, optimizer: Any, holds: bool) -> dict[str, Any]:
        """Before the step: the fields of its entry. An optimizer that `holds` no DiT may step copies of its weights."""
        with np.errstate(all="ignore"):
            if holds:
                return {"accumulation": self._accumulation(optimizer, None)}
            masters = self._masters_among(weights_of(optimizer))
            accumulation = self._accumulation(optimizer, masters)
            return {"accumulation": accumulation, "masters": _compare_masters(self.weights, masters)}

    def _accumulation(self, optimizer: Any, masters: Sequence[Tensor | None] | None) -> Accumulation | None:
        given = self.read(masters).values() / pending_scale(optimizer)
        groups = {id(each): at for at, group in enumerate(optimizer.param_groups) for each in group["params"]}
        known = np.repeat([each is not None for each in masters or self.weights], _ELEMENTS)
        carried = self._carried * self._follows
        arrays = np.stack([self._made + self._carried - carried, self._left, carried, given]) * known
        if not (self.is_whole and self._passes and known.any() and np.isfinite(arrays.astype("<f4")).all()):
            return None
        clips = [(limit, before.values(), after.values()) for limit, before, after in self._clips]
        return Accumulation(
            passes=self._passes,
            cleared=self._cleared,
            rescaled=self._rescaled,
            changed=self._changed,
            dtype=dtype_name(max(self._dtypes, key=lambda dtype: torch.finfo(dtype).eps)),
            groups=tuple(groups.get(id(each), 0) for each in masters or self.weights),
            elements=arrays.astype("<f4").tobytes(),
            clips=tuple(
                Clip(limit=limit, factor=_shrunk(after, before), later=_shrunk(given * known, after * known))
                for limit, before, after in clips
                if before.any() and np.isfinite([before, after]).all()
            ),
        )


def _shrunk(after: np.ndarray, before: np.ndarray) -> float:
    return float(after @ before / (before @ before)) if before.any() else 1.0


def _compare_masters(weights: Sequence[Tensor], masters: Sequence[Tensor | None]) -> Masters | None:
    """Before a step, each weight should be its master copy, rounded."""
    both = [(flat(weight), flat(master)) for weight, master in zip(weights, masters, strict=True)]
    pairs = [(_few(a), _few(b)) for a, b in both if a is not None and b is not None and len(a) == len(b)]
    if not pairs:
        return None
    ours, theirs = (Gathered(column).arrays() for column in zip(*pairs, strict=True))
    dtypes = [max(a.dtype, b.dtype, key=lambda dtype: torch.finfo(dtype).eps) for a, b in pairs]
    apart = [np.abs(a - b) > spacing(b, dtype) for a, b, dtype in zip(ours, theirs, dtypes, strict=True)]
    return Masters(compared=sum(map(len, apart)), unequal=int(sum(each.sum() for each in apart)))
