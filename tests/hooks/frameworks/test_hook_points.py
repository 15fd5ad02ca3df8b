"""A step that has moved, or that never fires, is reported with the functions that look like one."""

import sys
from importlib import import_module

import pytest
import torch

from paritycheck import attach
from paritycheck.dump.hook_points import silent_steps
from paritycheck.dump.reader import open_dump
from tests.hooks.support import Toy, cli, script, toy_inputs

OLD_HOME = "miles.utils.sde_log_prob"
STEP = "def {}(model_output, sample, prev_sample):\n    return (prev_sample - sample + model_output).mean((1, 2))\n"


def train(out, step=None, grad=True, **options):
    model, (latent, timestep) = Toy(), toy_inputs()
    attach(model, out, **options)
    with torch.set_grad_enabled(grad):
        output = model(latent, timestep)
        if step:
            module, _, function = step.partition(":")
            getattr(import_module(module), function)(output, latent, latent)
    return silent_steps(open_dump(out).folders)


def test_a_step_that_fires_is_not_mentioned(out, write_module):
    import_module(write_module(OLD_HOME, STEP.format("sde_step_with_logprob")))
    assert train(out, f"{OLD_HOME}:sde_step_with_logprob") == []


def test_a_step_that_is_not_found(out, write_module):
    import_module(write_module("miles.losses", STEP.format("score") + "def unrelated(sample): ..."))
    (sentence,) = train(out, "miles.losses:score")
    assert sentence.startswith("miles_diffusion's trainer ran, and its step was not found at miles.")
    assert sentence.endswith("These look like a step: miles.losses:score. Give the right one to --tap")


def test_a_step_that_is_still_there_and_no_longer_used(out, write_module):
    import_module(write_module(OLD_HOME, STEP.format("sde_step_with_logprob")))
    method = "class Backend:\n    @torch.enable_grad()\n    def score(self, noise_pred, latents, next_latents): ..."
    import_module(write_module("miles.backend", method))
    (sentence,) = train(out)
    assert f"its step {OLD_HOME}:sde_step_with_logprob was never called with grad" in sentence
    assert "These look like a step: miles.backend:Backend.score." in sentence


def test_a_tap_on_the_moved_step_settles_it(out, write_module):
    import_module(write_module("miles.losses", STEP.format("score")))
    assert train(out, "miles.losses:score", taps="miles.losses:score") == []


def test_a_step_whose_arguments_have_changed_is_silent_and_the_capture_goes_on(out, write_module):
    import_module(write_module(OLD_HOME, "def sde_step_with_logprob(a, b, c): ..."))
    assert len(train(out, f"{OLD_HOME}:sde_step_with_logprob")) == 1
    assert open_dump(out).gaps == []


def test_a_process_that_only_samples_is_no_trainer(out, write_module):
    import_module(write_module("miles.losses", ""))
    assert train(out, grad=False) == []


@pytest.mark.parametrize(("module", "expected"), [("solver", 0), ("other", 1)])
def test_diffusionnft_is_not_taken_for_flow_grpo(out, write_module, module, expected):
    import_module(write_module(f"flow_grpo.diffusers_patch.{module}", ""))
    assert len(train(out)) == expected


def test_dump_says_so(tmp_path, write_module):
    write_module("unirl.kernels", STEP.format("score"))
    program = "import unirl.kernels\nfrom tests.hooks.support import *\nToy()(*toy_inputs())"
    done = cli("dump", "--out", tmp_path / "dump", "--model", "Toy", "--", sys.executable, script(tmp_path, program))
    said = " ".join(done.stderr.split())
    assert done.returncode == 0 and "UniRL's trainer ran" in said and "unirl.kernels:score" in said
