"""Models that have no family file, on the real sglang engine."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paritycheck import compare
from paritycheck.dump.reader import open_dump

pytestmark = pytest.mark.engine
ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1"}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/stack/loopback"), str(ROOT)])
FAULTY = {"tiny-z-image": "layers.1.feed_forward.w2", "tiny-flux.2-klein": "transformer_blocks.1.ff.linear_out"}


def run(out, module, *arguments):
    capture = [Path(sys.executable).with_name("paritycheck"), "dump", "--out", out, "--"] if out else []
    command = [*capture, sys.executable, "-m", f"tests.engines.{module}", *arguments]
    subprocess.run(command, env=ENVIRONMENT, check=True)
    return out


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    run(None, "new_models", "make", folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.mark.extended
@pytest.mark.parametrize("name", FAULTY)
def test_a_trainer_on_stock_diffusers(tmp_path, models, name):
    rollout = run(tmp_path / "rollout", "new_models", "rollout", models / name)
    result = compare(rollout, run(tmp_path / "train", "new_models", "train", models / name), accept="rounding")
    # FLUX.2-klein is bit-exact but for the odd last bit of its first layer, which depends on the CPU.
    assert result.verdict in ("parity", "equivalent") and result.rows.paired == 6
    faulty = run(tmp_path / "faulty", "new_models", "train", models / name, FAULTY[name])
    result = compare(rollout, faulty, accept="rounding")
    assert (result.verdict, result.findings[0].site) == ("mismatch", FAULTY[name])


def test_h3s_step_is_recorded_with_its_mean_and_its_spread(tmp_path):
    import torch

    (folder,) = (
        one for one in open_dump(run(tmp_path / "h3", "h3_rollout", tmp_path / "h3.pt", "0.7")).folders if one.events
    )
    truth = torch.load(tmp_path / "h3.pt", weights_only=False)
    calls, steps = ([event for event in folder.events if event.record.kind == kind] for kind in ("call", "step"))
    assert [step.layout.arguments["sde_type"] for step in steps] == ["sde", "sde", "sde", "ode"]
    generator = torch.Generator().manual_seed(1)
    for index, (call, step) in enumerate(zip(calls, steps, strict=True)):
        mean, std, drawn, log_prob = (step.site(0, f"step.{n}").load() for n in ("mean", "std", "drawn", "log_prob"))
        assert np.array_equal(call.site(0, "input.hidden_states").load(), truth["latents"][:, index])
        assert np.array_equal(drawn, truth["latents"][:, index + 1]) and log_prob == truth["log_probs"][0, index].item()
        assert np.array_equal(mean + torch.randn(mean.shape[1:], generator=generator).numpy() * std, drawn)
    assert np.array_equal(calls[0].site(0, "input.encoder_hidden_states").load().astype(float), truth["text"].float())
