"""What is judged, and what is only counted."""

import json
import shutil

import pytest

from paritycheck import InputError, compare
from paritycheck.report.terminal import render
from tests.comparator.synthetic import copy_events

# scenario: rows judged, reference rows, off-policy rows
CLEAN = {
    "clean": (16, 0, 0),
    "fp32": (16, 0, 0),
    "digests_only": (16, 0, 0),
    "bare_std": (16, 0, 0),
    "bare_std_and_a_rough_root": (16, 0, 0),
    "with_ops": (16, 0, 0),
    "joint_on_both_sides": (16, 0, 0),
    "two_rollouts": (32, 0, 0),
    "two_updates": (8, 0, 8),
    "critic_steps_first": (16, 0, 0),
    "other_passes": (32, 32, 0),
    "one_model": (32, 0, 0),
    "one_model_with_other_passes": (64, 64, 0),
    "one_model_untapped": (64, 64, 0),
}


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_run_has_parity(judged, name):
    result = judged(name)
    assert (result.verdict, result.findings) == ("parity", ())
    assert (result.rows.paired, result.rows.reference, result.rows.off_policy) == CLEAN[name]
    assert result.tensors.bit_exact == result.tensors.compared > 100 * result.rows.paired
    assert len(render(result).splitlines()) <= 10
    assert result.coverage.step_observed == ("untapped" not in name)


def test_rounds_with_the_same_seeds_are_paired_each_with_its_own_rollout(judged):
    result = judged("same_seeds_again")
    assert [finding.cause for finding in result.findings] == ["same-noise"]
    assert result.rows.paired == 32 and result.tensors.bit_exact == result.tensors.compared


@pytest.mark.parametrize("name", ["no_sync", "no_sync_same_seeds", "critic_and_a_fault", "one_model_with_a_cast"])
def test_no_rule_excuses_a_fault(judged, name):
    result = judged(name)
    assert (result.verdict, result.rows.off_policy) == ("mismatch", 0)


def test_a_row_filter_keeps_the_same_rows_on_both_sides(judged):
    result = judged("half_of_the_rows")
    assert (result.verdict, result.rows.unpaired_train, result.rows.left_out) == ("parity", 0, 0)
    assert 0 < result.rows.paired < 16


def test_a_partner_that_a_filter_left_out_is_no_mismatch(judged, lab, tmp_path):
    one_side(lab / "half_of_the_rows", tmp_path / "rollout", "rollout")
    one_side(lab / "clean", tmp_path / "train", "train")
    result = compare(tmp_path / "train", tmp_path / "rollout")
    assert (result.verdict, result.rows.paired) == ("parity", judged("half_of_the_rows").rows.paired)
    assert result.rows.left_out == 16 - result.rows.paired


def one_side(source, target, side):
    copy_events(source, target, lambda record, call: call.side == side and (record.kind != "update" or side == "train"))


def test_ambiguous_rows_are_reported_and_not_guessed(judged):
    rows = judged("conds_mixed_up").rows
    assert (rows.paired, rows.unpaired_train, rows.ambiguous) == (4, 4, 4)


def test_weights_are_compared_where_no_row_pairs(judged):
    result = judged("fresh_noise")
    assert result.verdict == "inconclusive"
    assert "begin with the same weights" in result.doubts[0]


def test_two_runs_are_judged_row_for_row(judged):
    same = judged("clean", "clean_again")
    assert (same.verdict, same.sides, same.rows.paired) == ("parity", ("left", "right"), 40 + 16)
    assert judged("clean", "other_seed").verdict == "inconclusive"
    assert judged("clean", "two_rollouts").rows.unpaired_train == 40 + 16


def test_two_rollouts_that_part_ways_have_one_finding(judged):
    result = judged("weight_fp8", "clean")
    assert [(f.cause, f.site) for f in result.findings] == [("weight-cast", "transformer_blocks.0.ff.net.2")]


def test_one_side_alone_is_refused(lab, tmp_path):
    one_side(lab / "clean", tmp_path / "train", "train")
    with pytest.raises(InputError, match="train side alone"):
        compare(tmp_path / "train")


def test_a_trainers_own_passes_are_not_taken_for_a_rollout(lab, tmp_path):
    copy_events(lab / "trainer_alone", tmp_path / "train", lambda record, call: call.side == "train", side=None)
    result = compare(tmp_path / "train")
    assert (result.verdict, result.tensors.compared) == ("inconclusive", 0)
    assert "nothing shows that this pass made them" in result.doubts[0]


def test_a_dump_is_not_compared_with_itself(judged):
    with pytest.raises(InputError, match="given twice"):
        judged("clean", "clean")


@pytest.fixture
def folder(lab, tmp_path):
    shutil.copytree(lab / "clean", tmp_path / "dump")
    return next((tmp_path / "dump").glob("process-*"))


def test_an_incomplete_capture_never_passes(folder):
    (folder / "status.ok").rename(folder / "status.incomplete")
    assert compare(folder.parent).verdict == "inconclusive"


def test_a_lost_record_never_passes(folder):
    (folder / "00000002.safetensors").unlink()
    assert "1 of its records are missing" in compare(folder.parent).doubts[0]


def test_a_lost_rank_never_passes(folder):
    process = json.loads((folder / "process.json").read_text())
    (folder / "process.json").write_text(json.dumps(process | {"world_size": 2}))
    result = compare(folder.parent)
    assert result.verdict == "inconclusive"
    assert "rank 1 did not" in result.doubts[0]


@pytest.mark.parametrize("lost", [1, 3, 20])
def test_the_loss_of_the_last_records_never_passes(folder, lost):
    for record in sorted(folder.glob("0*.safetensors"))[-lost:]:
        record.unlink()
    result = compare(folder.parent)
    assert result.verdict == "inconclusive"
    assert f"{lost} of its records are missing" in result.doubts[0]


def test_a_newer_format_is_refused(folder):
    (folder / "process.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer than this paritycheck"):
        compare(folder.parent)
