"""Capture leaves a model's paths alone, outlives a fault in one observer, and follows a function that is replaced."""

import functools
import sys
from types import ModuleType

import pytest
import torch
from torch import nn

import paritycheck
from paritycheck import attach
from paritycheck.dump.browse import timeline
from paritycheck.dump.reader import open_dump
from paritycheck.hooks.capture import process
from paritycheck.hooks.frameworks import tap
from paritycheck.hooks.loss import accumulation, averages, backward, update
from paritycheck.hooks.model import registry, updates
from tests.hooks.conftest import out  # noqa: F401
from tests.hooks.support import Block, Toy, events, sites, toy_inputs


class Doubled(nn.Linear):
    def forward(self, values):
        return 2 * super().forward(values)


class Inherits(nn.Linear):
    pass


def signs_of_hooks(model):
    """All that sglang's and vLLM-Omni's models ask before they take a fast path."""
    everywhere = nn.modules.module
    return [
        bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks),
        *(
            (
                type(module),
                "forward" in vars(module),
                module._compiled_call_impl,
                bool(module._forward_hooks),
                bool(module._forward_pre_hooks),
                type(module).forward is nn.Linear.forward,
                module.forward.__func__ is type(module).forward,
            )
            for module in model.modules()
        ),
    ]


def test_a_model_cannot_tell_that_it_is_captured(out):  # noqa: F811
    model, seen, forwards = Toy(), [], (Block.forward, nn.Linear.forward)
    model.blocks[0].proj, model.blocks[1].proj = Doubled(16, 16), Inherits(16, 16)
    model.blocks[1].register_forward_hook(lambda *_: seen.append(signs_of_hooks(model)))
    model(*toy_inputs())
    attach(model, out)
    model(*toy_inputs())
    assert seen[1] == seen[0] and (Block.forward, nn.Linear.forward) == forwards
    (call,) = events(out)
    assert [site for site in sites(call, "output") if "proj" in site] == ["blocks.0.proj", "blocks.1.proj"]


def step(model_output, sample, prev_sample=None):
    mean = sample - model_output
    return mean + 1 if prev_sample is None else prev_sample, mean.flatten(1).mean(1), mean, torch.ones(len(mean))


@pytest.fixture
def sde(monkeypatch):
    module = ModuleType("their_sde")
    module.step = lambda model_output, sample, prev_sample=None: step(model_output, sample, prev_sample)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def train(model, sde, rounds=3, shift=0.0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for seed in range(rounds):
        latent, timestep = toy_inputs(seed=seed)
        with torch.no_grad(), paritycheck.label("rollout"):
            output = model(latent, timestep)
            following, *_ = sde.step(output, latent)
        _, log_prob, *_ = sde.step(model(latent, timestep + shift * seed), latent, following)
        log_prob.sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def kinds(dump):
    return [event.record.kind for event in timeline(open_dump(dump))]


@pytest.mark.parametrize("shift", [0.0, 0.1])
@pytest.mark.parametrize(
    ("owner", "name", "missing"),
    [
        (None, None, None),
        (backward.Pass, "__init__", "the loss"),
        (backward.Pass, "close", "the loss"),
        (update.Step, "read_gradients", "the loss"),
        (accumulation.Tally, "add_pass", "the loss"),
        (averages.Averages, "record", "the loss"),
        (updates.Updates, "_step_of", "the updates"),
        (updates, "_is_idle", "the updates"),
        (registry, "_masters", "the updates"),
        (tap, "read_results", "the steps"),
    ],
)
def test_an_observer_that_fails_loses_only_its_own_evidence(out, sde, monkeypatch, owner, name, missing, shift):  # noqa: F811
    if owner:
        monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    attach(model := Toy(), out, taps=["their_sde:step"])
    train(model, sde, shift=shift)
    paritycheck.detach()
    counts = [kinds(out).count(kind) for kind in ("call", "update", "step")]
    assert counts == [6, 3, 0 if missing == "the steps" else 6]
    result = paritycheck.compare(out)
    assert result.verdict == ("mismatch" if shift else "inconclusive" if missing else "parity")
    assert not missing or any(missing in doubt and "ZeroDivisionError" in doubt for doubt in result.doubts)


def _passing_on(inner):
    return lambda *args, **kwargs: inner(*args, **kwargs)


@pytest.mark.parametrize(
    "replacement",
    [
        lambda old: lambda model_output, sample, prev_sample=None: step(model_output, sample, prev_sample),
        lambda old: functools.wraps(old)(_passing_on(step)),
        lambda old: functools.wraps(old)(_passing_on(old)),
        _passing_on,
    ],
    ids=["another", "another under the old name", "a decorator", "a bare decorator"],
)
def test_a_tapped_function_that_is_replaced_is_recorded_once(out, sde, replacement):  # noqa: F811
    attach(model := Toy(), out, taps=["their_sde:step"])
    sde.step = theirs = replacement(sde.step)
    train(model, sde)
    paritycheck.detach()
    assert kinds(out) == ["call", "step", "call", "step", "update"] * 3 and sde.step is theirs
    assert paritycheck.compare(out).verdict == "parity"


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has only the old switches")
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_tf32_is_read_after_the_new_switch_was_set(precision):
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    try:
        matmul.fp32_precision = conv.fp32_precision = precision
        flags = process.flags(torch.device("cuda"))
    finally:
        matmul.fp32_precision, conv.fp32_precision = before
    assert flags["tf32_matmul"] == flags["tf32_conv"] == (precision == "tf32")
