"""Tensors whose errors are not many independent draws: a table of sines, padded prompts and narrow tokens."""

import math
import random

import pytest
import torch

from paritycheck.measure.limits import unit_of
from paritycheck.replay.forward.measure import measure

FREQUENCIES = {
    "exp": lambda share: torch.exp(-math.log(10000) * share),
    "power": lambda share: 10000**-share,
    "reciprocal": lambda share: 1 / 10000**share,
}
TIMESTEPS = torch.tensor(random.Random(0).sample(range(1000, 1_000_000), 100)) / 1000


def sines(timestep, dtype=torch.float32, form="exp"):
    """One token, whose errors grow with the angle and vanish at each crest."""
    angles = timestep.to(dtype).reshape(1, 1) * FREQUENCIES[form](torch.arange(128, dtype=dtype) / 128)
    return torch.cat([angles.cos(), angles.sin()], -1)


def excess(left, right, form="exp", gain=1.0):
    captured = sines(left).double(), (sines(right, form=form) * gain).double()
    exact = sines(left, torch.float64), sines(right, torch.float64)
    return measure(captured, exact, sines(right), unit_of("float32"), torch.finfo().tiny).excess


@pytest.mark.parametrize("form", ["power", "reciprocal"])
def test_another_formula_for_the_frequencies_is_rounding(form):
    assert [float(timestep) for timestep in TIMESTEPS if excess(timestep, timestep, form)] == []


def test_a_side_that_is_given_a_rounded_timestep_has_no_error_of_its_own():
    assert [float(timestep) for timestep in TIMESTEPS if excess(timestep.bfloat16(), timestep)] == []


def test_a_thousandth_too_much_is_still_a_fault():
    assert all(excess(timestep, timestep, gain=1.001).side == 1 for timestep in TIMESTEPS)


def rms_norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def padded(seed, words, pads, width=256):
    torch.manual_seed(seed)
    return torch.cat([3 * torch.randn(1, width).repeat(pads, 1), torch.randn(words, width)]).bfloat16()


def excess_in_norm(x, rollout):
    exact = rms_norm(x.float())
    train = exact.bfloat16().float()
    captured = train, rollout.bfloat16().float()
    return measure(captured, (exact, exact), train, unit_of("bfloat16"), torch.finfo().tiny).excess


@pytest.mark.parametrize(("words", "pads"), [(30, 482), (0, 154), (8, 69)])
def test_a_rounded_factor_that_padding_repeats_is_no_bias(words, pads):
    for seed in range(30):
        x = padded(seed, words, pads)
        assert excess_in_norm(x, rms_norm(x)) is None
        assert excess_in_norm(x, rms_norm(x.float()) * 1.01).gain == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize(
    ("place", "error", "test", "index"),
    [(200, 0.02, "token", 200), (490, 0.02, "token", 490), ((490, 7), 0.2, "element", 490 * 1536 + 7)],
)
def test_a_fault_among_padding_keeps_its_place(place, error, test, index):
    x = padded(0, 300, 482, width=1536)
    wrong = rms_norm(x.float())
    wrong[place] += error
    excess = excess_in_norm(x, wrong)
    assert (excess.test, excess.index) == (test, index)


def test_the_worst_of_many_narrow_tokens_is_held_closely():
    for seed in range(30):
        x = padded(seed, 144, 0, width=16)
        assert excess_in_norm(x, rms_norm(x.float()).half()) is None
        wrong = rms_norm(x.float())
        wrong[23] *= 1.014
        assert excess_in_norm(x, wrong).index == 23
