"""`watch` outlives the folders that it drops, however they are laid out, and keeps its stream whole."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.hooks.support import PARITYCHECK, environment
from tests.safety.toy_run import CAPTURE
from tests.support import cli
from tests.windows.long_run import Loop


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "dump"
    Loop(7).run(out, every=2, keep=1)
    folders = [path.name for path in out.glob("process-*") if any(path.glob("0*.safetensors"))]
    (out / "ending-elsewhere-1.json").write_text(json.dumps(dict(host="elsewhere", pid=1, code=0, folders=folders)))  # noqa: C408
    return out


@pytest.fixture
def dump(captured, tmp_path):
    return shutil.copytree(captured, tmp_path / "parent/dump")


def windows(dump):
    outcome = cli("compare", dump, "--json", "-")
    return outcome.code, [window["outcome"] for window in json.loads(outcome.out)["windows"]]


@pytest.mark.parametrize("layout", ["plain", "parent", "linked dump", "linked folders"])
def test_watch_drops_windows_and_every_dump_that_held_them_still_passes(tmp_path, dump, layout):
    watched, expected = {"plain": dump, "parent": dump.parent}.get(layout, tmp_path / "links"), windows(dump)
    watched.mkdir(exist_ok=True)
    for path in {"linked dump": [dump], "linked folders": dump.glob("process-*")}.get(layout, ()):
        (watched / path.name).symlink_to(path)
    assert cli("watch", "--once", watched).code == 0
    assert sum(any(path.glob("0*.safetensors")) for path in dump.glob("process-*")) == 1
    assert windows(dump) == windows(watched) == expected == (0, ["parity"] * 5)


def test_metrics_begin_on_a_line_of_their_own(tmp_path, dump):
    (stream := tmp_path / "metrics.jsonl").write_text('{"step": 0, "loss": 1.0}')
    assert cli("watch", "--once", dump, "--metrics", stream).code == 0
    lines = [*map(json.loads, stream.read_text().splitlines())]
    assert (lines[0], len(lines)) == ({"step": 0, "loss": 1.0}, 6)


def test_a_watch_that_fails_after_windows_that_passed_leaves_no_report_of_parity(tmp_path, dump):
    def opened(folder):
        return (json.loads((folder / "process.json").read_text())["window"] or {"opened": 0})["opened"]

    (max(dump.glob("process-*"), key=opened) / "00000000.safetensors").write_bytes(b"damaged")
    assert cli("watch", "--once", dump, "--json", tmp_path / "report.json").code == 2
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "inconclusive"


def test_watch_follows_two_ranks_that_keep_one_window(tmp_path):
    ranks = 'for rank in 0 1; do RANK=$rank "$0" -m tests.safety.toy_run --epochs 12 --pause 0.3 & done; wait'
    meeting = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "TOY_STORE": f"file://{tmp_path}/store"}
    command = [PARITYCHECK, "dump", "--out", tmp_path / "dump", *CAPTURE, "--every=2", "--keep=1", "--"]
    with subprocess.Popen([*command, "bash", "-c", ranks, sys.executable], env=environment(**meeting)) as run:
        outcome = cli("watch", tmp_path / "dump")
    assert (run.returncode, outcome.code, "7 parity" in outcome.err) == (0, 0, True), outcome.text
    assert cli("compare", tmp_path / "dump").code == 0
