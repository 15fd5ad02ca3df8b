"""A small NFT loop. It knows nothing of paritycheck. Every option but `fault` is healthy.

The model is the exact flow to a Gaussian around its prompt, with a small trained part. So its samples resemble each
other, within a prompt and between prompts, as real ones do.
"""

import contextlib
import copy
import io
import multiprocessing
from types import SimpleNamespace

import torch
from diffusers import ModelMixin
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer

DEFAULTS = {
    # The old policy is a second "adapter", a second "model", an average that is swapped in ("swap"), or None.
    "old": "adapter",
    # The rollout runs in a process of its own. With "merged", it is sent the adapter added into the weights.
    "engine": False,
    # "euler", "sde", "multistep" or "ddim".
    "solver": "euler",
    "guidance": 1.0,
    "lora": True,
    "reference": False,
    "decay": 0.5,
    "rounds": 3,
    "updates": 1,
    # The old policy moves every so many rounds.
    "every": 1,
    "levels": (0, 1, 2, 3),
    "drawn_levels": False,
    "same_prompts": False,
    "shared_noise": False,
    "ahead": False,
    "evaluate": False,
    "overlap": False,
    "source": False,
    "half": False,
    # Every forward of the trainer ends in `euler_step`, as in Flow-Factory.
    "through_step": False,
    # A prompt's first two samples are trained with one noise, as in DPO.
    "paired": False,
    # The old policy only samples, as in supervised fine-tuning on a fixed model's samples.
    "old_pass": True,
    "tokens": 32,
    "seed": 0,
    "scale": 1.0,
    "fault": None,
}
PROMPTS, GROUP, WIDTH = 2, 3, 16
SIGMAS = torch.tensor([1.0, 0.8577, 0.6021, 0.3013, 0.0])


class GaussianTransformer2DModel(ModelMixin):
    def __init__(self):
        super().__init__()
        self.prompt, self.up, self.down = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.prompt.requires_grad_(False)
        self.unit, self.is_ddpm = 1000, False

    def forward(self, hidden_states, timestep, encoder_hidden_states):
        sigma = (timestep / self.unit).view(-1, 1, 1).clamp(1e-3, 1)
        signal, noise = mix(sigma, self.is_ddpm)
        mean = 0.5 + self.prompt(encoder_hidden_states).mean(1, keepdim=True)
        clean = mean + 0.6 * signal / (0.6 * signal**2 + noise**2) * (hidden_states - signal * mean)
        drawn = (hidden_states - signal * clean) / noise
        return (drawn if self.is_ddpm else drawn - clean) + 0.1 * self.down(self.up(hidden_states).tanh())


def mix(sigma, is_ddpm):
    return (torch.cos(1.5 * sigma), torch.sin(1.5 * sigma)) if is_ddpm else (1 - sigma, sigma)


def build(o, adapters=("default",), alpha=4):
    torch.manual_seed(1)
    model = GaussianTransformer2DModel()
    model.is_ddpm, model.unit = o.solver == "ddim", 1 if o.fault == "rollout's units" else 1000
    for name in adapters if o.lora else ():
        torch.manual_seed(2)
        inject_adapter_in_model(LoraConfig(r=2, lora_alpha=alpha, target_modules=["up", "down"]), model, name)
    return model


def layers(model):
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def weights_of(model, o, adapter="default"):
    named = model.named_parameters()
    return [weight for name, weight in named if (f".{adapter}." in name if o.lora else "prompt" not in name)]


def load(weights, values):
    for weight, value in zip(weights, values, strict=True):
        weight.data.copy_(value)


def predict(model, o, x, timestep, text, source=None):
    with torch.autocast("cpu", torch.bfloat16, enabled=o.half):
        given = x if source is None else torch.cat([x, source], 1)
        out = model(given, timestep, text)[:, : x.shape[1]].float()
    if o.through_step:
        euler_step(out, x)
    return out


def euler_step(model_output, sample, prev_sample=None):
    mean = sample - 0.25 * model_output
    return mean, torch.zeros(len(mean)), mean, torch.ones(len(mean), 1, 1)


