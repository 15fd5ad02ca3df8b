"""What the replay makes of a default dump: its few tokens, its other rows, and the weights that lie outside it."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from paritycheck import compare
from paritycheck.dump.budget import Budget
from paritycheck.hooks.capture.sample import MOST_LATENTS
from paritycheck.replay.forward.replayer import Replayer
from tests.replay.kernels import USUAL, change_output, gain
from tests.replay.lab import Lab, plain_cfg
from tests.replay.test_rounding import BLOCK, MODULES, UNFUSED, WORST
from tests.support import ROOT, cli

STEPS = 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A dump whose checkpoint has moved, and where that is now."""
    folder = tmp_path_factory.mktemp("default")
    dump = (lab := Lab(*USUAL, blocks=1)).run(folder / "dump")
    return dump, lab.checkpoint.rename(folder / "moved")


def test_without_the_weights_it_is_inconclusive_and_the_printed_command_settles_it(run):
    dump, checkpoint = run
    result = compare(dump, accept="rounding")
    assert (result.verdict, "holds no base weights" in result.doubts[0]) == ("inconclusive", True)
    words = [checkpoint if word == "PATH" else word for word in shlex.split(result.command)]
    assert cli(*words[1:]).out.startswith("EQUIVALENT")


def test_weights_are_proved_by_their_digests_and_not_by_their_names(run, tmp_path):
    dump, checkpoint = run
    weights = load_file(checkpoint / "model.safetensors")
    torch.save({f"dit.{number}": one.float() for number, one in enumerate(weights.values())}, tmp_path / "wide.pt")
    assert compare(dump, accept="rounding", weights=tmp_path / "wide.pt").verdict == "equivalent"
    weights["proj_out.weight"][-1, -1] += 0.01
    save_file(weights, tmp_path / "other.safetensors")
    result = compare(dump, accept="rounding", weights=tmp_path / "other.safetensors")
    assert (result.verdict, "for the weight proj_out.weight" in result.doubts[0]) == ("inconclusive", True)
    assert "paritycheck dump --out" in result.command and "--values sample" in result.command


PROGRAM = """
import copy, torch, paritycheck
from paritycheck.selftest.model import Dit, use_other_kernels

train = Dit(64, 1).bfloat16()
use_other_kernels(rollout := copy.deepcopy(train))
inputs = torch.randn(1, 16, 24, 24).bfloat16(), torch.rand(1).bfloat16()
with torch.no_grad(), paritycheck.label("rollout"):
    rollout(*inputs)
train(*inputs)
"""


@pytest.mark.extended
def test_the_printed_commands_settle_a_run_with_no_checkpoint_and_a_model_of_its_own(tmp_path):
    def shell(command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = command.replace("paritycheck ", f"python {ROOT / 'cli.py'} ")
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True)
        return done.stdout.decode().strip()

    (tmp_path / "train.py").write_text(PROGRAM)
    shell("paritycheck dump --out run --model Dit -- python train.py")
    said = shell("paritycheck compare run --accept rounding")
    assert said.startswith("INCONCLUSIVE") and said.endswith("--model MODULE:CLASS")
    said = shell(said.splitlines()[-1].replace("MODULE:CLASS", "paritycheck.selftest.model:Dit"))
    assert said.startswith("INCONCLUSIVE") and "left no checkpoint" in " ".join(said.split())
    assert shell(said.splitlines()[-1]).startswith("EQUIVALENT")


def test_a_sample_needs_no_checkpoint(tmp_path):
    dump = (lab := Lab(*USUAL, blocks=1)).run(tmp_path / "dump", values="sample")
    shutil.rmtree(lab.checkpoint)
    assert compare(dump, accept="rounding").verdict == "equivalent"


def test_a_weight_that_the_checkpoint_lacks_is_stored(tmp_path):
    lab = Lab(*USUAL, blocks=1)
    lab.rollout.before = lambda *_: [side.dit.proj_out.weight.data.mul_(2) for side in (lab.train, lab.rollout)]
    assert lab.judge(tmp_path / "dump").verdict == "equivalent"


def test_every_site_has_a_distance_with_no_replay(run):
    unequal = [site for site in compare(run[0]).sites if site.bit_exact < site.compared]
    assert len(unequal) > 20 and all(0 <= site.distance < 0.05 for site in unequal)


def test_kept_tokens_that_are_damaged_are_refused(run, tmp_path):
    dump = shutil.copytree(run[0], tmp_path / "dump")
    for path in dump.rglob("sample-*"):
        data = bytearray(path.read_bytes())
        data[-12] ^= 1
        path.write_bytes(data)
    outcome = cli("compare", dump, "--accept", "rounding", "--weights", run[1])
    assert (outcome.code, "no longer match their checksum" in outcome.err) == (2, True)


def test_a_device_without_memory_leaves_the_replay_to_the_cpu(run):
    attempts, attempt = [], Replayer._try_inputs

    def scarce(replayer, *args):
        attempts.append(replayer.device.type)
        if replayer.device.type != "cpu":
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return attempt(replayer, *args)

    with (
        mock.patch("paritycheck.replay.forward.replayer.chosen_device", return_value=torch.device("meta")),
        mock.patch.object(Replayer, "_try_inputs", scarce),
    ):
        assert compare(run[0], accept="rounding", weights=run[1]).verdict == "equivalent"
    assert attempts == ["meta", "cpu", "cpu"]


