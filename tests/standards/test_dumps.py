import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import paritycheck
from paritycheck.result.log_probs import LogProb
from paritycheck.result.standards import Departure
from paritycheck.standards.check import portable_failures
from paritycheck.standards.observation import log_prob_bound, portable_part
from paritycheck.standards.upgrade import class_in
from tests.standards.runs import write_run
from tests.support import cli, write


@pytest.fixture
def standard(tmp_path):
    assert cli("record", write_run(tmp_path / "first"), "--standard", tmp_path / "standard.json").code == 0
    return tmp_path / "standard.json"


@pytest.fixture
def run(tmp_path):
    return lambda name="run", **settings: write_run(tmp_path / name, **settings)


@pytest.mark.parametrize("settings", [{}, {"ranks": 2, "shuffle": 5}])
def test_a_repeat_meets_the_standard_in_any_order_of_rows(standard, run, settings):
    result = paritycheck.compare(run(**settings), standard=standard)
    assert (result.verdict, result.standard.parts) == ("parity", ("portable", "digests", "metrics"))


@pytest.mark.parametrize(
    ("settings", "expected", "portable_code"),
    [
        ({"seed": 1}, "recipe.seed: 0 -> 1", 0),
        ({"dtype": "bfloat16"}, "train bf16, rollout bf16, where the standard has train fp16", 1),
        ({"loss": 0.25}, "train/loss at step 1.0: 0.25", 0),
        ({"samples": 1}, "3 rows judged, where the standard has 6", 1),
        ({"samples": 3}, "9 rows, where the standard has 6", 0),
        ({"drift": ("output", 2), "threads": 4}, "threads: 1 -> 4", 0),
    ],
)
def test_a_run_with_parity_can_fail_its_standard(standard, run, settings, expected, portable_code):
    dump = run(**settings)
    assert cli("compare", dump).code == 0
    outcome = cli("compare", dump, "--standard", standard)
    assert (outcome.code, expected in outcome.text) == (1, True)
    assert cli("compare", dump, "--standard", standard, "--portable").code == portable_code


@pytest.mark.parametrize(
    ("settings", "departure"),
    [
        ({"drift": ("blocks.1", 2)}, Departure(side="rollout", step="weights 0, step 2", site="blocks.1")),
        ({"fault": ("blocks.2", 1)}, Departure(side="train", step="weights 0, timestep 600", site="blocks.2")),
    ],
)
def test_where_a_run_first_left_its_standard(standard, run, settings, departure):
    assert paritycheck.compare(run(**settings), standard=standard).standard.departure == departure


@pytest.mark.parametrize(
    ("machine", "change"), [({"device": "cpu B"}, "cpu A -> cpu B"), ({"torch": "2.7"}, "2.6 -> 2.7")]
)
def test_another_class_is_inconclusive_until_it_is_recorded(tmp_path, standard, run, machine, change):
    other = run(drift=("blocks.0", 0), loss=0.75, **machine)
    outcome = cli("compare", other, "--standard", standard)
    assert outcome.code == 2
    assert f"paritycheck record {other} --standard {standard}" in outcome.out
    assert change in outcome.text
    outcome = cli("compare", other, "--standard", standard, "--portable")
    assert (outcome.code, "its bit-for-bit part was not judged" in outcome.text) == (0, True)
    assert "first record for this hardware" in cli("record", other, "--standard", standard).out
    assert [cli("compare", dump, "--standard", standard).code for dump in (other, tmp_path / "first")] == [0, 0]
    assert json.loads(standard.read_text())["metrics"] == {"train/loss": [[1.0, 0.75]]}


def test_recording_another_recipe_drops_the_other_classes(standard, run):
    assert (
        "dropped, since it was recorded from another"
        in cli("record", run(seed=1, device="cpu B"), "--standard", standard).out
    )
    assert list(json.loads(standard.read_text())["classes"]) == ["cpu B, torch 2.6"]


def test_a_lost_stream_is_no_pass(standard, run):
    dump = run()
    (dump / "metrics.jsonl").unlink()
    outcome = cli("compare", dump, "--standard", standard)
    assert (outcome.code, "Give the stream with --metrics" in outcome.text) == (2, True)


def test_a_stream_cut_short_matters_only_to_a_standard(standard, run):
    dump = run()
    write(dump / "metrics.jsonl", '{"train/lo')
    outcome = cli("compare", dump, "--verbose")
    assert (outcome.code, "line 1: not valid JSON" in outcome.text) == (0, True)
    assert cli("compare", dump, "--standard", standard).code == 2


