"""A small program in flow_grpo's shape, on a random SD3. It knows nothing of paritycheck.

`run` takes the mode (both, rollout or train) and the keys of DEFAULTS. Every option but `fault` is healthy. The faults
are the `bug` names below, and `weights` for a broken sync; `when` limits one to a batch b, a step i or an epoch e.
With `habits`, even none, the loop has GRPO's loss and the seeds and the update that `habits.py` gives it.
"""

import contextlib
import copy
import functools
import math
from types import SimpleNamespace

import torch
from diffusers import SD3Transformer2DModel
from peft import LoraConfig, get_peft_model

from tests.labs import habits

DEFAULTS = {
    "T": 4,
    "B": 2,
    "batches": 2,
    "epochs": 1,
    "updates": 1,
    "cfg": "joint",
    "g": 4.5,
    "seed": 0,
    "layers": 2,
    "size": 8,
    "heads": 2,
    "lora": True,
    "file": "traj.pt",
    "ckpt": None,
    "kl": None,
    "recompute": False,
    "shuffle": False,
    "evalpass": False,
    "dup": False,
    "same_noise": False,
    "opt": "adamw",
    "fault": None,
    "when": None,
    "ret": "all",
    "subset": None,
    "hook": None,
    "steps": None,
    "dtype": None,
    "habits": None,
    "toy": False,
}


def build(o):
    torch.manual_seed(1)
    m = habits.Toy(o.ckpt) if o.toy else sd3(o)
    if o.lora:
        m = get_peft_model(m, LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, target_modules=["to_q", "to_v"]))
    return m.to(getattr(torch, o.dtype)) if o.dtype else m


def sd3(o):
    m = SD3Transformer2DModel(
        sample_size=o.size,
        patch_size=2,
        in_channels=4,
        out_channels=4,
        num_layers=o.layers,
        attention_head_dim=8,
        num_attention_heads=o.heads,
        joint_attention_dim=16,
        caption_projection_dim=8 * o.heads,
        pooled_projection_dim=8,
        pos_embed_max_size=max(16, o.size),
    )
    if o.ckpt == "blocks":
        m.enable_gradient_checkpointing()
    if o.ckpt == "reentrant":
        m.enable_gradient_checkpointing(lambda mod, *a: torch.utils.checkpoint.checkpoint(mod, *a, use_reentrant=True))
        m.pos_embed.register_forward_hook(
            lambda mod, a, out: out.requires_grad_(True) if torch.is_grad_enabled() else out
        )
    return m


def options(**kw):
    assert not kw.keys() - DEFAULTS.keys(), kw
    return SimpleNamespace(**(DEFAULTS | kw))


def sde_step(model_output, sample, sigma, sigma_next, prev_sample=None, noise_level=0.7, bug=None, ret="all"):
    v, x = model_output.float(), sample.float()
    dt = sigma_next - sigma
    std = torch.sqrt(sigma / (1 - sigma.clamp(max=0.95))) * noise_level
    mean = x * (1 + std**2 / (2 * sigma) * dt) + v * (1 + std**2 * (1 - sigma) / (2 * sigma)) * dt
    s = std * torch.sqrt(-dt)
    if prev_sample is None:
        prev_sample = mean + s * torch.randn_like(x[:1] if bug == "one_noise" else x)
    lp = -((prev_sample.detach() - mean) ** 2) / (2 * s**2) - torch.log(s) - 0.5 * math.log(2 * math.pi)
    lp = lp.sum((1, 2, 3)) if bug == "lp_sum" else lp.mean((1, 2, 3))
    lp = {"lp_sign": -lp, "lp_factor": 2 * lp, "lp_offset": lp + 0.25, "lp_half": lp.bfloat16().float()}.get(bug, lp)
    if bug == "lp_nan":
        lp = lp * float("nan")
    return {"all": (prev_sample, lp, mean, std), "two": (prev_sample, lp), "lp": lp}[ret]


def predict(m, o, x, t, c, p, g=None, bug=None):
    def call(x, t, c, p):
        if o.dtype:
            x, c, p = (v.to(getattr(torch, o.dtype)) for v in (x, c, p))

        def f(x, t, c, p):
            return m(hidden_states=x, timestep=t, encoder_hidden_states=c, pooled_projections=p, return_dict=False)[0]

        if o.ckpt in ("whole", "whole_reentrant") and torch.is_grad_enabled():
            return torch.utils.checkpoint.checkpoint(
                f, x.clone().requires_grad_(), t, c, p, use_reentrant=o.ckpt != "whole"
            )
        return f(x, t, c, p)

    if o.cfg is None or bug == "no_cfg":
        return call(x, t, c, p)
    nc, np_ = (c, p) if bug == "neg_is_pos" else (torch.zeros_like(c), torch.zeros_like(p))
    if o.cfg == "joint":
        n, q = call(torch.cat([x, x]), torch.cat([t, t]), torch.cat([nc, c]), torch.cat([np_, p])).chunk(2)
    else:
        n, q = call(x, t, nc, np_), call(x, t, c, p)
    if bug == "swap_cfg":
        n, q = q, n
    return n + (g or o.g) * (q - n)


def sigmas(o):
    s = torch.linspace(1, 0, o.T + 1)
    return 3 * s / (1 + 2 * s)