def step(o, x, out, earlier, i):
    now, following = SIGMAS[i], SIGMAS[i + 1]
    if o.solver == "ddim":
        (signal, noise), (then, then_noise) = mix(now, True), mix(following, True)
        return then * (x - noise * out) / signal + then_noise * out
    if o.solver == "multistep" and earlier is not None and following > 0:
        out = 1.5 * out - 0.5 * earlier
    if o.solver == "sde":
        spread, dt = 0.7 * (now / (1 - now.clamp(max=0.9))).sqrt(), following - now
        pull = spread**2 / (2 * now)
        return x * (1 + pull * dt) + out * (1 + pull * (1 - now)) * dt + spread * (-dt).sqrt() * torch.randn_like(x)
    return x + (following - now) * out


@torch.no_grad()
def sample(model, o, number):
    prompts = torch.Generator().manual_seed(100 + (0 if o.same_prompts else number))
    noise = torch.Generator().manual_seed(1000 * o.seed + 7 + number)
    text = torch.randn(PROMPTS, 5, WIDTH, generator=prompts).repeat_interleave(GROUP, 0)
    source = torch.randn(PROMPTS, 8, WIDTH, generator=prompts).repeat_interleave(GROUP, 0) if o.source else None
    xs, out = [torch.randn(len(text), o.tokens, WIDTH, generator=noise)], None
    for i, sigma in enumerate(SIGMAS[:-1]):
        timestep = (sigma * model.unit).repeat(len(text))
        timestep = timestep.long() if o.fault == "rollout's dtype" else timestep
        earlier, out = out, predict(model, o, xs[-1], timestep, text, source)
        if o.guidance > 1:
            negative = predict(model, o, xs[-1], timestep, torch.zeros_like(text), source)
            out = negative + o.guidance * (out - negative)
        xs.append(step(o, xs[-1], out, earlier, i))
    return {"xs": xs, "text": text, "source": source}


def send(pipe, thing):
    torch.save(thing, buffer := io.BytesIO())
    pipe.send_bytes(buffer.getvalue())


def receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()))


def serve(pipe, o):
    model = build(o, () if o.fault == "no adapter" else ("default",), 2 if o.fault == "alpha" else 4)
    plain = build(o, ())
    while request := receive(pipe):
        values, number = request
        if weights_of(model, o) and not (o.fault == "no sync" and number):
            load(weights_of(model, o), values)
        for name in ("up", "down") if o.engine == "merged" else ():
            layer = getattr(model, name)
            getattr(plain, name).weight.data = layer.base_layer.weight + layer.get_delta_weight("default")
        send(pipe, sample(plain if o.engine == "merged" else model, o, number))