def test_a_run_without_parity_is_recorded_only_when_told_and_still_fails(tmp_path, run):
    dump, path = run(fault=("blocks.1", 0)), tmp_path / "new.json"
    outcome = cli("record", dump, "--standard", path)
    assert (outcome.code, "fails parity at blocks.1" in outcome.err, path.exists()) == (2, True, False)
    assert cli("record", dump, "--standard", path, "--allow-mismatch").code == 0
    result = paritycheck.compare(dump, standard=path)
    assert (result.verdict, result.standard.failures) == ("mismatch", ())


def test_an_incomplete_dump_is_never_recorded(tmp_path, run):
    dump = run()
    status = next(dump.glob("train/*/status.ok"))
    status.rename(status.with_suffix(".incomplete"))
    assert cli("record", dump, "--standard", tmp_path / "new.json", "--allow-mismatch").code == 2


def test_waivers_live_in_the_standard_and_survive_a_new_recording(tmp_path, run):
    dump, path = run(fault=("output", 0)), tmp_path / "new.json"
    config = write(tmp_path / "config.toml", '[[waivers]]\nsite = "output"\nreason = "fused"\nmax_ulps = 1\n')
    assert cli("record", dump, "--standard", path, "--config", config).code == 0
    assert cli("record", dump, "--standard", path).code == 0
    assert cli("compare", dump, "--standard", path).code == 0
    assert cli("compare", run("worse", fault=("blocks.2", 0)), "--standard", path, "--portable").code == 1


def test_several_dumps_must_repeat(tmp_path, run):
    first, path = run("a"), tmp_path / "new.json"
    outcome = cli("record", first, run("b", drift=("blocks.1", 1)), "--standard", path)
    assert (outcome.code, "they part at blocks.1" in outcome.err, path.exists()) == (2, True, False)
    assert cli("record", first, run("c", shuffle=3), "--standard", path).code == 0


def test_a_folder_for_each_side_is_one_run_and_two_runs_are_not(tmp_path, standard, run):
    dump = run()
    sides, stream = (dump / "train", dump / "rollout"), ("--metrics", dump / "metrics.jsonl")
    assert cli("compare", *sides, *stream, "--standard", standard).code == 0
    assert cli("record", *sides, "--standard", tmp_path / "new.json").code == 0
    assert cli("compare", dump, tmp_path / "first", "--standard", standard).code == 2


def test_two_standards_are_compared_by_their_digests_too(tmp_path, standard, run):
    other = shutil.copy(standard, tmp_path / "other.json")
    assert cli("compare", standard, other).code == 0
    cli("record", run(drift=("output", 0)), "--standard", other)
    assert cli("compare", standard, other).code == 1


def gap(value, samples):
    others = {"approx_kl": 0, "ratio_abs_minus_1": 0, "clipfrac": 0, "derived": False, "clip_range": 1e-4, "steps": ()}
    return LogProb(samples=samples, log_prob_mean_abs_diff=value, **others)


@pytest.mark.parametrize("samples", [4, 8, 16, 128])
def test_the_log_prob_bound_holds_when_the_rounding_errors_are_drawn_again(samples):
    recorded, again = np.abs(np.random.default_rng(0).normal(0, 1e-5, (2, 5000, samples))).mean(axis=2)
    bounds = np.array([log_prob_bound(gap(value, samples)) for value in recorded.tolist()])
    assert np.mean(again > bounds) < 1 / 500


@pytest.mark.parametrize(
    ("recorded", "now", "fails"),
    [(1e-5, 2e-5, False), (1e-5, 8e-5, True), (0, 6e-8, False), (0, 1e-6, True), (1e-5, np.nan, True)],
)
def test_the_log_prob_bound_fails_a_gap_of_another_order(run, recorded, now, fails):
    result = paritycheck.compare(run())
    wanted = portable_part(replace(result, log_prob=gap(recorded, 8)), "parity")
    assert bool(list(portable_failures(wanted, replace(result, log_prob=gap(now, 8)), in_doubt=False))) == fails


def test_a_gpu_class_recorded_without_cuda_is_still_found():
    old, new = "cuda H100, torch 2.6, triton 3", "cuda H100, torch 2.6, cuda 12.4, cudnn 9, triton 3"
    assert (class_in([old], new), class_in([old, new], new)) == (old, new)
    assert class_in([new], new.replace("12.4", "12.6")) != new
