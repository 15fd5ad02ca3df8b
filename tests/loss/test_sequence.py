"""Sequence-parallel trainers, with a sampler of their own or beside an engine."""

import pytest

import paritycheck
from tests.labs.forks import LOOP_TAP, captured, sequence


def dump(folder, capture=None, **options):
    captured(folder, sequence, capture=capture, **options)
    return folder


def causes(result):
    return [finding.cause for finding in result.findings]


@pytest.mark.parametrize(
    ("options", "capture"),
    [
        ({}, {}),
        ({"evaluate": True}, {"taps": (LOOP_TAP,)}),
        ({"gather_outside": True}, {"values": "all"}),
        ({"replicas": 2}, {}),
        ({"replicas": 2, "lags_from": 2}, {}),
    ],
    ids=str,
)
def test_its_own_sampler_is_compared_at_every_site(tmp_path, options, capture):
    result = paritycheck.compare(dump(tmp_path, capture, **options))
    assert (result.verdict, result.warnings, result.coverage.sharded) == ("parity", (), ()), result.findings
    assert result.rows.paired == 24 * options.get("replicas", 1)
    assert {"to_k", "out", "output"} <= {site.site for site in result.sites}
    assert result.coverage.step_observed == ("taps" in capture)


def test_a_fault_on_the_second_rank_is_placed_without_values(tmp_path):
    result = paritycheck.compare(dump(tmp_path, fault="second rank"))
    assert (result.verdict, result.first_divergence) == ("mismatch", "out")


@pytest.mark.parametrize("engine", [False, True])
def test_gradients_that_the_group_does_not_sum_come_before_their_consequences(tmp_path, engine):
    result = paritycheck.compare(dump(tmp_path, fault="group", engine=engine))
    assert (result.verdict, causes(result)[0]) == ("mismatch", "gradient")
    assert "sequence-parallel group" in result.findings[0].fix and "skipped" not in causes(result)


def test_a_backward_pass_that_drops_a_share_is_found_against_one_rank(tmp_path):
    whole, healthy, faulty = (
        dump(tmp_path / str(number), rounds=1, **options)
        for number, options in enumerate([{"ranks": 1}, {}, {"fault": "backward"}])
    )
    assert paritycheck.compare(faulty).verdict == paritycheck.compare(healthy, whole).verdict == "parity"
    for both in ((faulty, whole), (whole, faulty), (faulty, healthy)):
        (finding,) = paritycheck.compare(*both).findings
        assert finding.cause == "gradient" and "to_k" in finding.summary and "sequence" in finding.fix
