"""What `loop.py` does around its forward when it is given `habits`: its seeds, its loss and its update.

The loop with no habit named is healthy, and so is each fault with its fix. Names of different parts can be combined.
"""

import contextlib
import copy

import torch
from torch import nn

CLIP, RATE, KL, SLOW = 1e-4, 3e-2, 5.0, 1e-4


class Toy(nn.Module):
    """Takes SD3's arguments, in a tenth of its time."""

    def __init__(self, checkpointing):
        super().__init__()
        self.checkpointing = checkpointing
        self.blocks = nn.ModuleList(nn.ModuleDict({n: nn.Linear(16, 16) for n in ("to_q", "to_v")}) for _ in range(2))

    def forward(self, hidden_states, timestep, encoder_hidden_states, pooled_projections, return_dict):
        x = hidden_states.reshape(len(hidden_states), -1, 16)
        cond = encoder_hidden_states.mean(1, keepdim=True) + pooled_projections.repeat(1, 2)[:, None]
        cond = cond + (timestep / 1000).to(x.dtype).view(-1, 1, 1)
        for block in self.blocks:

            def mix(x, block=block):
                return x + block["to_v"](block["to_q"](x + cond).tanh())

            if self.checkpointing in ("blocks", "reentrant") and torch.is_grad_enabled():
                x = x if x.requires_grad else x.clone().requires_grad_()
                x = torch.utils.checkpoint.checkpoint(mix, x, use_reentrant=self.checkpointing == "reentrant")
            else:
                x = mix(x)
        return ((x.reshape(hidden_states.shape) - hidden_states) / 4,)


def start_of(habits, x, seed):
    """The loop's seed for a batch is its own, plus 10 for each round and 1000 for each batch."""
    fixed = {"seed-rounds": seed // 1000, "seed-start": seed + 5}
    seeds = [fixed[name] for name in habits if name in fixed]
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seeds[0])) if seeds else x


