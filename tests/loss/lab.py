"""A GRPO loop on a toy DiT, with a choice of losses and of faults past the DiT. It needs torch alone."""

import contextlib
import math
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import paritycheck

TAP = "tests.loss.lab:tapped_step"
SIGMAS = torch.tensor([1.0, 0.9, 0.75, 0.5, 0.2])
STEPS = len(SIGMAS) - 1
WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.detached = False

    def forward(self, hidden_states, cond):
        gate = self.gate(cond)
        return hidden_states + torch.tanh(self.proj(hidden_states)) * (gate.detach() if self.detached else gate)


class Dit(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden_states, timestep, encoder_hidden_states):
        cond = encoder_hidden_states + (timestep.view(-1, 1, 1) / 1000).to(hidden_states.dtype)
        for block in self.blocks:
            hidden_states = block(hidden_states, cond)
        return self.out(hidden_states)


@dataclass(frozen=True)
class Options:
    # Whose step is tapped: "both", "rollout" or "none".
    taps: str = "none"
    fault: str = ""
    loss: str = "clipped"
    cfg: str | None = "joint"
    sde: str = "sde"
    square: str = "pow"
    # Autocast's dtype, in which the sampler also keeps its latents; and that of the master weights.
    dtype: str = "float32"
    master: str = "float32"
    checkpoint: str | None = None
    recompute: bool = False
    shared_noise: bool = False
    # How the log-probs of all steps are put into one loss, if they are.
    joined: str | None = None
    batch: int = 4
    tokens: int = 144
    epochs: int = 1
    rate: float = 1e-2
    clip: float | None = None
    rows: float = 1.0
    seed: int = 0


def step(model_output, sample, sigma, sigma_next, prev_sample=None, noise_level=0.7, sde_type="sde", form=Options()):
    velocity, latent, dt = model_output.float(), sample.float(), sigma_next - sigma
    if sde_type == "cps":
        std = sigma_next * math.sin(noise_level * math.pi / 2)
        clean, noise = latent - sigma * velocity, latent + (1 - sigma) * velocity
        mean = clean * (1 - sigma_next) + noise * torch.sqrt(sigma_next**2 - std**2)
    else:
        variance = noise_level**2 * sigma / (1 - sigma.clamp(max=0.9))
        mean = latent * (1 + variance / (2 * sigma) * dt) + velocity * (1 + variance * (1 - sigma) / (2 * sigma)) * dt
        std = torch.sqrt(variance * -dt)
    if prev_sample is None:
        prev_sample = mean + std * torch.randn_like(mean)
    residual = prev_sample.float() - mean
    squares = {
        "pow": lambda: residual**2,
        "product": lambda: residual * residual,
        "mse": lambda: nn.functional.mse_loss(mean, prev_sample.float(), reduction="none"),
        "scaled": lambda: (residual / std).square() * std**2,
        "masked": lambda: (residual * (torch.arange(WIDTH) > 3)) ** 2,
    }[form.square]()
    density = -squares if sde_type == "cps" else -squares / (2 * std**2) - torch.log(std * math.sqrt(2 * math.pi))
    return prev_sample, density.flatten(1).sum(1) if form.loss == "summed" else density.flatten(1).mean(1), mean, std


def tapped_step(model_output, sample, sigma, sigma_next, prev_sample=None, noise_level=0.7, sde_type="sde", form=None):
    return step(model_output, sample, sigma, sigma_next, prev_sample, noise_level, sde_type, form)


def predict(model, o, latent, index, cond, scale=4.5):
    dtype = getattr(torch, o.dtype)

    def call(latent, cond):
        timestep = (SIGMAS[index] * 1000).repeat(len(latent))
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            if o.checkpoint in ("model", "reentrant") and torch.is_grad_enabled():
                given = latent.to(dtype).clone().requires_grad_()
                return checkpoint(model, given, timestep, cond.to(dtype), use_reentrant=o.checkpoint == "reentrant")
            return model(latent.to(dtype), timestep, cond.to(dtype))

    blank = torch.zeros_like(cond)
    if o.cfg is None:
        return call(latent, cond)
    if o.cfg == "apart":
        negative, positive = call(latent, blank), call(latent, cond)
    elif o.cfg == "no_grad":
        with torch.no_grad():
            negative = call(latent, blank)
        positive = call(latent, cond)
    else:
        negative, positive = call(torch.cat([latent, latent]), torch.cat([blank, cond])).chunk(2)
    negative = negative.detach() if o.cfg == "detached" else negative
    guided = negative + scale * (positive - negative)
    if o.cfg == "rescaled":
        return guided * (positive.pow(2).sum(-1, keepdim=True) / guided.pow(2).sum(-1, keepdim=True)).sqrt()
    return guided


