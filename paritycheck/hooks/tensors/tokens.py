"""Cut a row's kept tokens and norms out of a tensor, wherever it lies."""

import functools

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.tokens import Grid, grouped, kept_tokens
from paritycheck.hooks.tensors.memory import unobserved

_AS_NUMPY = {torch.bfloat16: "u2", torch.float16: "f2", torch.float32: "f4", torch.float64: "f8"}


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


def cut_on_host(row: memoryview, dtype: torch.dtype, grid: Grid) -> tuple[memoryview, memoryview]:
    """The same from a row's bytes. Each of torch's operators would cost more than all of this."""
    values = np.frombuffer(row, _AS_NUMPY[dtype]).reshape(grid)
    kept = values.take(kept_tokens(grid), axis=1)
    if dtype is torch.bfloat16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    elif dtype is torch.float16:
        values = values.astype(np.float32)
    with np.errstate(all="ignore"):
        norms = grouped(np.sqrt(np.einsum("ijk,ijk->j", values, values)), grid)
        return kept.data, norms.astype(np.float32).data
