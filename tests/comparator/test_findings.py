"""Faults from public reports get a finding that says what, where and how to mend it, and the mended run passes."""

import json
import shutil

import pytest

from paritycheck import compare
from paritycheck.report.terminal import render
from tests.labs import programs
from tests.labs.forks import dump_loop, dump_pair
from tests.support import ROOT

EMBEDDER, QUERY = "time_text_embed.timestep_embedder", "transformer_blocks.0.attn.to_q"


def pair(folder, faults, **capture):
    return compare(*dump_pair(folder, faults, **capture)[0])


def loop(folder, **options):
    return compare(*dump_loop(folder, batches=1, **options)[0])


def named(result):
    return [(finding.cause, finding.site) for finding in result.findings]


def line_at(place):
    file, _, line = place.location.rpartition(":")
    return (ROOT / file).read_text().splitlines()[int(line) - 1]


def test_an_fp32_island_needs_both_its_dtype_and_its_gather(tmp_path):
    result = pair(tmp_path / "fault", "fp32-island")
    assert named(result) == [("compute-dtype", EMBEDDER), ("weight-cast", f"{EMBEDDER}.linear_1")]
    assert f'gather rule {{"{EMBEDDER}.linear_1": "fp32"}}' in result.findings[1].fix
    assert named(pair(tmp_path / "half", "fp32-island+island-advice")) == [("weight-cast", f"{EMBEDDER}.linear_1")]
    assert pair(tmp_path / "mended", "fp32-island+island-advice+island-gather").verdict == "parity"


def test_another_sigma_max_is_named(tmp_path):
    (finding,) = pair(tmp_path, "sigma-max").findings
    assert (finding.cause, finding.confidence) == ("schedule", "confirmed") and "sigma_max" in finding.fix
    assert "(1 - 0.99)), and the rollout's that of Flow-SDE" in finding.summary and "the next sigma" in finding.summary
    assert [(place.side, place.what) for place in finding.places] == [("train", "step"), ("rollout", "step")]
    assert ["prev_sample=d[" in line_at(finding.places[0]), "generator=g" in line_at(finding.places[1])] == [True, True]


def test_sigmas_that_were_made_again_from_the_timesteps(tmp_path):
    result = pair(tmp_path, "sigma-roundtrip")
    assert named(result) == [("schedule", "step.sigmas")]
    assert "multiplied by 1000 and divided back, gives the trainer's bits" in result.findings[0].summary
    # These runs are children of multiprocessing, whose own command line says nothing about the program.
    assert not any("multiprocessing" in origin.command for origin in result.origins)


@pytest.mark.parametrize(("stored", "words"), [(False, "in other places"), (True, "the rows in another order")])
def test_a_fused_adapter_that_was_cut_in_the_wrong_order(tmp_path, stored, words):
    dumps = dump_pair(tmp_path, "qkv-lora-layout")[0]
    for dump in () if stored else dumps:
        shutil.rmtree(dump / "weights")
    result = compare(*dumps)
    assert named(result) == [("weight-layout", QUERY)]
    assert "lora_B of to_q, to_k, to_v" in result.findings[0].summary and words in result.findings[0].summary


@pytest.mark.parametrize(
    ("change", "values", "cause", "words"),
    [
        ("transposed", "boundary", "weight-value", "no single cast"),
        ("transposed", "all", "weight-layout", "transposed"),
        ("one zero B", "boundary", "lora-missing", "rollout's lora_B is all zeros"),
        ("one zero B", "all", "lora-missing", "it works in 3 of 4 layers"),
    ],
)
def test_one_layers_weight(tmp_path, change, values, cause, words):
    result = loop(
        tmp_path, split=True, program=programs.with_model, change=change, side="rollout", capture={"values": values}
    )
    assert named(result) == [(cause, "transformer_blocks.1.attn.to_v")] and words in result.findings[0].summary
    assert [place.what for place in result.findings[0].places] == ["forward"] * 2
    assert "def forward" in line_at(result.findings[0].places[0])


def test_a_rope_table_of_another_length(tmp_path):
    result = pair(tmp_path, "rope-length")
    assert named(result) == [("padding", "pos_embed")]
    assert "train 9, rollout 5, so on the rollout side the tokens 5 to 8 have no entry" in result.findings[0].summary


def test_a_wrong_eps_stands_before_harmless_rounding(tmp_path):
    result = pair(tmp_path, "ln-fp32+eps")
    assert named(result) == [("kernel", "transformer_blocks.2.norm2"), ("kernel", "transformer_blocks.0.norm1")]
    assert "eps differs" in result.findings[0].summary
    assert line_at(result.findings[1].places[1]).lstrip().startswith("def once(")


@pytest.mark.parametrize("clear", [False, True])
def test_a_forward_on_autocasts_old_casts(tmp_path, clear):
    result = loop(
        tmp_path, program=programs.under_one_autocast, clear=clear, epochs=2, tapped=False, capture={"loss": False}
    )
    assert named(result) == ([] if clear else [("stale-cache", QUERY)])
    assert result.verdict == "parity" if clear else "torch.clear_autocast_cache()" in result.findings[0].fix


@pytest.mark.parametrize("restore", [False, True])
def test_weights_that_a_swap_left(tmp_path, restore):
    result = loop(tmp_path, program=programs.evaluating_an_ema, restore=restore)
    assert (result.verdict, named(result)) == (("parity", []) if restore else ("mismatch", [("weight-value", QUERY)]))
    assert (
        restore
        or "The trainer last held the rollout's values at its call 8, without grad" in result.findings[0].summary
    )


@pytest.mark.parametrize("loss", [True, False])
def test_two_runs_that_part_at_the_first_update(tmp_path, loss):
    options = {"program": programs.with_other_optimizer, "epochs": 2, "batches": 1, "capture": {"loss": loss}}
    (one,), (other,) = (dump_loop(tmp_path / str(rate), rate=rate, **options)[0] for rate in (0.01, 0.02))
    (path,) = other.glob("process-*/process.json")
    process = json.loads(path.read_text())
    path.write_text(json.dumps(process | {"libraries": process["libraries"] | {"peft": "0.1.0"}}))
    result = compare(one, other)
    (finding,) = result.findings
    assert finding.cause == "update" if loss else "the difference came with the update" in finding.summary
    top = " ".join(render(result, width=200, verbose=True).splitlines()[:4])
    assert "Compared SD3Transformer2DModel, run 20" in top and f"peft {process['libraries']['peft']} and 0.1.0" in top
    assert "nan" not in render(result, verbose=True)


def test_a_cast_input_names_the_call_of_the_dit(tmp_path):
    (finding,) = loop(tmp_path, fault="t_round").findings
    assert [(place.side, place.what) for place in finding.places] == [("train", "call"), ("rollout", "call")]
    assert "return m(" in line_at(finding.places[0])
