"""A capture can be ended, which leaves the process as it was found."""

import sys

import torch

from paritycheck import attach, detach, tap
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.install import start
from tests.hooks.support import Toy, events, toy_inputs


def step(model_output, sample):
    return sample + model_output


def _hooks():
    module = torch.nn.Module
    patched = (module.__init__, module.__setstate__, torch.compile, torch.optim.Optimizer.add_param_group)
    after_step = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    return *patched, Toy.forward, step, [*sys.meta_path], dict(after_step)


def test_detach_ends_the_capture_and_takes_every_hook_away(out):
    torch.optim.SGD(Toy().parameters())
    before = _hooks()
    start(Settings(str(out), models=("Toy",), taps=(f"{__name__}:step",)), discover=True)
    model, inputs = Toy(), toy_inputs()
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        tap("mean", step(model(*inputs), inputs[0])).sum().backward()
        optimizer.step()

    train()
    assert all(now != was for now, was in zip(_hooks(), before, strict=True))
    assert detach() == out
    assert _hooks() == before
    train()
    assert [event.record.kind for event in events(out, None)] == ["call", "step", "tap", "update"]
    assert detach() is None


def test_a_new_capture_may_follow(out):
    model = Toy()
    for name, calls in (("first", 1), ("second", 2)):
        attach(model, out / name)
        for _ in range(calls):
            model(*toy_inputs())
        detach()
    assert [len(events(out / name)) for name in ("first", "second")] == [1, 2]


def test_a_hook_that_something_else_has_wrapped_stays_and_passes_calls_through(out):
    class Own(Toy):
        pass

    model = Own()
    expected = model(*toy_inputs())
    attach(model, out)
    ours = Own.forward
    Own.forward = theirs = lambda *args: ours(*args) + 1
    detach()
    assert Own.forward is theirs and torch.equal(model(*toy_inputs()), expected + 1) and not events(out)
