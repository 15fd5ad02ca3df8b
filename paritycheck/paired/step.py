"""The step: the distribution of the next latent, and the log-prob of one that is given or drawn."""

import math

import torch
from torch import Tensor

_LOG_SQRT_2PI = math.log(math.sqrt(2 * math.pi))


def sde_step_with_logprob(
    model_output: Tensor,
    sample: Tensor,
    prev_sample: Tensor | None,
    sigmas: Tensor,
    steps: Tensor,
    noise_level: float,
    sde_type: str,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return prev_sample, log_prob, prev_sample_mean and the noise's std. The order of operations is sglang's.

    Without a `prev_sample`, one is made from `noise`, which is standard normal.
    """
    velocity, latent = model_output.float(), sample.float()
    per_row = (-1, *[1] * (latent.dim() - 1))
    sigma, following = sigmas[steps].view(per_row), sigmas[steps + 1].view(per_row)
    if sde_type == "cps":
        std = following * math.sin(noise_level * math.pi / 2)
        clean, noisy = latent - sigma * velocity, latent + velocity * (1 - sigma)
        mean = clean * (1 - following) + noisy * torch.sqrt(following**2 - std**2)
    else:
        dt = following - sigma
        below_one = torch.where(torch.isclose(sigma, torch.ones_like(sigma)), sigmas[1], sigma)
        std_dev_t = torch.sqrt(sigma / (1 - below_one)) * noise_level
        variance, std = std_dev_t**2, std_dev_t * torch.sqrt(-dt)
        mean = latent * (1 + variance / (2 * sigma) * dt) + velocity * (1 + variance * (1 - sigma) / (2 * sigma)) * dt
    if prev_sample is None:
        assert noise is not None
        prev_sample = mean + std * noise
    density = -((prev_sample.float() - mean) ** 2)
    if sde_type != "cps":
        density = density / (2 * std**2) - torch.log(std) - _LOG_SQRT_2PI
    return prev_sample, density.flatten(1).mean(1), mean, std
