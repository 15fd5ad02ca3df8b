"""A log-prob gap of exactly 0 is believed where the outputs' gap is exactly 0 too."""

import pytest

from tests.support import cli, stream


@pytest.mark.parametrize(("output_gap", "doubted"), [(0.0, False), (1e-5, True), (None, True)])
def test_a_gap_of_zero_is_doubted_unless_the_outputs_are_equal(tmp_path, output_gap, doubted):
    gaps = {"train/log_prob_mean_abs_diff": 0.0, "train/model_output_mean_abs_diff": output_gap}
    run = stream(tmp_path / "run.jsonl", {name: [[1, gap]] for name, gap in gaps.items() if gap is not None})
    outcome = cli("record", "--metrics", run, "--standard", tmp_path / "standard.json")
    assert (outcome.code, "zero by construction" in outcome.text) == (0, doubted)
