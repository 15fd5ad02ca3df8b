"""One rank's share of the GRPO updates on a rollout."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paritycheck.errors import InputError
from paritycheck.families import Row
from paritycheck.paired.recipe.schema import Recipe
from paritycheck.paired.step import sde_step_with_logprob
from paritycheck.paired.trainer import grpo
from paritycheck.paired.trainer.policy_model import Dit, guided_output

# A Trajectory, with the sample's reward.
Sample = Mapping[str, Any]
# The log-prob is a mean over the latent, so its gradients would underflow in fp16. A power of two rounds nothing.
_FP16_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Trainer:
    recipe: Recipe
    dits: Mapping[str, Dit]
    # With two DiTs, the second takes the timesteps below this.
    boundary: float | None
    optimizer: torch.optim.Optimizer


def train_on(trainer: Trainer, samples: Sequence[Sample], index: int) -> Iterator[dict[str, float]]:
    """Take the rollout's updates, and yield the metrics of each. Only the first is on-policy."""
    recipe = trainer.recipe
    rewards = torch.tensor([sample["reward"] for sample in samples], dtype=torch.float64)
    advantages = grpo.advantages(rewards, recipe.rollout.group_size).tolist()
    scored = [{**sample, "advantage": advantage} for sample, advantage in zip(samples, advantages, strict=True)]
    random.Random(f"{recipe.seed} {index}").shuffle(scored)
    own = scored[dist.get_rank() :: dist.get_world_size()]
    for update in range(recipe.train.updates):
        yield _update(trainer, own[update :: recipe.train.updates])


def _update(trainer: Trainer, samples: Sequence[Sample]) -> dict[str, float]:
    train, steps = trainer.recipe.train, sorted(trainer.recipe.rollout.sde_steps)
    scale = _FP16_LOSS_SCALE if trainer.recipe.dtype == "fp16" else 1.0
    rows: dict[str, list[float]] = defaultdict(list)
    # Step by step, so that all ranks are in the same DiT at once.
    for position, step in enumerate(steps):
        for start in range(0, len(samples), train.micro_batch):
            loss, new, old, metrics = _score(trainer, samples[start : start + train.micro_batch], step)
            (loss.sum() * (scale / len(samples) / len(steps))).backward()
            metrics |= {"loss": loss, f"log_prob_new_idx_{position}": new, f"log_prob_old_idx_{position}": old}
            for name, values in metrics.items():
                rows[name] += values.tolist()
    trained = [weight for weight in trainer.optimizer.param_groups[0]["params"] if weight.grad is not None]
    for weight in trained:
        weight.grad /= scale
    norm: Any = torch.nn.utils.clip_grad_norm_(trained, train.max_grad_norm)
    grad_norm = norm.full_tensor()
    if not grad_norm.isfinite():
        raise InputError(f"The gradient's norm is {grad_norm.item()}. Try dtype=bf16, or a lower train.learning_rate.")
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, dict(rows))
    gathered = {name: [value for rank in ranks for value in rank[name]] for name in rows}
    return {**grpo.reduce_metrics(gathered), "grad_norm": grad_norm.item()}


def _score(trainer: Trainer, samples: Sequence[Sample], step: int) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    recipe = trainer.recipe
    late = trainer.boundary is not None and samples[0]["timesteps"][step] < trainer.boundary
    dit = trainer.dits["transformer_2" if late else "transformer"]
    output = guided_output(
        recipe, dit, _rows(recipe, samples, step, "positive"), _rows(recipe, samples, step, "negative")
    )
    _, new, _, _ = sde_step_with_logprob(
        model_output=output,
        sample=torch.cat([sample["latents"][:, step] for sample in samples]),
        prev_sample=torch.cat([sample["latents"][:, step + 1] for sample in samples]),
        sigmas=samples[0]["sigmas"],
        steps=torch.full((len(samples),), step, device=output.device),
        noise_level=recipe.rollout.noise_level,
        sde_type=recipe.rollout.sde_type,
    )
    old = torch.cat([sample["log_probs"][:, step] for sample in samples])
    engine_output = torch.cat([sample["guided_outputs"][:, step] for sample in samples])
    advantage = new.new_tensor([sample["advantage"] for sample in samples])
    loss = grpo.clipped_loss(new, old, advantage, recipe.train.clip_range)
    return loss, new, old, grpo.row_metrics(new.detach(), old, output.detach(), engine_output, recipe.train.clip_range)


def _rows(recipe: Recipe, samples: Sequence[Sample], step: int, branch: str) -> list[Row]:
    return [
        Row(
            latent=sample["latents"][:, step],
            timestep=sample["timesteps"][step : step + 1],
            step=step,
            cond=sample[branch],
            height=recipe.rollout.height,
            width=recipe.rollout.width,
        )
        for sample in samples
        if sample[branch]
    ]
