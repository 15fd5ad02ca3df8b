"""--accept on the command line, in standards, in pytest and in every report."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest

from tests.replay.kernels import USUAL, gain
from tests.replay.lab import Lab
from tests.support import ROOT, cli, pair, write


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return Lab(*USUAL, blocks=1).run(tmp_path_factory.mktemp("rounding") / "dump")


def test_without_the_flag_it_is_a_mismatch_that_points_to_it(dump):
    outcome = cli("compare", dump)
    assert (outcome.code, f"paritycheckcompare{dump}--acceptrounding" in "".join(outcome.out.split())) == (1, True)
    assert "[[waivers]]" not in outcome.out


def test_every_report_shows_what_was_accepted(dump, tmp_path):
    files = {kind: tmp_path / kind for kind in ("json", "markdown", "junit", "html")}
    outcome = cli(
        "compare",
        dump,
        "--accept",
        "rounding",
        "--verbose",
        *(word for kind in files for word in (f"--{kind}", files[kind])),
    )
    assert (outcome.code, outcome.out.split()[0]) == (0, "EQUIVALENT")
    for text in (outcome.out, *(files[kind].read_text() for kind in ("markdown", "junit", "html"))):
        for words in ("Accepted: rounding", "The smallest fault", "move a log-prob by", "AdaLayerNormZero"):
            assert words in " ".join(text.split())
    report = json.loads(files["json"].read_text())
    jsonschema.validate(report, json.loads((ROOT / "docs" / "report.schema.json").read_text()))
    assert (report["verdict"], report["acceptance"]["kinds"]) == ("equivalent", ["rounding"])
    norm = next(one for one in report["acceptance"]["accuracy"] if one["kind"] == "AdaLayerNormZero")
    assert norm["errors"][0] > 1.5 * norm["errors"][1]
    assert ElementTree.parse(files["junit"]).getroot().get("failures") == "0"


def test_a_standard_keeps_what_it_accepts(dump, tmp_path):
    standard = tmp_path / "s.json"
    assert "--accept rounding" in cli("record", dump, "--standard", standard).err
    assert "accepts rounding" in cli("record", dump, "--standard", standard, "--accept", "rounding").out
    assert json.loads(standard.read_text())["accept"] == ["rounding"]
    assert cli("compare", dump, "--standard", standard).out.startswith("EQUIVALENT")
    gain("proj_out")((lab := Lab(*USUAL, blocks=1)).rollout.dit)
    outcome = cli("compare", lab.run(tmp_path / "faulty"), "--standard", standard, "--portable")
    assert (outcome.code, "at proj_out" in outcome.text) == (1, True)


def test_the_pytest_fixture_takes_it(dump, assert_parity):
    assert assert_parity(dump, accept="rounding").verdict == "equivalent"
    with pytest.raises(AssertionError, match="MISMATCH"):
        assert_parity(dump)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--accept roundng", "The nearest is 'rounding'"),
        ("--accept unknown", "would let any fault pass"),
        ("--accept input-value", "Bound the difference with a waiver"),
        ("--accept weight-value", "Bound the difference with a waiver"),
        ("--accept cut-short", "what was not checked cannot be let pass"),
        ("--model a:B", "Add --accept rounding"),
        ("--accept rounding --model Flux", "Give MODULE:CLASS"),
        ("--accept rounding --model nowhere:Model", "No module named 'nowhere'"),
    ],
)
def test_bad_arguments_are_refused(dump, words, message):
    outcome = cli("compare", dump, *words.split())
    assert (outcome.code, message in outcome.err) == (2, True)


def test_a_config_file_may_accept_and_is_checked(dump, tmp_path):
    assert cli("compare", dump, "--config", write(tmp_path / "a.toml", 'accept = ["rounding"]')).code == 0
    assert (
        "b.toml: accept 'all'" in cli("compare", dump, "--config", write(tmp_path / "b.toml", 'accept = ["all"]')).err
    )


def test_plain_files_cannot_be_replayed(tmp_path):
    outcome = cli("compare", *pair(tmp_path, {"x": np.ones(2)}, {"x": np.zeros(2)}), "--accept", "rounding")
    assert (outcome.code, "use waivers" in outcome.err) == (2, True)


def test_without_torch_compare_works_and_the_flag_says_what_to_install(dump):
    script = "import sys; sys.modules['torch'] = None; from paritycheck.commands import main; main()"
    command = [sys.executable, "-c", script, "compare", dump]
    assert subprocess.run(command, capture_output=True).returncode == 1
    done = subprocess.run([*command, "--accept", "rounding"], capture_output=True, text=True)
    assert (done.returncode, "pip install torch" in done.stderr) == (2, True)
