"""A whole GRPO loop on a tiny random SD3, for the tutorial. It has one bug, and it does not import paritycheck."""

import torch
from diffusers import SD3Transformer2DModel
from torch import Tensor

SIGMAS = torch.tensor([0.9131, 0.8577, 0.7902, 0.7138])
STEPS, SAMPLES = len(SIGMAS) - 1, 4

torch.manual_seed(0)
model = SD3Transformer2DModel(
    sample_size=8,
    in_channels=4,
    out_channels=4,
    num_layers=2,
    attention_head_dim=8,
    num_attention_heads=2,
    joint_attention_dim=16,
    caption_projection_dim=16,
    pooled_projection_dim=8,
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
text, pooled = torch.randn(SAMPLES, 6, 16), torch.randn(SAMPLES, 8)


def sde_step(
    model_output: Tensor, sample: Tensor, sigma: Tensor, sigma_next: Tensor, prev_sample: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Draw the next latent, or score the one that is given."""
    dt, std = sigma_next - sigma, 0.7 * torch.sqrt(sigma / (1 - sigma))
    mean = sample * (1 + std**2 / (2 * sigma) * dt) + model_output * (1 + std**2 * (1 - sigma) / (2 * sigma)) * dt
    noise = torch.distributions.Normal(mean, std * torch.sqrt(-dt))
    prev_sample = noise.sample() if prev_sample is None else prev_sample
    return prev_sample, noise.log_prob(prev_sample).mean((1, 2, 3)), mean, std


@torch.no_grad()
def rollout() -> tuple[list[Tensor], list[Tensor]]:
    latents, log_probs = [torch.randn(SAMPLES, 4, 8, 8)], []
    for step in range(STEPS):
        timestep = (1000 * SIGMAS[step]).repeat(SAMPLES)
        velocity = model(latents[step], text, pooled, timestep).sample
        following, log_prob, _, _ = sde_step(velocity, latents[step], SIGMAS[step], SIGMAS[step + 1])
        latents.append(following)
        log_probs.append(log_prob)
    return latents, log_probs


def train(latents: list[Tensor], old_log_probs: list[Tensor]) -> None:
    rewards = latents[-1].mean((1, 2, 3))
    advantages = (rewards - rewards.mean()) / rewards.std()
    for step in range(STEPS):
        timestep = (1000 * SIGMAS[step]).repeat(SAMPLES)
        velocity = model(latents[step], text, pooled, timestep.bfloat16()).sample
        _, log_prob, _, _ = sde_step(velocity, latents[step], SIGMAS[step], SIGMAS[step + 1], latents[step + 1])
        ratio = torch.exp(log_prob - old_log_probs[step])
        torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - 1e-4, 1 + 1e-4)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


for _ in range(2):
    train(*rollout())
