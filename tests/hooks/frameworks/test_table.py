"""Each entry of the table, against a small function with the signature and the results of the framework's own."""

import importlib
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from paritycheck import attach
from paritycheck.hooks.frameworks.entries import frameworks
from tests.hooks.support import Toy, cli, events, holds, script, sites
from tests.support import ROOT

SIGMAS = torch.tensor([1.0, 0.75, 0.5, 0.0])
TIMESTEPS = SIGMAS[:-1] * 1000
SAMPLE, OUTPUT, FOLLOWING = torch.randn(3, 2, 4, 6, generator=torch.Generator().manual_seed(0))
MEAN = SAMPLE - OUTPUT
SCORE = {"mean": MEAN, "log_prob": (FOLLOWING - MEAN).sum((1, 2)), "prev_sample": FOLLOWING}
ROWS = {"sigma": SIGMAS[[2, 0]], "sigma_next": SIGMAS[[3, 1]]}
SECOND = {"sigma": SIGMAS[[1, 1]], "sigma_next": SIGMAS[[2, 2]]}
BACKEND = "miles.backends.fsdp_utils.sde_step_backend"


def assert_holds(step, settings, **tensors):
    expected = {"sample": SAMPLE, "model_output": OUTPUT, **tensors}
    assert [name for name, tensor in expected.items() if not holds(step, f"step.{name}", tensor)] == []
    assert step.layout.arguments == settings


def test_the_table_is_valid_and_names_each_function_once():
    functions = [step.function for entry in frameworks(()) for step in entry.steps]
    assert len(set(functions)) == len(functions) > 8


def test_miles_diffusions_step_with_timesteps(out, write_module):
    write_module(
        BACKEND,
        """
        class SdeStepBackend:
            def sde_step_logprob(self, model_output, timesteps, next_timesteps, sample, *, prev_sample, noise_level):
                mean = sample - model_output
                return prev_sample, (prev_sample - mean).sum((1, 2)), mean, torch.full((2, 1, 1), 0.3)
        class DiffusersSdeStepBackend(SdeStepBackend): ...
        """,
    )
    attach(Toy(), out)
    backend = import_module(BACKEND).DiffusersSdeStepBackend()
    backend.scheduler = SimpleNamespace(sigmas=SIGMAS, timesteps=TIMESTEPS)
    backend.sde_step_logprob(OUTPUT, TIMESTEPS[[2, 0]], None, SAMPLE, prev_sample=FOLLOWING, noise_level=0.7)
    (step,) = events(out, "step")
    assert_holds(step, {"noise_level": 0.7, "sde_type": "sde"}, **SCORE, **ROWS, std=torch.full((2,), 0.3))


@pytest.mark.parametrize(("backend", "settings"), [("CpsSdeStepBackend", {"sde_type": "cps"}), ("Own", {})])
def test_miles_diffusions_step_with_sigmas_for_each_row_and_named_results(out, write_module, backend, settings):
    write_module(
        BACKEND,
        f"""
        from collections import namedtuple
        Score = namedtuple("Score", "prev_sample log_prob prev_mean std_dev_t noise_std")
        class SdeStepBackend:
            def sde_step_logprob(self, model_output, sample, *, prev_sample, noise_level, sigmas, next_sigmas,
                                 sigma_max):
                mean = sample - model_output
                return Score(prev_sample, (prev_sample - mean).sum((1, 2)), mean, sigmas, sigmas / 2)
        class {backend}(SdeStepBackend): ...
        """,
    )
    attach(Toy(), out)
    getattr(import_module(BACKEND), backend)().sde_step_logprob(
        OUTPUT,
        SAMPLE,
        prev_sample=FOLLOWING,
        noise_level=0.7,
        sigmas=ROWS["sigma"],
        next_sigmas=ROWS["sigma_next"],
        sigma_max=SIGMAS[[1, 1]],
    )
    (step,) = events(out, "step")
    assert_holds(step, {"noise_level": 0.7, **settings}, **SCORE, **ROWS, std=ROWS["sigma"] / 2)
    assert "step.sigmas" not in sites(step)


@pytest.mark.parametrize("tapped_by_name", [False, True])
def test_flow_factorys_step_gives_its_mean_to_the_dump_and_not_to_its_caller(out, write_module, tapped_by_name):
    name = write_module(
        "flow_factory.scheduler.flow_match_euler_discrete",
        """
        class FlowMatchEulerDiscreteSDEScheduler:
            dynamics_type = "Flow-SDE"
            def step(self, noise_pred, timestep, latents, next_latents=None, timestep_next=None, noise_level=None,
                     return_dict=True, return_kwargs=("log_prob",), dynamics_type=None):
                mean = latents - noise_pred
                made = dict(next_latents=next_latents, next_latents_mean=mean, noise_pred=noise_pred,
                            log_prob=(next_latents - mean).sum((1, 2)), std_dev_t=torch.tensor(0.25), dt=-1.0)
                return {key: made[key] for key in return_kwargs} if return_dict else tuple(made.values())
        """,
    )
    attach(Toy(), out, taps=[f"{name}:FlowMatchEulerDiscreteSDEScheduler.step"] * tapped_by_name)
    scheduler = import_module(name).FlowMatchEulerDiscreteSDEScheduler()
    scheduler.sigmas, scheduler.timesteps = SIGMAS, TIMESTEPS
    asked = ["log_prob", "dt"]
    result = scheduler.step(
        OUTPUT, ROWS["sigma"] * 1000, SAMPLE, FOLLOWING, ROWS["sigma_next"] * 1000, 0.8, True, asked
    )
    assert list(result) == asked == ["log_prob", "dt"]
    scheduler.step(OUTPUT, TIMESTEPS[1], SAMPLE, FOLLOWING, return_dict=False, dynamics_type="CPS")
    named, in_order = events(out, "step")
    assert_holds(named, {"noise_level": 0.8, "sde_type": "sde"}, **SCORE, **ROWS, std=torch.full((2,), 0.25))
    assert_holds(in_order, {"sde_type": "cps"}, **SCORE, **SECOND, std=torch.full((2,), 0.25))


