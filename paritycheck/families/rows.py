"""Rows into batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from paritycheck.families.family import Inputs, Row

if TYPE_CHECKING:
    from torch import Tensor


def batch(tensors: Sequence[Tensor]) -> Tensor:
    """Join batches of one, padding shorter sequences with zeros on the right."""
    from torch import cat
    from torch.nn.utils.rnn import pad_sequence

    if len({tensor.shape for tensor in tensors}) == 1:
        return cat(list(tensors))
    return pad_sequence([tensor[0] for tensor in tensors], batch_first=True)


def cond_of(row: Row, name: str) -> Tensor:
    # Some pipelines pass a list, with an entry for each text encoder.
    value = row.cond[name]
    return value[0] if isinstance(value, list) else value


def plain_inputs(rows: Sequence[Row], cond: Sequence[str]) -> Inputs:
    """The latents, the timestep, and the named cond tensors, which diffusers must call what the engine calls them."""
    return Inputs(
        latents={"hidden_states": batch([row.latent for row in rows])},
        timestep={"timestep": batch([row.timestep for row in rows])},
        cond={name: batch([cond_of(row, name) for row in rows]) for name in cond},
    )
