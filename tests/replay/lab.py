"""An engine and a trainer in one process: a small SD3 with LoRA, CFG and an SDE step."""

import copy
import math
from dataclasses import dataclass

import torch
from diffusers import SD3Transformer2DModel
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import save_file

import paritycheck
from tests.replay.kernels import KERNELS, with_outliers

SIGMAS = torch.tensor([1.0, 0.9, 0.75, 0.55, 0.3, 0.1, 0.0])
# That is 100 image tokens, of which a default dump keeps eight.
SIDE = 20


def sde_step(model_output, sample, sigmas, step_index, noise_level, prev_sample=None, drift=1.0):
    now, following = (sigmas[index].view(-1, 1, 1, 1) for index in (step_index, step_index + 1))
    dt, x, v = following - now, sample.float(), model_output.float()
    std = noise_level * torch.sqrt(now / (1 - now.clamp(max=0.9)))
    mean = x * (1 + std**2 / (2 * now) * dt) + v * (1 + std**2 * (1 - now) / (2 * now)) * dt * drift
    spread = std * torch.sqrt(-dt)
    if prev_sample is None:
        prev_sample = mean + spread * torch.randn(x.shape)
    density = -((prev_sample - mean) ** 2) / (2 * spread**2) - torch.log(spread) - math.log(2 * math.pi) / 2
    return prev_sample, density.flatten(1).mean(1), mean, std


def plain_cfg(positive, negative, scale=4.5):
    return negative + scale * (positive - negative)


def make_dit(seed, dtype, blocks=2, outliers=False):
    torch.manual_seed(seed)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "caption_projection_dim": 64, "pos_embed_max_size": 10}
    dit = SD3Transformer2DModel(
        SIDE, num_layers=blocks, joint_attention_dim=32, pooled_projection_dim=32, qk_norm="rms_norm", **sizes
    )
    if outliers:
        with_outliers(dit)
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_k", "to_out.0"]), dit)
    for name, weight in dit.named_parameters():
        if "lora_B" in name or ".attn.norm_" in name:
            torch.nn.init.normal_(weight, mean=float("norm_" in name), std=0.05)
        weight.data = weight.data.to(dtype)
    return dit


def save_checkpoint(dit, folder):
    """As if the model had been loaded from there."""
    weights = {name.replace(".base_layer", ""): one for name, one in dit.state_dict().items() if "lora_" not in name}
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    dit.register_to_config(_name_or_path=str(folder))


@dataclass
class Side:
    dit: torch.nn.Module
    dtype: torch.dtype
    guide: object = plain_cfg
    noise_level: float = 0.7
    drift: float = 1.0
    # Called with the step and the DiT's arguments, which it may change.
    before: object = None
    joint: bool = True

    def predict(self, latent, step, conds):
        inputs = {
            "hidden_states": latent.to(self.dtype).repeat(2, 1, 1, 1),
            "timestep": (SIGMAS[step] * 952.7).repeat(2),
            **conds,
        }
        if self.before:
            self.before(step, inputs)
        calls = [inputs] if self.joint else [{name: one[i : i + 1] for name, one in inputs.items()} for i in (0, 1)]
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            return self.guide(*torch.cat([self.dit(**call, return_dict=False)[0] for call in calls]).chunk(2))


class Lab:
    def __init__(self, *kernels, seed=0, dtype=torch.bfloat16, **model):
        self.seed, self.dtype = seed, dtype
        dit = make_dit(seed, dtype, **model)
        self.train, self.rollout = Side(dit, dtype), Side(copy.deepcopy(dit), dtype)
        for name in kernels:
            KERNELS[name](self.rollout.dit)

    def run(self, out, steps=1, **options):
        """A default dump, unless the options say otherwise. The base weights are in a checkpoint beside it."""
        self.checkpoint = out.with_name(f"{out.name}-checkpoint")
        save_checkpoint(self.train.dit, self.checkpoint)
        self.rollout.dit.register_to_config(_name_or_path=str(self.checkpoint))
        torch.manual_seed(self.seed)
        conds = {"encoder_hidden_states": torch.randn(2, 8, 32), "pooled_projections": torch.randn(2, 32)}
        conds = {name: one.to(self.dtype) for name, one in conds.items()}
        latents = [torch.randn(1, 16, SIDE, SIDE)]
        paritycheck.attach(self.rollout.dit, out, side="rollout", taps=[f"{__name__}:sde_step"], **options)
        paritycheck.attach(self.train.dit, side="train")
        try:
            for side in (self.rollout, self.train):
                for step in range(steps):
                    with torch.set_grad_enabled(side is self.train):
                        output = side.predict(latents[step], step, conds)
                        scored = latents[step + 1] if side is self.train else None
                        drawn = sde_step(
                            output, latents[step], SIGMAS, torch.tensor([step]), side.noise_level, scored, side.drift
                        )[0]
                    latents += [drawn] * (scored is None)
        finally:
            paritycheck.detach()
        return out

    def judge(self, out, accept="rounding", **options):
        return paritycheck.compare(self.run(out, **options), accept=accept)


def run_both(out, train, rollout, inputs, **options):
    """One call of any model on each side."""
    paritycheck.attach(rollout, out, side="rollout", **{"values": "sample"} | options)
    paritycheck.attach(train, side="train")
    try:
        with torch.no_grad():
            rollout(**inputs)
        train(**inputs)
    finally:
        paritycheck.detach()
    return out
