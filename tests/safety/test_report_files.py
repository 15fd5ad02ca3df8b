"""A report replaces only an earlier report, and an earlier verdict never outlives a command that reached none."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, cli, pair, write

KINDS = ("json", "markdown", "junit", "html")
X = np.arange(6, dtype=np.float32)
PARITYCHECK = Path(sys.executable).with_name("paritycheck")
RELEASED = {
    "json": '{\n  "format": 1,\n  "verdict": "parity",\n  "paths": []\n}\n',
    "markdown": "## PARITY: 1 of 1 tensors bit-exact\n",
    "junit": '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="paritycheck" tests="1" skipped="0"/>\n',
    "html": '\n<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<title>PARITY: paritycheck</title>\n',
}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def equal(tmp_path):
    return pair(tmp_path, {"x": X}, {"x": X})


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "stored")


@pytest.fixture
def earlier(tmp_path, equal):
    """The options that name four reports of parity."""
    options = [word for kind in KINDS for word in (f"--{kind}", str(tmp_path / f"report.{kind}"))]
    assert cli("compare", *equal, *options).code == 0
    assert passing(tmp_path) == set(KINDS)
    return options


def passing(folder):
    found = {kind: path.read_text() for kind in KINDS if (path := folder / f"report.{kind}").exists()}
    return {kind for kind, text in found.items() if "INCONCLUSIVE" not in text and '"inconclusive"' not in text}


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_option_taken_for_a_switch_costs_no_file(tmp_path, equal, kind):
    before = files(tmp_path)
    outcome = cli("compare", f"--{kind}", *equal)
    assert (outcome.code, "not a report" in outcome.err, files(tmp_path)) == (2, True, before)


@pytest.mark.parametrize("command", [["compare"], ["watch", "--once"]])
def test_no_file_of_a_dump_or_of_the_user_is_replaced(tmp_path, stored, command):
    (link := tmp_path / "link.json").symlink_to(stored / "standard.json")
    others = [write(tmp_path / "notes.md", "## Notes\n"), write(tmp_path / "theirs.xml", "<testsuites/>"), link]
    before = files(tmp_path)
    one_of_each = {(path.name[:3], path.suffix): path for path in files(stored)}.values()
    for number, path in enumerate([*others, *one_of_each, stored / "dump/process.json", stored / "dump/metrics.jsonl"]):
        assert cli(*command, stored / "dump", f"--{KINDS[number % 4]}", path).code == 2, path
        assert files(tmp_path) == before, path


def test_a_tensor_file_in_a_folder_that_is_compared_is_not_replaced(tmp_path):
    left, _ = pair(tmp_path / "a", {"x": X}, {"x": X})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    before = files(tmp_path)
    assert (cli("compare", tmp_path / "a", tmp_path / "b", "--html", left).code, files(tmp_path)) == (2, before)


def test_watch_appends_its_metrics_to_no_other_kind_of_file(tmp_path, stored, equal):
    before = files(tmp_path)
    for path in (stored / "standard.json", equal[0], *stored.glob("dump/run-*.ok")):
        assert (cli("watch", "--once", stored / "dump", "--metrics", path).code, files(tmp_path)) == (2, before)


def test_align_replaces_only_a_recipe(tmp_path, equal):
    before = files(tmp_path)
    outcome = cli("align", "sd3-fp16", "--out", equal[0], "--dumps", equal[1])
    assert (outcome.code, "not a recipe" in outcome.err, files(tmp_path)) == (2, True, before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", [*RELEASED.values(), ""], ids=[*RELEASED, "empty"])
def test_an_earlier_report_is_replaced_by_rename_behind_its_link(tmp_path, equal, kind, text):
    write(tmp_path / "old", text).chmod(0o640)
    os.link(tmp_path / "old", tmp_path / "same")
    (tmp_path / "link").symlink_to("old")
    assert cli("compare", *equal, f"--{kind}", tmp_path / "link").code == 0
    assert (tmp_path / "old").read_text() != (tmp_path / "same").read_text() == text
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "old").stat().st_mode & 0o777) == (True, 0o640)


def test_a_report_goes_to_a_device_or_beside_a_dump(tmp_path, equal, stored):
    done = subprocess.run([PARITYCHECK, "compare", *equal, "--markdown", "/dev/stdout"], capture_output=True, text=True)
    assert (done.returncode, "## PARITY" in done.stdout) == (0, True)
    cli("compare", stored / "dump", "--json", stored / "dump/report.json")
    assert "verdict" in json.loads((stored / "dump/report.json").read_text())


def test_a_full_disk_leaves_neither_a_stub_nor_the_earlier_verdict(tmp_path, equal, earlier):
    done = subprocess.run(
        [PARITYCHECK, "compare", *equal, "--html", tmp_path / "report.html"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "cannot be written" in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir() if path.suffix in (".html", ".partial")] == []


@pytest.mark.parametrize(
    "words",
    [
        ["compare", "--no-such-option"],
        ["compare", "--clip-range", "wide"],
        ["compare", "--accept", "nothing-known"],
        ["--no-such-option", "compare"],
        ["watch", "--once"],
        ["watch", "--once", "--clip-range=wide"],
    ],
    ids=" ".join,
)
def test_a_command_that_cannot_use_its_input_leaves_no_earlier_verdict(tmp_path, equal, earlier, words):
    assert (cli(*words, *equal, *earlier).code, passing(tmp_path)) == (2, set())
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "inconclusive"


def test_asking_for_help_changes_no_report(tmp_path, earlier):
    assert (cli("compare", *earlier, "--help").code, passing(tmp_path)) == (0, set(KINDS))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_compare_that_is_interrupted_or_killed_for_memory_leaves_no_earlier_verdict(tmp_path, equal, earlier, number):
    os.mkfifo(config := tmp_path / "config.toml")
    command = [PARITYCHECK, "compare", *equal, "--config", config, *earlier]
    with (
        subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process,
        config.open("w"),
    ):
        process.send_signal(number)
        assert (process.wait() != 0, passing(tmp_path)) == (True, set())


def test_a_compare_that_runs_out_of_memory_leaves_no_earlier_verdict(tmp_path, equal, earlier, monkeypatch):
    def exhausted(*args, **kwargs):
        raise MemoryError

    monkeypatch.setattr("paritycheck.api.compare.compare", exhausted)
    assert (cli("compare", *equal, *earlier).code, passing(tmp_path)) == (2, set())
