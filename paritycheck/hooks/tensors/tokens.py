"""Cut a row's kept tokens and norms out of a tensor, wherever it lies."""

import functools

import torch
from torch import Tensor

from paritycheck.dump.tokens import Grid, kept_tokens
from paritycheck.hooks.tensors.memory import unobserved


@functools.lru_cache(maxsize=256)
def _kept(grid: Grid, place: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(kept_tokens(grid)).to(place)


def cut(tensor: Tensor, row: int, grid: Grid) -> tuple[Tensor, Tensor]:
    """Of a dense tensor: the kept tokens, and each token's norm in float32."""
    with unobserved():
        part = tensor.detach().view(-1, *grid)[row]
        wide = torch.promote_types(part.dtype, torch.float32)
        norms = torch.linalg.vector_norm(part, dim=(0, 2), dtype=wide).float()
        return part.index_select(1, _kept(grid, part.device)), norms