def test_verl_omnis_step_by_its_own_count_and_by_timestep(out, write_module):
    name = write_module(
        "verl_omni.pipelines.schedulers.flow_match_sde",
        """
        class FlowMatchSDEDiscreteScheduler:
            def sample_previous_step(self, sample, model_output, timestep=None, noise_level=0.7, prev_sample=None,
                                     sde_type="sde"):
                mean = sample - model_output
                following = mean + 1 if prev_sample is None else prev_sample
                return following, (following - mean).sum((1, 2)), mean, torch.tensor(0.5), "sqrt_dt"
        """,
    )
    attach(Toy(), out)
    scheduler = import_module(name).FlowMatchSDEDiscreteScheduler()
    scheduler.sigmas, scheduler.timesteps, scheduler.step_index = SIGMAS, TIMESTEPS, 1
    scheduler.sample_previous_step(SAMPLE, OUTPUT, sde_type="dance_sde")
    scheduler.sample_previous_step(SAMPLE, OUTPUT, TIMESTEPS[[2, 0]], prev_sample=FOLLOWING)
    drew, scored = events(out, "step")
    assert_holds(drew, {"noise_level": 0.7, "sde_type": "dance"}, mean=MEAN, prev_sample=MEAN + 1, **SECOND)
    assert_holds(scored, {"noise_level": 0.7, "sde_type": "sde"}, **SCORE, **ROWS)
    assert drew.record.drew and not scored.record.drew


def test_unirls_step(out, write_module):
    name = write_module(
        "unirl.sde.kernels",
        """
        class StepStrategy:
            def denoise(self, noise_pred, sample, sigma, sigma_next, *, eta=1.0, prev_sample=None, step_index=0):
                mean = sample - noise_pred
                return prev_sample, (prev_sample - mean).sum((1, 2)), mean
        class FlowSDEStrategy(StepStrategy):
            canonical_name, log_prob_no_const = "flow", False
        """,
    )
    attach(Toy(), out)
    import_module(name).FlowSDEStrategy().denoise(OUTPUT, SAMPLE, SIGMAS[1], SIGMAS[2], eta=0.7, prev_sample=FOLLOWING)
    (step,) = events(out, "step")
    assert_holds(step, {"noise_level": 0.7, "sde_type": "sde", "log_prob_no_const": False}, **SCORE, **SECOND)


@pytest.mark.versions
@pytest.mark.parametrize(("strategy", "sde_type"), [("Flow", "sde"), ("CPS", "cps"), ("Dance", "dance")])
def test_the_installed_unirl(out, monkeypatch, strategy, sde_type):
    monkeypatch.syspath_prepend(ROOT / ".venv" / "unirl-0.2.0")
    kernels = importlib.import_module("unirl.sde.kernels")
    attach(Toy(), out)
    kernel = getattr(kernels, f"{strategy}SDEStrategy")()
    following, log_prob, mean = kernel.denoise(OUTPUT, SAMPLE, SIGMAS[1], SIGMAS[2], eta=0.7)
    (step,) = events(out, "step")
    settings = {"noise_level": 0.7, "sde_type": sde_type, "log_prob_no_const": sde_type == "cps"}
    assert_holds(step, settings, prev_sample=following, log_prob=log_prob, mean=mean, **SECOND)


DANCE = """
    import torch
    from tests.hooks.support import Toy, toy_inputs

    def flux_step({parameters}):
        return latents + 1, latents - model_output, latents.sum((1, 2))

    latents, timestep = toy_inputs()
    output = Toy()(latents, timestep)
    flux_step(output, latents, 0.3, torch.tensor([1.0, 0.75, 0.5, 0.0]), 1, None, True, True)
"""


@pytest.mark.parametrize("own", [True, False])
def test_dancegrpos_step_in_the_main_script_and_no_other_function_of_its_name(tmp_path, own):
    rest = "eta, sigmas, index, prev_sample, grpo, sde_solver" if own else "*rest"
    path = script(tmp_path, DANCE.format(parameters=f"model_output, latents, {rest}"))
    done = cli("dump", "--out", tmp_path / "dump", "--model", "Toy", "--", sys.executable, path)
    assert done.returncode == 0, done.stderr
    steps = events(tmp_path / "dump", "step")
    assert len(steps) == own
    for step in steps:
        assert holds(step, "step.sigma", SECOND["sigma"]) and step.layout.arguments == {"noise_level": 0.3}
        # The second result is the predicted clean latent.
        assert "step.log_prob" in sites(step) and "step.mean" not in sites(step)


def test_miles_diffusions_ltx_model_is_discovered(out, write_module):
    from paritycheck.hooks.boot.settings import Settings
    from paritycheck.hooks.install import start

    name = write_module(
        "ltx_core.model.transformer.model",
        """
        from dataclasses import dataclass
        @dataclass
        class Modality:
            latent: torch.Tensor
            timesteps: torch.Tensor
        class LTXModel(torch.nn.Module):
            def forward(self, video, audio, perturbations):
                return video.latent * 2, None
        """,
    )
    start(Settings(str(out)), discover=True)
    module = import_module(name)
    module.LTXModel()(module.Modality(SAMPLE, TIMESTEPS[:2]), None, None)
    (call,) = events(out)
    assert holds(call, "input.video.latent", SAMPLE) and holds(call, "output", SAMPLE * 2)
