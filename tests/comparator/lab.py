"""A small GRPO stack whose sampler is diffusers too, as in flow_grpo. Every part of either side can be replaced."""

import copy
import math
import random
from dataclasses import dataclass, field

import torch
from diffusers import SD3Transformer2DModel
from peft import LoraConfig, get_peft_model

import paritycheck

STEPS = 5
TRAINED = (0, 2)
PROMPTS = 2
SEEDS = (1, 2)


def sigma_table(shift=3.0):
    even = torch.linspace(1, 0.1, STEPS)
    return torch.cat([shift * even / (1 + (shift - 1) * even), torch.zeros(1)])


def sde_step(sigmas, model_output, steps, sample, noise_level, prev_sample=None, *, variant=None, noise=None):
    sigma, following = sigmas[steps].view(-1, 1, 1, 1), sigmas[steps + 1].view(-1, 1, 1, 1)
    dt, x, v = following - sigma, sample.float(), model_output.float()
    a = torch.sqrt(sigma / (1 - torch.where(sigma == 1, sigmas[1], sigma))) * noise_level
    mean = x * (1 + a**2 / (2 * sigma) * dt) + v * (1 + a**2 * (1 - sigma) / (2 * sigma)) * dt
    std = a * torch.sqrt(-dt)
    if variant == "reordered":
        mean = x + (v + a**2 / (2 * sigma) * (x + (1 - sigma) * v)) * dt
    elif variant == "rough root":
        std = a * torch.nextafter(torch.sqrt(-dt), torch.ones(1))
    elif variant == "half":
        mean = mean.bfloat16().float()
    elif variant == "cps":
        std = following * math.sin(noise_level * math.pi / 2)
        mean = (x - sigma * v) * (1 - following) + (x + v * (1 - sigma)) * torch.sqrt(following**2 - std**2)
    if prev_sample is None:
        prev_sample = mean + std * noise
    density = -((prev_sample - mean) ** 2) / (2 * std**2)
    if variant != "no constants":
        density = density - torch.log(std) - math.log(math.sqrt(2 * math.pi))
    return prev_sample, density.flatten(1).mean(1), mean, a if variant == "bare std" else std


def make_model():
    torch.manual_seed(0)
    dit = SD3Transformer2DModel(
        sample_size=8,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=24,
        caption_projection_dim=32,
        pooled_projection_dim=16,
        pos_embed_max_size=8,
        qk_norm="rms_norm",
    )
    config = LoraConfig(r=4, lora_alpha=8, init_lora_weights="gaussian", target_modules=["to_q", "to_k", "to_v"])
    model = get_peft_model(dit, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name or ".attn.norm_" in name:
            torch.nn.init.normal_(weight, mean=float("norm_" in name), std=0.1)
    return model


@dataclass
class Side:
    model: torch.nn.Module
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = True
    joint: bool = False
    batch: int = 1
    guidance: float = 4.5
    noise_level: float = 0.7
    variant: str | None = None
    sigmas: torch.Tensor = field(default_factory=sigma_table)
    # By argument, what is done to it on its way into the DiT.
    edits: dict = field(default_factory=dict)
    branches: tuple = ("pos", "neg")

    @property
    def dit(self):
        return self.model.base_model.model

    def module(self, path):
        return self.dit.get_submodule(path)

    def guide(self, positive, negative):
        return negative + self.guidance * (positive - negative)

    def scored(self, latent):
        return latent

    def predict(self, latents, timesteps, conds):
        calls = []
        for branch in self.branches:
            inputs = {"hidden_states": latents.to(self.dtype), "timestep": timesteps}
            inputs |= {name: torch.cat([cond[branch][name] for cond in conds]) for name in conds[0][branch]}
            calls.append({name: self.edits.get(name, lambda x: x)(value) for name, value in inputs.items()})
        if self.joint:
            calls = [{name: torch.cat([call[name] for call in calls]) for name in calls[0]}]
        with torch.autocast("cpu", self.dtype, enabled=self.autocast and self.dtype != torch.float32):
            outputs = [self.model(**call, return_dict=False)[0] for call in calls]
        outputs = outputs[0].chunk(2) if self.joint else outputs
        return self.guide(*outputs) if len(outputs) == 2 else outputs[0]


def _cond(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "encoder_hidden_states": torch.randn(1, 7, 24, generator=generator),
        "pooled_projections": torch.randn(1, 16, generator=generator),
    }


class Lab:
    rollouts = 1
    updates = 1
    values = "all"
    tapped = True
    # The sampler is the trainer's own model, and no side is named.
    one_model = False
    options = None

    def __init__(self):
        model = make_model()
        self.train, self.rollout = Side(model), Side(copy.deepcopy(model).eval())
        self.conds = [{"pos": _cond(10 + prompt), "neg": _cond(0)} for prompt in range(PROMPTS)]

    def sync(self):
        self.rollout.model.load_state_dict(self.train.model.state_dict())

    def before_update(self, rows):
        """Other passes over the rows."""

    def trained(self, rows):
        return rows

    @torch.no_grad()
    def sample(self, round_):
        """Both prompts use the same seeds, so their first steps differ by the cond alone."""
        side, rows = self.rollout, []
        for cond, seed in ((cond, seed) for cond in self.conds for seed in SEEDS):
            generator = torch.Generator().manual_seed(self.seed(seed, round_))
            latent = torch.randn(1, 16, 8, 8, generator=generator).to(side.dtype)
            for step in range(STEPS):
                timestep = side.sigmas[step : step + 1] * 1000
                output = side.predict(latent, timestep, [cond])
                noise = torch.randn(latent.shape, generator=None if self.one_model else generator)
                arguments = side.sigmas, output, torch.tensor([step]), latent, side.noise_level
                drawn, log_prob, _, _ = sde_step(*arguments, variant=side.variant, noise=noise)
                row = {"latent": latent, "timestep": timestep, "cond": cond, "step": step, "old": log_prob}
                latent = drawn.to(side.dtype)
                rows += [row | {"next": latent}] if step in TRAINED else []
        return rows

    def seed(self, seed, round_):
        return seed + 100 * round_

    def score(self, batch):
        side = self.train
        latents, timesteps, nexts = (torch.cat([row[key] for row in batch]) for key in ("latent", "timestep", "next"))
        output = side.predict(latents, timesteps, [row["cond"] for row in batch])
        steps = torch.tensor([row["step"] for row in batch])
        return sde_step(side.sigmas, output, steps, latents, side.noise_level, side.scored(nexts), variant=side.variant)

    def run(self, out):
        options = {"values": self.values, "taps": [f"{__name__}:sde_step"] * self.tapped, **(self.options or {})}
        if self.one_model:
            self.rollout.model = self.train.model
            paritycheck.attach(self.train.model, out, **options)
        else:
            paritycheck.attach(self.rollout.model, out, side="rollout", **options)
            paritycheck.attach(self.train.model, out, side="train", **options)
        self.train_for_rounds()

    def train_for_rounds(self):
        optimizer = torch.optim.AdamW([p for p in self.train.model.parameters() if p.requires_grad], lr=1e-2)
        for round_ in range(self.rollouts):
            if round_:
                self.sync()
            rows = self.trained(self.sample(round_))
            random.Random(round_).shuffle(rows)
            for update in range(self.updates):
                own = rows[update :: self.updates]
                self.before_update(own)
                for start in range(0, len(own), self.train.batch):
                    self.score(own[start : start + self.train.batch])[1].mean().backward()
                optimizer.step()
                optimizer.zero_grad()