def test_a_cpu_without_memory_is_not_the_models_fault(run):
    with mock.patch.object(Replayer, "_walk", side_effect=RuntimeError("DefaultCPUAllocator: can't allocate memory")):
        (doubt,) = compare(run[0], accept="rounding", weights=run[1]).doubts
    assert "ran out of memory" in doubt and "--model" not in doubt


@pytest.mark.parametrize(
    ("words", "message"), [("--device cuda:99", "cannot be used"), ("--weights nowhere", "no such file or folder")]
)
def test_a_bad_device_or_checkpoint_is_refused(run, words, message):
    outcome = cli("compare", run[0], "--accept", "rounding", *words.split())
    assert (outcome.code, message in outcome.err) == (2, True)


def test_a_fault_in_tokens_that_were_not_kept_is_found_by_their_norms(tmp_path):
    lab = Lab(*USUAL)
    change_output(f"{BLOCK}.ff.net.2", lambda x: x.index_fill(1, torch.tensor([2, 3]), 0))(lab.rollout.dit)
    (finding,) = lab.judge(tmp_path / "dump").standing
    assert (finding.site, finding.title.partition(",")[0]) == (f"{BLOCK}.ff.net.2", "output 100% off in one token")


def test_the_output_has_drifted_and_a_fault_of_its_own_still_shows(tmp_path):
    lab = Lab(*WORST, seed=15, outliers=True)
    assert lab.judge(tmp_path / "clean").verdict == "equivalent"
    einsum = torch.einsum
    # The DiT's own forward puts its patches together with it.
    faulty = mock.patch("torch.einsum", lambda *args: (einsum(*args).float() * 1.01).bfloat16())
    lab.rollout.before, lab.train.before = (lambda *_: faulty.start()), (lambda *_: faulty.stop())
    assert [finding.site for finding in lab.judge(tmp_path / "faulty").standing] == ["output"]


def one_latent_keeps_tokens(out, path=None, faulty_step=None, seed=0, blocks=2, **options):
    lab, hooks = Lab(*UNFUSED, seed=seed, blocks=blocks), []

    def before(step, inputs):
        hooks.append(gain(path, 1.1)(lab.rollout.dit)) if step == faulty_step else [hook.remove() for hook in hooks]

    lab.rollout.before = before
    with mock.patch.dict(MOST_LATENTS, boundary=1):
        return lab.judge(out / "dump", steps=STEPS, **options)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(1, 25))])
def test_rows_without_tokens_are_held_against_the_replayed_ones(tmp_path, seed):
    result = one_latent_keeps_tokens(tmp_path, seed=seed)
    found = result.acceptance
    assert (result.verdict, found.rows_replayed, found.rows_without_values) == ("equivalent", 2, 2 * STEPS - 2)
    assert found.sensitivity.worst < found.sensitivity_without_values.worst < 0.1


@pytest.mark.parametrize(
    ("path", "step"),
    [
        (f"{BLOCK}.attn.to_k", 0),
        (f"{BLOCK}.ff_context.net.2", 1),
        *(pytest.param(path, number % STEPS, marks=pytest.mark.extended) for number, path in enumerate(MODULES)),
    ],
)
def test_a_layer_that_is_off_in_one_call_is_found(tmp_path, path, step):
    result = one_latent_keeps_tokens(tmp_path, path, step)
    assert (result.verdict, result.findings[0].site) == ("mismatch", path)


def test_rows_that_the_budget_left_with_digests_alone_do_not_pass(tmp_path):
    keeps = mock.PropertyMock(side_effect=lambda: keeps.call_count not in (1, 3))
    with mock.patch.object(Budget, "keeps_sketches", keeps):
        result = one_latent_keeps_tokens(tmp_path, blocks=1)
    assert (result.verdict, "--budget" in result.command) == ("inconclusive", True)
    assert any("with digests alone" in doubt for doubt in result.doubts)


@pytest.mark.parametrize(("scale", "verdict"), [(4.5, "equivalent"), (5.5, "inconclusive")])
def test_steps_whose_values_the_budget_left_out_are_held_against_the_others(tmp_path, scale, verdict):
    lab, at = Lab(*USUAL, blocks=1), [0]
    lab.train.before = lab.rollout.before = lambda step, inputs: at.__setitem__(0, step)
    lab.train.guide = lambda positive, negative: plain_cfg(positive, negative, scale if at[0] == 2 else 4.5)
    with (
        mock.patch.object(Budget, "value_fraction", property(lambda _: float(at[0] < 2))),
        mock.patch.dict(MOST_LATENTS, boundary=2),
    ):
        result = lab.judge(tmp_path / "dump", steps=3)
    assert result.verdict == verdict
    assert verdict == "equivalent" or "left out the values of step.model_output" in result.doubts[0]
