"""A cause that says only that values differ cannot be accepted whole."""

import json

import pytest

from paritycheck import compare, record
from tests.comparator.lab import Lab
from tests.support import cli, write


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    import torch

    import paritycheck

    lab, out = Lab(), tmp_path_factory.mktemp("noisy") / "dump"
    lab.train.edits["encoder_hidden_states"] = lambda x: x + 0.086 * torch.cos(1e3 * x)
    try:
        lab.run(out)
    finally:
        paritycheck.detach()
    return out


@pytest.mark.parametrize("cause", ["input-value", "weight-value"])
def test_the_flag_and_the_config_file_are_refused_with_the_way_out(dump, cause, tmp_path):
    config = write(tmp_path / "config.toml", f'accept = ["{cause}"]')
    for outcome in (cli("compare", dump, "--accept", cause), cli("compare", dump, "--config", config)):
        assert outcome.code == 2 and "[[waivers]]" in outcome.text


def test_a_standard_that_accepts_it_opens_and_no_longer_lets_it_pass(dump, tmp_path):
    record(dump, standard=(standard := tmp_path / "standard.json"), allow_mismatch=True)
    standard.write_text(json.dumps(json.loads(standard.read_text()) | {"accept": ["input-value"]}))
    result = compare(dump, standard=standard)
    assert (result.verdict, result.findings[0].cause) == ("mismatch", "input-value")
    assert any("Give it a waiver instead" in note for note in result.notes)


@pytest.mark.parametrize(("bound", "verdict"), [(0.1, "equivalent"), (0.001, "mismatch")])
def test_a_waiver_with_a_site_and_a_bound_takes_its_place(dump, bound, verdict, tmp_path):
    waiver = f'[[waivers]]\nsite = "input.encoder_hidden_states"\nmax_rel = {bound}\nreason = "another encoder"\n'
    assert compare(dump, config=write(tmp_path / "config.toml", waiver), accept="rounding").verdict == verdict
