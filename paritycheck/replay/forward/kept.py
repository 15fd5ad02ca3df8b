"""What both sides kept of one tensor: all of it, or some whole tokens and a norm for the rest."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.opened import Stored
from paritycheck.dump.tokens import Grid, Tokens, grouped, kept_tokens
from paritycheck.replay.script import ValuesMissing

Both = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Kept:
    # In the dtypes that the sides had. Where only some tokens were kept, a matrix of them.
    values: Both
    # For each element of that matrix, its place in the flat tensor.
    places: Tensor | None = None
    grid: Grid | None = None
    # Each side's norm for each group of tokens.
    norms: tuple[np.ndarray, np.ndarray] | None = None

    def cut(self, whole: Tensor) -> Tensor:
        return whole if self.places is None else whole.take(self.places)

    def forced(self, whole: Tensor, side: int) -> Tensor:
        """A new tensor, which is `whole` but for what the side kept."""
        if self.places is None:
            return self.values[side].to(whole.dtype, copy=True)
        result = whole.clone(memory_format=torch.contiguous_format)
        result.view(-1)[self.places] = self.values[side].to(whole.dtype)
        return result

    def index_of(self, test: str, index: int | None) -> int | None:
        """A token's or an element's number in the whole tensor, from its number in the matrix."""
        if self.places is None or self.grid is None or index is None or test == "channel":
            return index
        if test == "element":
            return int(self.places.view(-1)[index])
        return int(self.places[index, 0]) // self.grid.inner % self.grid.tokens


def as_tensor(values: np.ndarray | None, device: torch.device) -> Tensor:
    if values is None:
        raise ValuesMissing
    own = values if values.flags.writeable and values.flags.c_contiguous and values.flags.aligned else np.array(values)
    raw = torch.from_numpy(own.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, values.dtype.name)).reshape(values.shape).to(device)


def kept_of(tensors: tuple[Stored, Stored], shape: torch.Size, device: torch.device) -> Kept | None:
    """None where the two sides kept no token in common."""
    left, right = tensors
    if left.equals(right):
        # What either side kept is the other's too.
        left = right = left if left.kept or (not right.kept and left.has_tokens) else right
    if left.kept and right.kept:
        whole = [as_tensor(one.load(), device).reshape(shape) for one in (left, right)]
        return Kept((whole[0], whole[1]))
    found = [None if one.kept else one.tokens() for one in (left, right)]
    grid = max((one.grid for one in found if one), key=lambda grid: grid.tokens, default=None)
    if grid is None:
        return None
    ours, theirs = (_on_grid(one, stored, grid) for one, stored in zip(found, (left, right), strict=True))
    if ours is None or theirs is None:
        return None
    values = as_tensor(ours[0], device), as_tensor(theirs[0], device)
    if values[0].numel() == math.prod(shape):
        return Kept((values[0].reshape(shape), values[1].reshape(shape)))
    places = _places(grid, shape[-1], device)
    matrices = [one.transpose(0, 1).reshape(places.shape) for one in values]
    norms = None if ours[1] is None or theirs[1] is None else (ours[1], theirs[1])
    return Kept((matrices[0], matrices[1]), places, grid, norms)


def _on_grid(tokens: Tokens | None, stored: Stored, grid: Grid) -> tuple[np.ndarray, np.ndarray | None] | None:
    """A side's values at the tokens that this grid keeps, and its norms."""
    wanted = kept_tokens(grid)
    if tokens is None:
        if (whole := stored.load()) is None:
            return None
        whole = whole.reshape(grid)
        with np.errstate(all="ignore"):
            return whole[:, wanted], grouped(np.sqrt(np.square(whole.astype(np.float64)).sum((0, 2))), grid)
    if tokens.grid == grid:
        return tokens.values, tokens.norms
    # The other side has flattened heads into tokens, so each token that it kept is a part of one that this side kept.
    parts, rest = divmod(tokens.grid.inner, grid.inner)
    own = kept_tokens(tokens.grid)
    if rest or tokens.grid.outer != grid.outer or not np.isin(wanted // parts, own).all():
        return None
    rows = np.searchsorted(own, wanted // parts) * parts + wanted % parts
    return tokens.values.reshape(grid.outer, -1, grid.inner)[:, rows], None


@lru_cache(maxsize=64)
def _places(grid: Grid, last: int, device: torch.device) -> Tensor:
    """A row of the matrix is a pixel with its channels, or else a run along the last dimension, such as a head."""
    outer, inner = np.arange(grid.outer)[:, None], np.arange(grid.inner)
    places = (outer * grid.tokens + kept_tokens(grid)[:, None, None]) * grid.inner + inner
    width = grid.outer if grid.inner == 1 else last if grid.inner % last == 0 else grid.inner
    return torch.from_numpy(places.reshape(-1, width)).to(device)
