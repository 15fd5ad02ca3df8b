"""A digest is of a tensor's elements in C order, however they lie in memory."""

import random

import pytest
import torch
from torch import nn

from paritycheck import attach
from paritycheck.dump.fingerprints import CHUNK, digest
from tests.hooks.support import events

DTYPES = (torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128)


class Carrier(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Identity()

    def forward(self, hidden_states, others):
        for other in others():
            self.inner(other)
        return hidden_states


def _some_view(chance, batch):
    sizes = [batch, *(chance.choice((1, 2, 3, 32, 64, 128)) for _ in range(chance.randint(1, 2))), chance.randint(1, 4)]
    dtype = chance.choice(DTYPES)
    order = chance.sample(range(len(sizes)), len(sizes))
    step, margin = chance.choice((1, 1, 2)), chance.choice((0, 0, 1))
    stored = [sizes[axis] for axis in order]
    stored[-1] = stored[-1] * step + margin
    view = torch.randint(256, (*stored[:-1], stored[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
    view = view[..., margin::step].permute(*map(order.index, range(len(sizes))))
    return view[:, :1].expand(sizes) if chance.random() < 0.15 else view


def _row_digests(tensor):
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return [digest(row.reshape(-1).view(torch.uint8).numpy().data) for row in packed]


def _recorded(out, batch, tensors, values="boundary"):
    model = Carrier()
    attach(model, out, values=values)
    model(torch.ones(batch, 2), lambda: tensors)
    (call,) = events(out)
    sites = ["inner", *(f"inner#{count}" for count in range(2, len(tensors) + 1))]
    return [[call.site(row, site).digest for row in range(batch)] for site in sites]


@pytest.mark.parametrize(("batch", "values"), [(1, "boundary"), (1, "all"), (3, "boundary")])
def test_permuted_sliced_and_expanded_views(out, batch, values):
    chance = random.Random(batch)
    views = [_some_view(chance, batch) for _ in range(300)]
    assert any(view.nbytes > 2 * CHUNK * batch and not view.is_contiguous() for view in views)
    assert _recorded(out, batch, views, values) == [*map(_row_digests, views)]


def test_a_conjugation_or_negation_that_is_still_to_be_done(out):
    numbers = torch.randn(1, 8, 4, dtype=torch.complex64)
    real = numbers.real.clone()
    tensors = [numbers, numbers.conj(), numbers.imag, numbers.conj().imag, real, real._neg_view()]
    found = _recorded(out, 1, tensors)
    assert found == [*map(_row_digests, tensors)] and len({row[0] for row in found}) == len(tensors)


@pytest.mark.parametrize("left", [0, 64])
@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.t, lambda tensor: tensor[:, 4:]])
def test_a_tensor_that_outreaches_its_storage_is_left_out_and_never_read(out, view, left):
    whole, freed = torch.ones(64, 64), view(torch.ones(64, 64))
    freed.untyped_storage().resize_(left)
    model = Carrier()
    attach(model, out)
    model(torch.ones(1, 2), lambda: [whole, freed])
    (call,) = events(out)
    assert "inner" in call.table.index and "inner#2" not in call.table.index
    assert any(note.startswith("inner#2 was left out") for note in call.folder.notes)
    # FSDP frees and refills the storages that it gathers into.
    assert whole.untyped_storage().resizable()
