"""Cut a row's kept tokens and norms out of a tensor, wherever it lies."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.tokens import Grid, grouped, kept_tokens, pack
from paritycheck.hooks.tensors.memory import unobserved

_AS_NUMPY = {"bfloat16": "u2", "float16": "f2", "float32": "f4", "float64": "f8"}


@functools.lru_cache(maxsize=256)
def _kept(grid: Grid, place: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(kept_tokens(grid)).to(place)


def cut(tensor: Tensor, row: int, grid: Grid) -> tuple[Tensor, Tensor]:
    """Of a dense tensor: the kept tokens, and the norm of each group of tokens in float32."""
    with unobserved():
        part = tensor.detach().view(-1, *grid)[row]
        norms = torch.linalg.vector_norm(part, dim=(0, 2), dtype=torch.promote_types(part.dtype, torch.float32))
        if grid.group > 1:
            padded = torch.nn.functional.pad(norms, (0, grid.groups * grid.group - grid.tokens))
            norms = torch.linalg.vector_norm(padded.view(grid.groups, grid.group), dim=1)
        return part.index_select(1, _kept(grid, part.device)), norms.float()


@dataclass(frozen=True, slots=True)
class Cutter:
    """The same from a row's bytes on the host, where each of torch's operators would cost more than all of this.

    Between two modules every line runs on cold caches, so `take` leaves all that it can to `finish`.
    """

    grid: Grid
    dtype: str
    kept: np.ndarray

    def take(self, row: memoryview) -> tuple[np.ndarray, np.ndarray]:
        """The kept tokens, and each token's sum of squares."""
        wide = values = np.ndarray(self.grid, self.dtype, row)
        if self.dtype == "u2":
            wide = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        elif self.dtype == "f2":
            wide = values.astype(np.float32)
        return values.take(self.kept, 1), np.einsum("ijk,ijk->j", wide, wide)

    def finish(self, kept: np.ndarray, squares: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return pack(self.grid, kept.data, grouped(np.sqrt(squares), self.grid).astype(np.float32).data)


def cutter(dtype: str, grid: Grid) -> Cutter:
    return Cutter(grid, _AS_NUMPY[dtype], kept_tokens(grid))
