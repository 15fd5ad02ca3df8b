"""A step that has moved, or that never fires, is reported with the functions that look like one."""

import sys
from importlib import import_module
from itertools import pairwise

import pytest
import torch

import paritycheck
from paritycheck import attach
from paritycheck.dump.hook_points import silent_steps
from paritycheck.dump.reader import open_dump
from tests.hooks.support import Toy, cli, events, script, sites, toy_inputs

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


def sample_and_train(out, module, **options):
    """A sampler that draws its own latents, and a trainer that scores them with this module's `score`."""
    torch.manual_seed(0)
    model, (latent, _) = Toy(), toy_inputs()
    attach(model, out, **options)
    inputs = [(latent, torch.full((2,), 900.0))]
    with torch.no_grad():
        for timestep in (600.0, 300.0, 0.0):
            inputs.append(
                (inputs[-1][0] - 1e-4 * model(*inputs[-1]) + 0.1 * torch.randn_like(latent), torch.full((2,), timestep))
            )
    for (latent, timestep), (following, _) in pairwise(inputs):
        import_module(module).score(model(latent, timestep), latent, following)
    paritycheck.detach()
    return out


def test_compare_is_inconclusive_and_says_so(out, write_module):
    write_module("miles.losses", STEP.format("score"))
    import_module("miles.losses")
    result = paritycheck.compare(sample_and_train(out, "miles.losses"))
    assert result.verdict == "inconclusive" and result.rows.paired == 6
    assert any("miles_diffusion's trainer ran" in doubt and "miles.losses:score" in doubt for doubt in result.doubts)


def test_a_standard_from_before_a_step_was_in_the_table_is_still_met(out, tmp_path, write_module, monkeypatch):
    write_module("ours", STEP.format("score"))
    standard = tmp_path / "standard.json"
    paritycheck.record(sample_and_train(out / "before", "ours"), standard=standard)
    (tmp_path / "ours.toml").write_text('name = "ours"\n[[steps]]\nfunction = "ours:score"')
    monkeypatch.setenv("PARITYCHECK_FRAMEWORKS", str(tmp_path / "ours.toml"))
    after = sample_and_train(out / "after", "ours")
    assert len(events(after, "step")) == 3 and not paritycheck.compare(after, standard=standard).standard.failures


NAMED_STEP = """
    def score(model_output, sample, prev_sample, sigmas=torch.tensor([0.9, 0.3]), wanted=("log_prob", "mean")):
        mean = sample - model_output
        made = dict(log_prob=(prev_sample - mean).mean((1, 2)), mean=sample * {}, centre=mean, std=torch.tensor(0.5))
        return {{name: made[name] for name in wanted}}
"""
ENTRY = """
name = "ours"
[[steps]]
function = "ours:score"
arguments = { sigma = "sigmas", sigmas = "table" }
results = { log_prob = "log_prob", mean = "centre", std = "std" }
requests = { wanted = ["centre", "std"] }
"""


def test_a_standard_recorded_with_a_tap_is_met_once_an_entry_reads_the_step_otherwise(
    out, tmp_path, write_module, monkeypatch
):
    write_module("ours", NAMED_STEP.format(2))
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    paritycheck.record(sample_and_train(out / "before", "ours", taps="ours:score"), standard=old)
    (tmp_path / "ours.toml").write_text(ENTRY)
    monkeypatch.setenv("PARITYCHECK_FRAMEWORKS", str(tmp_path / "ours.toml"))
    after = sample_and_train(out / "after", "ours", taps="ours:score")
    assert {"step.std", "step.sigma"} <= set(sites(events(after, "step")[0]))
    assert paritycheck.compare(after, standard=old).standard.failures == ()

    # The usual reading is in no new standard, and is not judged between two runs.
    paritycheck.record(sample_and_train(out / "untapped", "ours"), standard=new)
    assert paritycheck.compare(after, standard=new).standard.failures == ()
    write_module("ours", NAMED_STEP.format(30))
    del sys.modules["ours"]
    changed = sample_and_train(out / "changed", "ours", taps="ours:score")
    assert paritycheck.compare(changed, after).verdict == "parity"
    assert paritycheck.compare(changed, standard=old).standard.departure.site == "step.mean"