def seed_step(habits, seed, index):
    fixed = {"seed-steps": seed + 7, "seed-start": seed + 5 + index, "seed-step-rounds": seed // 1000 * 50 + index}
    for name in fixed.keys() & habits:
        torch.manual_seed(fixed[name])


class Lookahead(torch.optim.Optimizer):
    """After every second step of the inner optimizer, it goes half of the way back."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.count = inner, 0
        self.slow = [weight.detach().clone() for weight in inner.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        self.count += 1
        for slow, weight in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 2 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))


def load(weights, values):
    for weight, value in zip(weights, values, strict=True):
        weight.data.copy_(value)


class Habits:
    def __init__(self, model, names):
        self.model, self.names = model, set(names)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        for name, weight in model.named_parameters():
            if "lora_B" in name and not self.has("resumed"):
                weight.data.zero_()
        self.first, self.average = ([weight.detach().clone() for weight in self.weights] for _ in range(2))
        self.masters = self.weights
        if self.has("masters", "stale-masters", "masters-not-copied"):
            self.masters = [(first + self.has("stale-masters") / 10).requires_grad_() for first in self.first]
        self.optimizers = self._optimizers()
        self.schedules = self._schedules()
        self.scaler = torch.amp.GradScaler("cpu", enabled=self.has("scaler", "clip-scaled", "clip-by-scale"))
        self.frozen = self.follower = None
        if self.has("ref-copy", "ref-half", "ref-shares"):
            self.frozen = copy.deepcopy(model).requires_grad_(False)
            self.frozen.load_state_dict(copy.copy(model.state_dict()), assign=self.has("ref-shares"))
        if self.has("ema", "ema-half", "ema-half-in-place", "ema-cast"):
            self.follower = (
                copy.deepcopy(model).requires_grad_(False).to(torch.float32 if self.has("ema") else torch.half)
            )
        self.sums = [torch.zeros_like(weight) for weight in self.weights]
        self.passes = self.updates = 0

    def has(self, *names):
        return not self.names.isdisjoint(names)

    def _optimizers(self):
        has, weights = self.has, self.masters
        halves = [weights[: len(weights) // 2], weights[len(weights) // 2 :]]
        options = {"lr": RATE, "fused": has("fused") or None, "foreach": (has("foreach") and not has("fused")) or None}
        options |= {"eps": 1.0 if has("large-eps") else 1e-8, "maximize": has("maximize")}
        if has("two-optimizers", "second-forgotten"):
            return [torch.optim.AdamW(half, **options) for half in halves]
        second = 0 if has("group-at-zero") else 0.5 if has("sgd") else RATE / 10
        if has("groups", "clip-groups", "group-at-zero"):
            weights = [{"params": halves[0]}, {"params": halves[1], "lr": second}]
        if has("sgd"):
            return [torch.optim.SGD(weights, lr=1.0, momentum=0.9)]
        if has("decay-in-gradient"):
            return [torch.optim.Adam(weights, weight_decay=1.0, **options | {"lr": RATE / 100})]
        optimizer = torch.optim.AdamW(halves[0] if has("half-held") else weights, **options)
        return [Lookahead(optimizer) if has("lookahead") else optimizer]

    def _schedules(self):
        factors = {
            "warm-up": lambda n: n / 4,
            "never-warm": lambda n: n / 4,
            "decay": lambda n: 0.5**n,
            "decay-early": lambda n: max(0, 1 - n),
            "decay-below-zero": lambda n: 1 - 0.8 * n,
        }
        chosen = [factors[name] for name in factors.keys() & self.names]
        return [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in self.optimizers for factor in chosen]

    # The loss

    def _advantage(self, data):
        reward = data["x"][:, -1].flatten(1).mean(1) * 10
        advantage = reward - reward.mean()
        forms = {
            "advantage-outer": advantage[:, None],
            "advantage-mean": reward.mean(),
            "advantage-first": advantage[:1].expand_as(advantage),
            "advantage-raw": reward.sigmoid(),
            "advantage-ones": torch.ones_like(reward),
            "advantage-zero": advantage * 0,
            "advantage-signs": advantage.sign(),
            "advantage-some-zero": advantage * (torch.arange(len(reward)) > 0),
        }
        return next((forms[name] for name in forms.keys() & self.names), advantage)

    def _policy_term(self, new, old, advantage):
        has = self.has
        if has("columns"):
            new, old, advantage = new[:, None], old[:, None], advantage[:, None]
        ratio = (new - (old[:, None] if has("old-outer") else old)).exp()
        low, high = 1 + CLIP if has("clip-sign") else 1 - CLIP, 1 + (3 if has("clip-asymmetric") else 1) * CLIP
        both = -advantage * ratio, -advantage * ratio.clamp(*((-CLIP, CLIP) if has("clip-around-0") else (low, high)))
        if has("clip-before-advantage"):
            return -advantage * torch.minimum(ratio, ratio.clamp(low, high))
        if has("where"):
            return torch.where(both[0] < both[1] if has("clip-side") else both[0] > both[1], *both)
        if has("minimum"):
            return -torch.minimum(-both[0], -both[1])
        loss = (torch.minimum if has("clip-side") else torch.maximum)(*both)
        return torch.where(advantage < 0, torch.minimum(loss, -3 * advantage), loss) if has("dual-clip") else loss

    @torch.no_grad()
    def _reference(self, score):
        has = self.has
        bugs = {"ref-timestep": "t_other", "ref-prompt": "cond_wrong", "ref-latent": "off_by_one"}
        bug = next((bugs[name] for name in bugs.keys() & self.names), "no_cfg" if has("ref-unguided") else None)
        base = contextlib.nullcontext() if self.frozen or has("ref-is-policy") else self.model.disable_adapter()
        with base, torch.autocast("cpu", torch.bfloat16, enabled=has("ref-half")):
            return score(self.frozen or self.model, bug)

    def _kl_term(self, score, new, output):
        has = self.has
        theirs, anchor = self._reference(score)
        if has("kl-k3"):
            return ((theirs - new).exp() - (theirs - new) - 1).mean()
        with torch.set_grad_enabled(not has("kl-no-grad")):
            output = output.detach() if has("kl-detached") else output
            kl = nn.functional.mse_loss(output, anchor) if has("kl-mse") else (output - anchor).square().mean()
        return kl.item() if has("kl-item") else kl * (0 if has("kl-unweighted") else -1 if has("kl-sign") else 1)

    def train(self, score, data, old):
        """One micro-batch. `score(model, bug)` gives its log-probs and the guided output."""
        has = self.has
        new, output = score(self.model, None)
        loss = self._policy_term(new, old, self._advantage(data))
        loss = loss.detach() if has("policy-detached") else loss
        if has("policy-detached") or any(name.startswith(("kl", "ref-")) for name in self.names):
            kl = KL * self._kl_term(score, new, output)
            if has("kl-measured"):
                torch.autograd.grad(kl, self.weights, retain_graph=True)
            if has("kl-apart"):
                self.scaler.scale(kl).backward(retain_graph=True)
            loss = loss if has("kl-logged", "kl-apart") else loss + kl
        mask = torch.ones_like(old)
        loss = (loss * mask).sum() / mask.sum() if has("masked") else loss.mean()
        if has("entropy"):
            loss = loss - 0.01 * torch.tensor(1.5)
        if has("hinge"):
            loss = loss + (output.abs() - 1e3).relu().square().mean()
        loss = loss.detach().requires_grad_() if has("loss-cut") else loss
        self._backward(-loss if has("maximize") else loss / 4 if has("averaged-loss") else loss)
        return new

    # The update

    def _backward(self, loss):
        has = self.has
        if has("zero-inside") or (has("zero-first") and not self.passes):
            self.model.zero_grad()
        if has("probe") and not self.passes:
            loss.backward(retain_graph=True)
            self.model.zero_grad()
        scales = [layer.scaling for layer in self.model.modules() if hasattr(layer, "scaling")] * has("recompute-scale")
        for scale in scales:
            scale["default"] *= 4
        self.scaler.scale(loss).backward()
        for scale in scales:
            scale["default"] /= 4
        self.passes += 1
        if has("clip-inside"):
            nn.utils.clip_grad_norm_(self.weights, 1e-5)
        if has("buffer"):
            for total, weight in zip(self.sums, self.weights, strict=True):
                total += weight.grad
            self.model.zero_grad()
        if has("spike") and (self.updates, self.passes) == (1, 1):
            self.model.zero_grad()

    def _prepare_gradients(self):
        has = self.has
        if has("loss-cut"):
            return
        for total, weight, master in zip(self.sums, self.weights, self.masters, strict=True):
            gradient = total.clone() if has("buffer") else weight.grad
            master.grad = gradient / (self.passes if has("averaged") else -1 if has("turned") else 1)
            total.zero_()
        if has("clip-scaled", "clip-by-scale"):
            nn.utils.clip_grad_norm_(self.masters, 1e-3 * (self.scaler.get_scale() if has("clip-by-scale") else 1))
        for optimizer in self.optimizers if has("clip", "clip-value", "clip-groups", "clip-each") else ():
            self.scaler.unscale_(optimizer)
        limits = {"clip": 1e-4, "clip-zero": 0.0, "clip-negative": -1.0}
        for name in limits.keys() & self.names:
            nn.utils.clip_grad_norm_(self.masters, limits[name])
        for group in self.optimizers[0].param_groups if has("clip-groups") else ():
            nn.utils.clip_grad_norm_(group["params"], 1e-4)
        for master in self.masters if has("clip-each") else ():
            nn.utils.clip_grad_norm_(master, 1e-5)
        if has("clip-value"):
            nn.utils.clip_grad_value_(self.masters, 1e-4)
        if has("zero-before-step"):
            self.model.zero_grad(set_to_none=False)

    def step(self):
        has = self.has
        closures = [self._prepare_gradients] * (has("closure") and not self.scaler.is_enabled())
        if not closures:
            self._prepare_gradients()
        if has("new-optimizer"):
            self.optimizers = self._optimizers()
        for optimizer in self.optimizers[: 1 if has("second-forgotten") else None]:
            self.scaler.step(optimizer, *closures)
            closures = []
            if has("step-twice"):
                optimizer.step()
        self.scaler.update()
        if not has("masters-not-copied"):
            load(self.weights, self.masters)
        for schedule in () if has("never-warm") else self.schedules:
            schedule.step()
        if not has("never-zero", "zero-first"):
            self.model.zero_grad(set_to_none=not has("zero-kept"))
        self.passes, self.updates = 0, self.updates + 1

    @torch.no_grad()
    def end_round(self, evaluate):
        has = self.has
        for average, weight in zip(self.average, self.weights, strict=True):
            average.lerp_(weight, 0.1 if has("ema-swap", "ema-left-in") else SLOW)
        if has("ema-swap", "ema-left-in"):
            kept = [weight.clone() for weight in self.weights]
            load(self.weights, self.average)
            evaluate(self.model)
            load(self.weights, self.weights if has("ema-left-in") else kept)
        count = len(self.weights) if has("reload") else 1 if has("reload-one") else 0
        load(self.weights[:count], self.first[:count])
        followers = [w for name, w in self.follower.named_parameters() if "lora_" in name] if self.follower else []
        for follower, average, weight in zip(followers, self.average, self.weights, strict=False):
            if has("ema-half-in-place"):
                follower.mul_(1 - SLOW).add_(weight, alpha=SLOW)
            else:
                follower.copy_(average if has("ema-cast") else follower.float().lerp(weight, SLOW))
