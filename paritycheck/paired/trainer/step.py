"""The trainer's step: the distribution of the next latent, and the log-prob of the one that the engine stored."""

import math

import torch
from torch import Tensor

_LOG_SQRT_2PI = math.log(math.sqrt(2 * math.pi))


def sde_step_with_logprob(
    model_output: Tensor,
    sample: Tensor,
    prev_sample: Tensor,
    sigmas: Tensor,
    steps: Tensor,
    noise_level: float,
    sde_type: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return prev_sample, log_prob, prev_sample_mean and the noise's std. The order of operations is the engine's."""
    velocity, latent = model_output.float(), sample.float()
    per_row = (-1, *[1] * (latent.dim() - 1))
    sigma, following = sigmas[steps].view(per_row), sigmas[steps + 1].view(per_row)
    if sde_type == "cps":
        std = following * math.sin(noise_level * math.pi / 2)
        clean, noise = latent - sigma * velocity, latent + velocity * (1 - sigma)
        mean = clean * (1 - following) + noise * torch.sqrt(following**2 - std**2)
        density = -((prev_sample.float() - mean) ** 2)
    else:
        dt = following - sigma
        below_one = torch.where(torch.isclose(sigma, torch.ones_like(sigma)), sigmas[1], sigma)
        std_dev_t = torch.sqrt(sigma / (1 - below_one)) * noise_level
        variance, std = std_dev_t**2, std_dev_t * torch.sqrt(-dt)
        mean = latent * (1 + variance / (2 * sigma) * dt) + velocity * (1 + variance * (1 - sigma) / (2 * sigma)) * dt
        density = -((prev_sample.float() - mean) ** 2) / (2 * std**2) - torch.log(std) - _LOG_SQRT_2PI
    return prev_sample, density.flatten(1).mean(1), mean, std
