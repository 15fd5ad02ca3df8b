"""What a GPU does otherwise than the CPU must neither hide a fault nor raise an alarm."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paritycheck
from paritycheck.hooks.capture import process
from paritycheck.numerics.casts import relate
from paritycheck.replay.forward.devices import full_precision
from tests.replay.kernels import gain, patch
from tests.replay.lab import Lab

CUDA = {"device": "cuda", "tf32_conv": True, "tf32_matmul": False}


def on_cuda(**flags):
    return mock.patch.object(process, "flags", lambda device: CUDA | flags)


def tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def convolution_in_tf32(dit):
    patch(dit.pos_embed.proj, lambda conv, x: conv._conv_forward(tf32(x), tf32(conv.weight), conv.bias))


def linear_in_tf32(dit):
    patch(dit.context_embedder, lambda linear, x: F.linear(tf32(x), tf32(linear.weight), linear.bias))


@pytest.mark.parametrize(
    ("flags", "change", "site"),
    [
        ({}, gain("transformer_blocks.0.ff.net.2", 1.00005), "transformer_blocks.0.ff.net.2"),
        ({}, convolution_in_tf32, None),
        ({}, linear_in_tf32, "context_embedder"),
        ({"NVIDIA_TF32_OVERRIDE": "0"}, convolution_in_tf32, "pos_embed.proj"),
        ({"tf32_matmul": True}, linear_in_tf32, None),
        ({"tf32_matmul": True, "tf32_conv": False}, convolution_in_tf32, "pos_embed.proj"),
        ({"tf32_matmul": True}, gain("transformer_blocks.0.norm2", 1.00005), "transformer_blocks.0.norm2"),
    ],
)
def test_tf32_excuses_its_own_products_alone(tmp_path, flags, change, site):
    lab = Lab(dtype=torch.float32, blocks=2)
    change(lab.rollout.dit)
    with on_cuda(**flags):
        result = lab.judge(tmp_path, values="all")
    assert result.verdict == ("mismatch" if site else "equivalent")
    if site:
        assert result.findings[0].site == site
    assert paritycheck.compare(tmp_path).findings[0].cause == ("unknown" if site else "kernel")


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.scale = 1 / 1000

    def forward(self, hidden_states, timestep):
        return self.layer(hidden_states * (timestep * torch.tensor(self.scale)))


@pytest.mark.parametrize(("off", "verdict"), [(1.0, "parity"), (1.000001, "mismatch")])
def test_a_timestep_may_be_divided_as_cuda_does(tmp_path, off, verdict):
    engine = Timed()
    trainer, latents, steps = copy.deepcopy(engine), torch.randn(16, 1, 8), torch.linspace(990.3, 10.7, 16)
    trainer.scale = 1.0
    divided = steps * torch.tensor(1 / 1000)
    assert (divided != steps / 1000).sum() > 4
    paritycheck.attach(engine, tmp_path, side="rollout")
    paritycheck.attach(trainer, side="train")
    try:
        with on_cuda(engine="sglang"), torch.no_grad():
            for latent, step in zip(latents, steps, strict=True):
                engine(latent, step[None])
        with on_cuda():
            for latent, step in zip(latents, divided * off, strict=True):
                trainer(latent, step[None])
    finally:
        paritycheck.detach()
    assert paritycheck.compare(tmp_path).verdict == verdict


def test_a_division_on_cuda_is_recognised_bit_for_bit():
    steps = np.linspace(990.3, 10.7, 64, dtype=np.float32)
    reciprocal = np.float32(1 / 1000)
    for made in (steps * reciprocal * np.float32(1000), steps * np.float32(1000) * reciprocal):
        relation = relate(made, steps)
        assert relation.exact and "divided" in relation.how


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_replay_turns_tf32_off_by_the_newer_switch(device):
    backend = (torch.backends.cuda if device == "cuda" else torch.backends.mkldnn).matmul
    before, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        with full_precision(torch.device(device)):
            assert backend.fp32_precision == "ieee"
        assert backend.fp32_precision == "tf32"
    finally:
        backend.fp32_precision = before