class Trainer:
    def __init__(self, o, pipe):
        self.o, self.pipe = o, pipe
        self.model = build(o, ("old", "default") if o.old == "adapter" else ("default",))
        self.trained = weights_of(self.model, o)
        self.base, self.second = copy.deepcopy(self.model), copy.deepcopy(self.model).requires_grad_(False)
        self.old = {
            "adapter": weights_of(self.model, o, "old"),
            "model": weights_of(self.second, o),
            "swap": [weight.detach().clone() for weight in self.trained],
            None: self.trained,
        }[o.old]
        self.optimizer = torch.optim.AdamW(self.trained, lr=0.02)

    @contextlib.contextmanager
    def running(self, role):
        o = self.o
        if role == "reference" and not o.lora:
            yield self.base
        elif role == "old" and o.old == "model":
            yield self.second
        else:
            saved = [weight.detach().clone() for weight in self.trained]
            if role == "old" and o.old == "swap":
                load(self.trained, self.old)
            for layer in layers(self.model):
                layer.enable_adapters(role != "reference")
                layer.set_adapter("old" if (role, o.old) == ("old", "adapter") else "default")
            yield self.model
            if role == "old" and o.old == "swap":
                load(self.trained, saved)

    def rollout(self, number, role="old"):
        if self.pipe:
            send(self.pipe, ([weight.detach() for weight in (self.old if role == "old" else self.trained)], number))
            return receive(self.pipe)
        with self.running(role) as model:
            return sample(model, self.o, number)

    def inputs(self, data, i):
        o, text, source = self.o, data["text"], data["source"]
        clean = data["xs"][{"unfinished": -2, "first latent": 0}.get(o.fault, -1)]
        clean = {
            "other prompts": clean.roll(GROUP, 0),
            "two swapped": clean[[3, 1, 2, 0, 4, 5]],
            "copies": clean[::GROUP].repeat_interleave(GROUP, 0),
            "vae scale": clean / 1.5305 + 0.0609,
            "foreign": 0.5 + 0.8 * torch.randn_like(clean),
            "transposed": clean.mT.reshape(clean.shape),
        }.get(o.fault, clean)
        text = {
            "prompt cast": text.bfloat16().float(),
            "prompt cut": text[:, :3],
            "negative": torch.zeros_like(text),
        }.get(o.fault, text)
        source = (
            source
            if source is None
            else {"no source": None, "other source": source.roll(GROUP, 0)}.get(o.fault, source)
        )
        sigma = 0.05 + 0.9 * torch.rand(len(clean)) if o.drawn_levels else SIGMAS[i].repeat(len(clean))
        level = {"reversed": 1 - sigma, "shifted": 3 * sigma / (1 + 2 * sigma)}.get(o.fault, sigma)
        drawn = (
            torch.randn_like(clean[::GROUP]).repeat_interleave(GROUP, 0) if o.shared_noise else torch.randn_like(clean)
        )
        drawn = drawn[[0, 0, 2, 3, 3, 5]] if o.paired else drawn
        signal, noise = mix(level.view(-1, 1, 1), o.solver == "ddim")
        x = signal * clean + noise * drawn * (0.7 if o.fault == "weak noise" else 1)
        timestep = 1000 * sigma
        timestep = {"units": sigma, "dtype": timestep.long(), "rounded": timestep.bfloat16().float()}.get(
            o.fault, timestep
        )
        return (x, timestep, text, source), drawn if o.solver == "ddim" else drawn - clean

    def with_old(self, data, i):
        given, target = self.inputs(data, i)
        if self.o.old is None or not self.o.old_pass:
            return given, target, None
        role = {"old pass trained": "policy", "old pass off": "reference"}.get(self.o.fault, "old")
        with torch.no_grad(), self.running(role) as model:
            return given, target, predict(model, self.o, *given)

    def train(self, data):
        o = self.o
        good = data["xs"][-1].flatten(1).mean(1).sub(0.5).mul(10).sigmoid()
        batches = (self.with_old(data, i) for _ in range(o.updates) for i in o.levels)
        for count, (given, target, old) in enumerate(list(batches) if o.ahead else batches, 1):
            if o.reference:
                with torch.no_grad(), self.running("reference") as model:
                    anchor = predict(model, o, *given)
            with self.running("policy") as model:
                new = predict(model, o, *given)
                old = new.detach() if old is None else old
                toward, away = ((one - target).square().flatten(1).mean(1) for one in (new, 2 * old - new))
                loss = (good * toward + (1 - good) * away).mean()
                (o.scale * (loss + 0.1 * (new - anchor).square().mean() if o.reference else loss)).backward()
            if count % len(o.levels) == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()

    @torch.no_grad()
    def follow(self):
        pairs = list(zip(self.old, self.trained, strict=True))
        for old, new in {"frozen": [], "partly frozen": pairs[:2]}.get(self.o.fault, pairs) if self.o.old else ():
            old.copy_(self.o.decay * old + (1 - self.o.decay) * new)

    def run(self):
        o, waiting = self.o, [self.rollout(99)] if self.o.overlap else []
        for number in range(o.rounds):
            torch.manual_seed(5 + (0 if o.fault == "same noise" else number))
            if o.evaluate:
                self.rollout(50, "policy")
            waiting.append(self.rollout(number, "policy" if o.fault == "sends trained" else "old"))
            if o.fault == "moves after sync":
                self.follow()
            self.train(waiting[0] if o.fault == "old samples" else waiting.pop(0))
            if o.fault != "moves after sync" and (number + 1) % o.every == 0:
                self.follow()


def run(**options):
    assert not options.keys() - DEFAULTS.keys(), options
    o = SimpleNamespace(**(DEFAULTS | options))
    if not o.engine:
        return Trainer(o, None).run()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    engine = context.Process(target=serve, args=(theirs, o), daemon=True)
    engine.start()
    try:
        return Trainer(o, ours).run()
    finally:
        send(ours, None)
        engine.join()
