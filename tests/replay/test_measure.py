"""A timestep's table of sines in fp32: one token, whose errors grow with the angle and vanish at each crest."""

import math
import random

import pytest
import torch

from paritycheck.replay.forward.measure import measure
from paritycheck.replay.readings import unit_of

FREQUENCIES = {
    "exp": lambda share: torch.exp(-math.log(10000) * share),
    "power": lambda share: 10000**-share,
    "reciprocal": lambda share: 1 / 10000**share,
}
TIMESTEPS = torch.tensor(random.Random(0).sample(range(1000, 1_000_000), 100)) / 1000


def sines(timestep, dtype=torch.float32, form="exp"):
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