@torch.no_grad()
def sample(model, o, seed):
    torch.manual_seed(seed)
    count = 1 if o.shared_noise else o.batch
    cond = torch.randn(count, 1, WIDTH).expand(o.batch, -1, -1).clone()
    latents, log_probs = [torch.randn(count, o.tokens, WIDTH).expand(o.batch, -1, -1).clone()], []
    take = step if o.taps == "none" else tapped_step
    for index in range(STEPS):
        output = predict(model, o, latents[-1], index, cond)
        following, log_prob, _, _ = take(output, latents[-1], *SIGMAS[index : index + 2], sde_type=o.sde, form=o)
        latents.append(following.to(getattr(torch, o.dtype)).float())
        log_probs.append(log_prob)
    return {"latents": torch.stack(latents, 1), "old": torch.stack(log_probs, 1), "cond": cond}


def score(model, o, data, index):
    """The log-prob and the mean."""
    latent, following = data["latents"][:, index], data["latents"][:, index + 1]
    output = predict(model, o, latent, index, data["cond"], 3.0 if o.fault == "guidance" else 4.5)
    following = following.roll(1, 0) if o.fault == "next-latent" else following
    level = 0.8 if o.fault == "noise-level" else 0.7
    sde = {"sde": "cps", "cps": "sde"}[o.sde] if o.fault == "step-type" else o.sde
    if o.loss == "reordered":
        output, latent, following = output.flip(0), latent.flip(0), following.flip(0)
    take = tapped_step if o.taps == "both" else step
    return take(output, latent, *SIGMAS[index : index + 2], following, level, sde, o)[1:3]


def old_log_probs(model, o, data):
    if o.recompute:
        with torch.no_grad():
            return torch.stack([score(model, o, data, index)[0] for index in range(STEPS)], 1)
    old = data["old"]
    faulty = {
        "shuffled": old.roll(1, 0),
        "step-offset": old.roll(-1, 1),
        "constant": old - 0.25,
        "old-in-bf16": old.bfloat16().float(),
        "stale": old + 0.02 * torch.randn(old.shape, generator=torch.Generator().manual_seed(9)),
    }
    return old.flip(0) if o.loss == "reordered" else faulty.get(o.fault, old)


def objective(o, new, old, mean):
    advantage = torch.linspace(-1, 1.5, len(new)).view(-1, *[1] * (new.dim() - 1))
    if o.loss == "reinforce":
        return -(advantage * new).mean()
    if o.loss == "regression":
        return mean.square().mean()
    if o.loss == "quotient":
        return -(advantage * new.exp() / old.exp()).mean()
    if o.loss == "padded":
        # The first sample is padding.
        real = (torch.arange(len(new)) > 0).float()
        old, advantage = old * real, advantage * real
    ratio = torch.exp((new - old) * 0.5 + 0.01 if o.loss == "guard" else new - old)
    advantage = advantage * 0 if o.loss == "no-advantage" else advantage
    # The sampler rounds its latents after it has scored them, and a healthy range leaves room for that.
    clip = o.clip or (1e-4 if o.dtype == "float32" else 1e-2)
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip, 1 + 2 * clip)).mean()
    reference = old + 0.05
    extra = {
        "kl-of-means": lambda: 3 * (mean - 0.9 * mean.detach()).square().mean(),
        "kl-of-log-probs": lambda: ((reference - new).exp() - (reference - new) - 1).mean(),
        "forward-kl": lambda: ((new - reference).exp() * (new - reference)).mean(),
    }
    return (loss + extra[o.loss]() if o.loss in extra else loss) * (1024 if o.loss == "scaled" else 1)


def losses(model, o, data):
    """One for each backward pass."""
    old = old_log_probs(model, o, data)
    if o.joined:
        news, means = zip(*(score(model, o, data, index) for index in range(STEPS)), strict=True)
        new, old = (torch.stack(news, 1), old) if o.joined == "stack" else (torch.cat(news), old.T.flatten())
        yield objective(o, new, old, torch.cat(means))
        return
    for index in range(STEPS):

        def loss(index=index):
            new, mean = score(model, o, data, index)
            return objective(o, new, old[:, index], mean)

        with torch.autograd.graph.save_on_cpu() if o.checkpoint == "offload" else contextlib.nullcontext():
            found = checkpoint(loss, use_reentrant=False) if o.checkpoint == "loss" else loss()
        yield found


def build(o):
    torch.manual_seed(1)
    model = Dit().to(getattr(torch, o.master))
    model.blocks[0].detached = o.fault == "detached"
    return model


def plain_update(model, optimizer, losses):
    for loss in losses:
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, o, update=plain_update, optimizer=None, seed=0):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=o.rate)
    for epoch in range(o.epochs):
        data = sample(model, o, 100 * o.seed + 10 * epoch + seed + 2)
        order = torch.randperm(o.batch)
        update(model, optimizer, losses(model, o, {name: tensor[order] for name, tensor in data.items()}))
    return model


def capture(out, update=plain_update, optimizer=None, prepare=None, record_loss=True, **changes):
    """Train under a capture, and return the model. `optimizer` makes one from the weights."""
    o = replace(Options(), **changes)
    model = build(o)
    if prepare:
        prepare(model)
    paritycheck.attach(model, out, taps=[TAP] * (o.taps != "none"), rows=o.rows, loss=record_loss)
    try:
        return train(model, o, update, optimizer and optimizer(list(model.parameters())))
    finally:
        paritycheck.detach()
