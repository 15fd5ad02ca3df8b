"""A small GRPO loop on a toy DiT, in one process or as an engine and a trainer that share nothing but trajectories."""

import contextlib
import copy
from dataclasses import dataclass

import torch

from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.capture import current
from paritycheck.hooks.install import start
from tests.hooks.support import Toy

STEPS, BATCH = 3, 2


def step(model_output, sample, prev_sample=None):
    mean = sample - 0.25 * model_output
    prev_sample = mean + torch.randn_like(mean) if prev_sample is None else prev_sample
    return prev_sample, -(prev_sample - mean).square().mean((1, 2)), mean, torch.ones(len(mean), 1, 1)


def _timestep(index):
    return torch.full((BATCH,), 0.93 - 0.3 * index)


@torch.no_grad()
def sample(model):
    path = [torch.randn(BATCH, 20, 16)]
    for index in range(STEPS):
        path.append(step(model(path[-1], _timestep(index)), path[-1])[0])
    return path


def score(model, path, index, fault=None):
    latent, timestep = path[index], _timestep(index)
    latent = torch.randn_like(latent) if fault == "latent" else latent
    timestep = timestep.bfloat16().float() if fault == "timestep" else timestep
    return step(model(latent, timestep), latent, path[index + 1])[1]


class Process:
    """A capture that is put aside while another has its turn, as if each had a process of its own."""

    def __init__(self, out, model, tap=True, **settings):
        out.mkdir(parents=True, exist_ok=True)
        self._arguments = out, model, tap, settings
        self.capture, self._ended = None, []

    @contextlib.contextmanager
    def running(self):
        out, model, tap, settings = self._arguments
        if self.capture is None:
            self.capture = start(Settings(str(out), taps=(f"{__name__}:step",) * tap, **settings), discover=False)
            self.capture.watch(model)
        current._sink = self.capture.sink
        try:
            yield
        finally:
            current._sink = None

    def restart(self):
        if self.capture is not None:
            self.capture.sink.end_windows()
            self._ended.append(self.capture)
        self.capture = None

    def close(self):
        self.restart()
        for capture in reversed(self._ended):
            capture.sink.close()


@dataclass
class Loop:
    """`fault` begins at the epoch `since`. It is timestep, latent, or sync for an engine that is no longer synced."""

    epochs: int
    apart: bool = False
    updates: int = 1
    batches: int = 2
    fault: str | None = None
    since: int = 0
    # A pass without grad on each trained row, "before" the pass with grad or "after" it.
    reference: str | None = None
    evaluations: tuple[int, ...] = ()
    # A sampling run between a rollout's updates.
    validates: bool = False
    by_hand: bool = False
    engine_restarts: tuple[int, ...] = ()
    resumes: tuple[int, ...] = ()
    # The epochs in which the engine runs without capture.
    uncaptured: range = range(0)

    def run(self, out, train_out=None, **settings):
        for _ in self.epoch_by_epoch(out, train_out, **settings):
            pass

    def epoch_by_epoch(self, out, train_out=None, **settings):
        torch.manual_seed(0)
        model = Toy()
        served = copy.deepcopy(model) if self.apart else model
        trainer = Process(train_out or out, model, **settings)
        engine = Process(out, served, side="rollout", **settings) if self.apart else trainer
        try:
            for epoch in range(self.epochs):
                fault = self.fault if epoch >= self.since else None
                if epoch in self.engine_restarts:
                    engine.restart()
                if epoch in self.resumes:
                    trainer.restart()
                with contextlib.nullcontext() if epoch in self.uncaptured else engine.running():
                    paths = self._roll_out(served, model, epoch, fault)
                with trainer.running():
                    self._train(model, paths, fault)
                yield epoch
        finally:
            for process in dict.fromkeys((trainer, engine)):
                process.close()

    def _roll_out(self, served, model, epoch, fault):
        if epoch in self.evaluations:
            weights = copy.deepcopy(served.state_dict())
            for parameter in served.parameters():
                parameter.data.mul_(0.9)
            sample(served)
            served.load_state_dict(weights)
        if self.apart and fault != "sync":
            served.load_state_dict(model.state_dict())
        return [sample(served) for _ in range(self.batches)]

    def _train(self, model, paths, fault):
        optimizer = None if self.by_hand else torch.optim.SGD(model.parameters(), lr=0.05)
        for update in range(self.updates):
            for path in paths[update :: self.updates]:
                for index in torch.randperm(STEPS).tolist():
                    if self.reference == "before":
                        torch.no_grad()(score)(model, path, index)
                    score(model, path, index, fault).mean().backward()
                    if self.reference == "after":
                        torch.no_grad()(score)(model, path, index)
            if optimizer:
                optimizer.step()
            for parameter in model.parameters():
                if self.by_hand:
                    parameter.data -= 0.05 * parameter.grad
                parameter.grad = None
            if self.validates and update == 0:
                sample(model)
