"""A model of no library: a module that is called twice, a tuple, a mask, a plain argument and a convolution."""

import torch
import torch.nn.functional as F
from torch import nn


class Mixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.LayerNorm(width)
        self.eager = False

    def forward(self, x, mask, *, strength):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if self.eager:
            mixed = (q @ k.mT * q.shape[-1] ** -0.5 + mask).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask)
        update = self.out(mixed)
        x = x.clone()
        x += strength * update
        return x, None, {"update": update}


class Looped(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.mixer, self.head = nn.Conv1d(8, width, 3, padding=1), Mixer(width), nn.Linear(width, 8)

    def forward(self, hidden_states, conds, keep, options):
        x = self.embed(hidden_states).mT + conds[0][:, None] * conds[1][:, None]
        mask = torch.zeros(keep.shape, dtype=x.dtype).masked_fill(~keep, torch.finfo(x.dtype).min)[:, None]
        for _ in range(options["loops"]):
            x, _, extra = self.mixer(x, mask, strength=options["strength"])
        return self.head(x), extra["update"]


def inputs(dtype):
    torch.manual_seed(0)
    return {
        "hidden_states": torch.randn(2, 8, 24).to(dtype),
        "conds": [torch.randn(2, 32).to(dtype) for _ in range(2)],
        "keep": torch.arange(24) < torch.tensor([[24], [17]]),
        "options": {"loops": 2, "strength": 0.5},
    }
