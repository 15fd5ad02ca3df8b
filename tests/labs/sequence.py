"""GRPO on ranks that split each latent's tokens. Every option but `fault` is healthy."""

import multiprocessing
import os
import tempfile
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import ModelMixin

from tests.labs.loop import sde_step
from tests.labs.nft import receive, send

DEFAULTS = {
    "ranks": 2,
    # Groups of that many ranks, which all draw the same rows.
    "replicas": 1,
    # The step at which the later groups wait until the first has sampled.
    "lags_from": 0,
    # The rollout runs unsplit, in a process of its own.
    "engine": False,
    # The output is gathered after the model has returned.
    "gather_outside": False,
    # The first rank alone evaluates before each round.
    "evaluate": False,
    "rounds": 2,
    "fault": None,
}
SIGMAS, TOKENS, WIDTH = torch.tensor([1.0, 0.8, 0.5, 0.1]), 32, 16


class Gather(torch.autograd.Function):
    """With `add`, the backward pass sums what every rank made of this rank's tokens."""

    @staticmethod
    def forward(ctx, part, group, add):
        ctx.group, ctx.add, parts = group, add, [torch.empty(part.shape) for _ in range(group.size())]
        dist.all_gather(parts, part.contiguous(), group)
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        if ctx.add:
            dist.all_reduce(grad, group=ctx.group)
        return grad.chunk(ctx.group.size(), 1)[ctx.group.rank()], None, None


class SplitTransformer2DModel(ModelMixin):
    def __init__(self, o):
        super().__init__()
        torch.manual_seed(1)
        self.embed, self.to_q, self.to_k, self.to_v, self.out = (torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(5))
        self.o, self.group = o, None

    def gather(self, part, add=False):
        return part if self.group is None else Gather.apply(part, self.group, add)

    def forward(self, hidden_states, timestep, encoder_hidden_states):
        x = self.embed(hidden_states.flatten(2)) + encoder_hidden_states.mean(1, keepdim=True) * timestep.view(-1, 1, 1)
        if self.group is not None:
            x = x.chunk(self.group.size(), 1)[self.group.rank()]
        queries = self.to_q(x)
        if self.o.fault == "second rank" and torch.is_grad_enabled() and self.group.rank():
            queries = queries * 1.01
        keys, values = self.gather(self.to_k(x), self.o.fault != "backward"), self.gather(self.to_v(x), True)
        out = self.out(x + F.scaled_dot_product_attention(queries[:, None], keys[:, None], values[:, None])[:, 0])
        out = out.unflatten(2, (4, -1))
        return out if self.o.gather_outside else self.gather(out)


def step(model, x, i, text, following=None):
    out = model(x, SIGMAS[i].repeat(len(x)), text)
    return sde_step(model.gather(out) if model.o.gather_outside else out, x, SIGMAS[i], SIGMAS[i + 1], following)[:2]


@torch.no_grad()
def sample(model, number):
    torch.manual_seed(10 + number)
    text, xs, scores = torch.randn(1, 5, WIDTH).repeat(4, 1, 1), [torch.randn(4, TOKENS, 4, WIDTH // 4)], []
    lags = model.group is not None and model.o.replicas > 1
    for i in range(len(SIGMAS) - 1):
        if lags and i == model.o.lags_from and dist.get_rank() >= model.o.ranks:
            dist.barrier()
        x, score = step(model, xs[-1], i, text)
        xs, scores = [*xs, x], [*scores, score]
    if lags and dist.get_rank() < model.o.ranks:
        dist.barrier()
    return text, xs, scores


def serve(pipe, o):
    model = SplitTransformer2DModel(o)
    for number in range(o.rounds):
        model.load_state_dict(receive(pipe))
        send(pipe, sample(model, number))


def roll_out(model, o, number, pipe):
    if not o.engine:
        return sample(model, number)
    answer = [None]
    if dist.get_rank() == 0:
        send(pipe, model.state_dict())
        answer = [receive(pipe)]
    dist.broadcast_object_list(answer)
    return answer[0]


def train(o, rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=o.ranks * o.replicas)
    model = SplitTransformer2DModel(o)
    group = model.group = dist.new_subgroups(o.ranks)[0] if o.ranks > 1 else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for number in range(o.rounds):
        if o.evaluate and rank == 0:
            model.group = None
            sample(model, 50)
            model.group = group
        text, xs, scores = roll_out(model, o, number, pipe)
        reward = xs[-1].flatten(1).mean(1)
        advantage = (reward - reward.mean()) / reward.std()
        for i, old in enumerate(scores):
            ratio = (step(model, xs[i], i, text, xs[i + 1])[1] - old).exp()
            torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.999, 1.001)).mean().backward()
        for weight in model.parameters() if o.fault != "group" else ():
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


def run(**options):
    assert not options.keys() - DEFAULTS.keys(), options
    o, context = SimpleNamespace(**(DEFAULTS | options)), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(train, (o, rank, f"{folder}/store", ours)) for rank in range(o.ranks * o.replicas)]
        jobs += [(serve, (theirs, o))] * o.engine
        workers = [context.Process(target=target, args=args, daemon=True) for target, args in jobs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(60)
            assert worker.exitcode == 0
