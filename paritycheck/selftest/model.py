"""A small DiT of torch's own layers, with a choice of kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS, _HEAD = 16, 32


@dataclass(frozen=True)
class Config:
    width: int
    depth: int


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(query, key, value).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Dit(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.config = Config(width, depth)
        self.embed, self.time = nn.Conv2d(CHANNELS, width, 2, stride=2), nn.Linear(1, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 4 * CHANNELS)

    def forward(self, hidden_states: Tensor, timestep: Tensor) -> Tensor:
        x = self.embed(hidden_states).flatten(2).mT + self.time(timestep[:, None, None])
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def use_other_kernels(dit: Dit) -> None:
    """Eager attention, and each bias added in a step of its own. Both are sound."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.mT * _HEAD**-0.5).softmax(-1) @ value

    for module in dit.modules():
        if isinstance(module, Block):
            vars(module)["attend"] = attend
        elif isinstance(module, nn.Linear):
            vars(module)["forward"] = lambda x, layer=module: F.linear(x, layer.weight) + layer.bias


class Echo(nn.Module):
    """Its one module returns what it is given, which is then overwritten, as an operator in place may do."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Identity()

    def forward(self, hidden_states: Tensor) -> Tensor:
        self.inner(hidden_states.clone(memory_format=torch.preserve_format)).zero_()
        return hidden_states[:, :1] + 1
