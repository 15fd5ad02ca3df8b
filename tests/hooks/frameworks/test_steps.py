"""Taps on a trainer's step function."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from paritycheck import attach
from paritycheck.dump.reader import open_dump
from tests.hooks.support import Toy, events, holds, script, sites

SIGMAS = torch.tensor([1.0, 0.75, 0.5, 0.0])


@pytest.fixture
def importable(tmp_path, monkeypatch, request):
    """Write a module under a name of its own, and return that name."""
    name = f"steps_{abs(hash(request.node.name))}"
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda text: script(tmp_path, text, f"{name}.py").stem
    sys.modules.pop(name, None)


def test_a_step_in_flow_grpos_form(out, importable):
    name = importable(
        """
        import torch
        def step(self, model_output, timestep, sample, noise_level=0.7, prev_sample=None, sde_type="cps"):
            mean = sample - model_output
            return mean + 1 if prev_sample is None else prev_sample, mean.sum(1), mean, torch.ones(2, 1)
        """
    )
    attach(Toy(), out, taps=[f"{name}:step"])
    step = importlib.import_module(name).step
    scheduler = SimpleNamespace(sigmas=SIGMAS, timesteps=SIGMAS[:-1] * 1000)
    sample, output = torch.randn(2, 5), torch.randn(2, 5, dtype=torch.bfloat16)
    following, log_prob, mean, _ = step(scheduler, output, torch.tensor([500.0, 1000.0]), sample)
    step(scheduler, output.requires_grad_(), torch.tensor([1.0, 2.0]), sample, prev_sample=following)
    drew, scored = events(out, "step")
    expected = {"sample": sample, "model_output": output.float(), "mean": mean, "log_prob": log_prob}
    expected |= {"prev_sample": following, "sigma": SIGMAS[[2, 0]], "sigma_next": SIGMAS[[3, 1]]}
    assert all(holds(drew, f"step.{site}", tensor) for site, tensor in expected.items())
    assert drew.site(1, "step.std").shape == (1,) and drew.site(1, "step.sigmas").shape == (4,)
    assert drew.layout.arguments == {"noise_level": 0.7, "sde_type": "cps"}
    assert (drew.record.drew, drew.record.grad, scored.record.drew, scored.record.grad) == (True, False, False, True)
    # These timesteps are not in the schedule, and a sigma is never guessed.
    assert "step.sigma" not in sites(scored)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("lp", {"log_prob"}),
        ("lp, mean", {"log_prob", "mean"}),
        ("next_latents, lp", {"log_prob"}),
        ("{'mean': mean, 'log_probs': lp}", {"log_prob", "mean"}),
    ],
)
def test_other_forms_and_a_function_imported_before_the_tap(out, importable, result, expected):
    name = importable(
        f"""
        def score(latents, noise_pred, next_latents):
            mean = latents - noise_pred
            lp = (next_latents - mean).sum(1)
            return {result}
        alias = score
        """
    )
    module = importlib.import_module(name)
    attach(Toy(), out, taps=f"{name}:score")
    latents, output, following = torch.randn(3, 2, 5)
    module.alias(latents, output, following)
    (step,) = events(out, "step")
    assert {site[5:] for site in sites(step)} == {"sample", "model_output", "prev_sample", *expected}
    assert holds(step, "step.prev_sample", following)
    assert "mean" not in expected or holds(step, "step.mean", latents - output)


def test_a_function_that_is_no_step_still_runs_and_the_dump_says_so(out, importable):
    name = importable("class Loss:\n    @staticmethod\n    def of(a): return a + 1")
    attach(Toy(), out, taps=[f"{name}:Loss.of"])
    assert importlib.import_module(name).Loss().of(1) == 2
    assert "has no tensors called sample and model_output" in open_dump(out).gaps[0]
