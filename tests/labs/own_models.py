"""Denoisers as research code has them, and the models around them that are no denoisers."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

WIDTH, CHANNELS, TEXT = 16, 4, 16


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, WIDTH)

    def forward(self, t):
        return self.out(torch.sin(t.float().reshape(-1, 1) * torch.logspace(-2, 1, 8)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.to_v, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, t):
        return x + self.out(torch.tanh(self.to_v(self.norm(x)) + t))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock, self.text, self.embed = Clock(), nn.Linear(TEXT, WIDTH), nn.Linear(CHANNELS, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, CHANNELS)

    def predict(self, x, shift):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, shift)
        return self.head(x)

    def forward(self, x, t, text):
        return self.predict(x, (self.clock(t) + self.text(text).mean(1))[:, None])


class Ported(nn.Module):
    """`Net` written again: it takes a list of latents, padded text and the time from 1 down, and negates its output."""

    predict = Net.predict

    def __init__(self, net):
        super().__init__()
        for name, child in net.named_children():
            self.add_module(name, child)

    def forward(self, hidden_states, encoder_hidden_states, timestep):
        shift = self.clock(1000 - timestep) + self.text(encoder_hidden_states[:, :5].contiguous()).mean(1)
        return list(-self.predict(torch.stack(hidden_states), shift[:, None]))


class Nameless(Net):
    """The text comes first, and no name says what an argument is."""

    def forward(self, a, b, u, w):
        return self.predict(b.flatten(1, 2), (self.clock(w + u) + self.text(a).mean(1))[:, None]).view_as(b)


@dataclass
class Stream:
    positions: torch.Tensor
    latent: torch.Tensor
    timesteps: torch.Tensor
    context: torch.Tensor


class TwoStreams(Net):
    """Each stream is a dataclass, with a timestep for each token."""

    def forward(self, video, audio):
        def predict(stream):
            shift = self.clock(stream.timesteps).view(*stream.latent.shape[:2], -1) + stream.positions
            return self.predict(stream.latent, shift + self.text(stream.context).mean(1, keepdim=True))

        return predict(video), predict(audio)


class Packed(Net):
    def forward(self, tokens, cu_seqlens, sigma, text, cu_seqlens_text):
        text = self.text(text)
        pooled = torch.stack([text[start:end].mean(0) for start, end in pairwise(cu_seqlens_text.tolist())])
        return self.predict(tokens, (self.clock(sigma) + pooled).repeat_interleave(cu_seqlens.diff(), 0))


class TokensFirst(Net):
    def forward(self, x, t, text):
        return self.predict(x, self.clock(t) + self.text(text).mean(0))


class Preconditioned(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, sigma, text):
        return self.net(x / (sigma[:, None, None] ** 2 + 1).sqrt(), sigma.log() / 4, text)


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(TEXT, TEXT)

    def forward(self, embeddings, mask, lengths):
        return self.layer(embeddings) * mask[..., None]


class Decoder(nn.Module):
    """A VAE's decoder may take a timestep too, and pass it to its blocks."""

    def __init__(self):
        super().__init__()
        self.block, self.up = Refiner(), nn.Linear(CHANNELS, 48)

    def forward(self, sample, timestep):
        return self.up(self.block(sample, timestep))


class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(CHANNELS, CHANNELS)

    def forward(self, x, timestep):
        return self.layer(x) + timestep[:, None, None]


class Reward(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(CHANNELS, 1)

    def forward(self, latent, t):
        return self.score(latent).mean((1, 2)) * t
