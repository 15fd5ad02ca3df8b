import numpy as np
import pytest
import torch

from paritycheck.paired.rewards import jpeg_size
from paritycheck.paired.step import sde_step_with_logprob
from paritycheck.paired.trainer import grpo


def test_advantages_are_taken_within_each_group():
    found = grpo.advantages(torch.tensor([1.0, 2.0, 3.0, 50.0, 50.0, 50.0]), group_size=3)
    assert found.tolist() == pytest.approx([-1, 0, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("gap", "advantage", "gradient"),
    [(0.0, 2.0, -2.0), (0.01, 2.0, 0.0), (-0.01, 2.0, -1.98), (-0.01, -2.0, 0.0), (0.01, -2.0, 2.02)],
)
def test_the_clip_stops_only_a_step_that_has_gone_far_enough(gap, advantage, gradient):
    new = torch.tensor([gap], requires_grad=True)
    grpo.clipped_loss(new, torch.zeros(1), torch.tensor([advantage]), clip_range=1e-4).sum().backward()
    assert new.grad.item() == pytest.approx(gradient, abs=1e-3)


def test_metrics_of_an_update():
    engine = torch.tensor([[1.0, -4.0], [2.0, 2.0]])
    error = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    rows = grpo.row_metrics(torch.tensor([-0.002, 0.0]), torch.zeros(2), engine + error, engine, clip_range=1e-4)
    assert grpo.reduce_metrics({name: values.tolist() for name, values in rows.items()}) == pytest.approx(
        {
            "log_prob_mean_abs_diff": 0.001,
            "approx_kl": 1e-6,
            "ratio_abs_minus_1": 0.000999,
            "clipfrac": 0.5,
            "model_output_mean_abs_diff": 0.25,
            "model_output_max_abs_diff": 1.0,
            "model_output_rel_max": 0.25,
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("step", [0, 1, 2])
def test_the_sde_log_prob_is_a_normal_density(step):
    output, latent, following = torch.randn(3, 2, 4, 5, generator=torch.Generator().manual_seed(0))
    sigmas = torch.tensor([1.0, 0.8, 0.3, 0.0])
    _, log_prob, mean, std = sde_step_with_logprob(
        output, latent, following, sigmas, torch.full((2,), step), 0.7, "sde"
    )
    normal = torch.distributions.Normal(mean, std)
    torch.testing.assert_close(log_prob, normal.log_prob(following).mean((1, 2)))


def test_the_default_reward_prefers_a_plain_picture():
    noise = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), dtype=np.uint8)
    assert jpeg_size(noise, "") < jpeg_size(np.zeros_like(noise), "") < 0
    assert jpeg_size(noise[[0, 0]], "") == jpeg_size(noise[:1], "")