@torch.no_grad()
def sample(m, o, seed):
    gen, S = torch.Generator().manual_seed(seed), sigmas(o)
    c, p = torch.randn(o.B, 6, 16, generator=gen), torch.randn(o.B, 8, generator=gen)
    if o.dup:
        c, p = c[:1].repeat(o.B, 1, 1), p[:1].repeat(o.B, 1)
    names = set(o.habits or ())
    x = habits.start_of(names, torch.randn(o.B, 4, o.size, o.size, generator=gen), seed)
    if o.same_noise:
        x = x[:1].repeat(o.B, 1, 1, 1)
    xs, lps = [x], []
    for i in range(o.T):
        v = predict(m, o, x, (S[i] * 1000).repeat(o.B), c, p)
        habits.seed_step(names, seed, i)
        bug = "one_noise" if "one-noise" in names else None
        x, lp = sde_step(v, x, S[i], S[i + 1], bug=bug, ret="two" if o.ret == "lp" else o.ret)[:2]
        xs.append(x)
        lps.append(lp)
    return {"x": torch.stack(xs, 1), "lp": torch.stack(lps, 1), "c": c, "p": p}


def replay(m, o, d, i, bug=None):
    return score(o, d, i, bug, m)[0]


def score(o, d, i, bug, m, other_bug=None):
    """The log-probs, and the guided output."""
    bug = other_bug or bug
    S, x, nxt, c, p = sigmas(o), d["x"][:, i], d["x"][:, i + 1], d["c"], d["p"]
    t = (S[i] * 1000).repeat(len(x))
    if bug == "t_round":
        t = t.bfloat16().float()
    if bug == "t_other":
        t = t / 1000
    if bug == "x_round":
        x = x.bfloat16().float()
    if bug == "x_scale":
        x = x * 1.01
    if bug == "x_noise":
        x = x + 0.5 * torch.randn_like(x)
    if bug == "off_by_one":
        x = nxt
    if bug == "cond_roll":
        c, p = c.roll(1, 0), p.roll(1, 0)
    if bug == "cond_wrong":
        c = c * 1.5
    if bug == "next_roll":
        nxt = nxt.roll(1, 0)
    if bug == "x_nan":
        x = x * float("nan")
    v = predict(m, o, x, t, c, p, g=1.0 if bug == "guidance" else None, bug=bug)
    r = sde_step(v, x, S[i], S[i + 1], nxt, 0.35 if bug == "noise_level" else 0.7, bug, o.ret)
    return r if o.ret == "lp" else r[1], v


def run(mode, model=None, **kw):
    """Returns the largest |new - old| log-prob of each on-policy minibatch: the ground truth."""
    o = options(**kw)
    m = model or build(o)
    hook = o.hook or (lambda *a: None)
    params = [p for p in m.parameters() if p.requires_grad]
    own = None if o.habits is None else habits.Habits(m, o.habits)
    if mode == "train" and o.fault == "weights":  # a broken sync: the trainer's adapter is not the rollout's
        for q in params:
            q.data += 0.5
    opt = torch.optim.AdamW(params, lr=0.01) if mode != "rollout" and o.opt == "adamw" and not own else None
    ref = copy.deepcopy(m).requires_grad_(False) if o.kl == "copy" and mode != "rollout" else None
    torch.manual_seed(o.seed)
    gaps = []
    for epoch in range(o.epochs):
        if o.evalpass and mode != "rollout":
            sample(m, o, 999)
        hook("before_sample", m, opt, epoch)
        if mode == "train":
            data = torch.load(o.file)
        else:
            data = [sample(m, o, o.seed + 10 * epoch + 1000 * b) for b in range(o.batches)]
        if mode == "rollout":
            torch.save(data, o.file)
            return []
        hook("before_train", m, opt, epoch)
        if o.shuffle:
            every = {k: torch.cat([d[k] for d in data]) for k in data[0]}
            data = [{k: v[ix] for k, v in every.items()} for ix in torch.randperm(len(every["x"])).split(o.B)]
        if o.subset:
            data = [{k: v[o.subset] for k, v in d.items()} for d in data]

        def bug(b, i, e=epoch):
            return o.fault if o.when is None or eval(o.when, {"b": b, "i": i, "e": e}) else None

        if o.recompute:
            with torch.no_grad():
                for b, d in enumerate(data):
                    for i in o.steps or range(o.T):
                        replay(m, o, d, i, bug(b, i))
        per = len(data) // o.updates
        for b, d in enumerate(data):
            for i in o.steps or (torch.randperm(o.T).tolist() if o.shuffle else range(o.T)):
                if o.kl == "before":
                    with torch.no_grad(), m.disable_adapter():
                        replay(m, o, d, i)
                if own:
                    lp = own.train(functools.partial(score, o, d, i, bug(b, i)), d, d["lp"][:, i])
                else:
                    lp = replay(m, o, d, i, bug(b, i))
                if o.kl in ("after", "copy"):
                    with torch.no_grad(), contextlib.nullcontext() if ref else m.disable_adapter():
                        replay(ref or m, o, d, i)
                if b < per:
                    gaps.append((lp - d["lp"][:, i]).abs().max().item())
                if not own:
                    (-(lp - d["lp"][:, i]).clamp(-5, 5).exp().mean()).backward()
                hook("after_backward", m, opt, (epoch, b, i))
            if (b + 1) % per == 0:
                if own:
                    own.step()
                elif opt:
                    opt.step()
                    opt.zero_grad()
                else:
                    with torch.no_grad():
                        for q in params:
                            if q.grad is not None:
                                q -= 0.01 * q.grad.sign()
                                q.grad = None
        if own:
            own.end_round(lambda model: sample(model, o, 999))
        hook("end", m, opt, epoch)
    return gaps
