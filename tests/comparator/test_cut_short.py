"""A dump that lacks a part of its run says so and does not pass. One that was only copied or linked is whole."""

import json
import os
import shutil
import sys

import pytest

from paritycheck import compare
from paritycheck.dump.ending import write_ending
from paritycheck.hooks.boot.settings import Settings, encode
from paritycheck.hooks.boot.variable import abandon
from paritycheck.report.terminal import render
from tests.hooks.support import cli, script
from tests.labs.forks import dump_loop


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    dump_loop(folder / "clean", split=True, batches=1)
    dump_loop(folder / "broken", split=True, batches=1, fault="t_round", seed=1)
    return folder


@pytest.fixture
def dump(runs, tmp_path):
    return shutil.copytree(runs / "clean", tmp_path / "dump")


def process(dump, side):
    return next((dump / side).glob("process-*"))


def test_a_linked_node_is_read(runs, dump):
    assert compare(dump).verdict == "parity"
    (dump / "loop").symlink_to(dump)
    (dump / "again").symlink_to(dump / "train")
    assert compare(dump).rows.paired == 16
    (dump / "node1").symlink_to(runs / "broken")
    result = compare(dump)
    assert (result.verdict, result.rows.paired) == ("mismatch", 32)


def test_the_companions_that_macos_adds_change_nothing(runs, tmp_path):
    dump = shutil.copytree(runs / "broken", tmp_path / "dump")
    expected = compare(dump)
    for path in list(dump.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7" + bytes(200))
    assert repr(compare(dump)) == repr(expected)


LOSSES = {
    "a dead link": (lambda dump: (dump / "node1").symlink_to(dump / "gone"), "the link leads nowhere"),
    "a process's description": (
        lambda dump: (shutil.copytree(process(dump, "train"), dump / "other") / "process.json").unlink(),
        "has records, and no process.json",
    ),
    "the last record": (lambda dump: max(process(dump, "train").glob("0*.safetensors")).unlink(), "1 of its records"),
    "the count": (lambda dump: (process(dump, "train") / "count").unlink(), "it lacks count"),
    "a process that could not write": (
        lambda dump: abandon("no room", encode(Settings(str(dump / "train")))),
        "no room",
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_named(dump, name):
    lose, words = LOSSES[name]
    lose(dump)
    result = compare(dump)
    assert result.verdict == "inconclusive" and words in " ".join(result.doubts)


def test_a_process_with_no_right_to_the_folder_still_says_so(dump, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.rename", refuse)
        abandon("Permission denied", encode(Settings(str(dump / "train"))))
    assert next((dump / "train").glob("run-*.ok")).stat().st_mode & 0o002
    assert "could not be captured (Permission denied)" in compare(dump).doubts[0]


def test_a_lost_folder_is_named(runs, dump):
    other = shutil.copytree(process(runs / "broken", "train"), dump / "train" / "process-other")
    write_ending(dump / "train", 0)
    shutil.rmtree(other)
    assert "the folder process-other, which the run wrote, is missing" in compare(dump).doubts[0]


@pytest.mark.parametrize(
    ("side", "code", "verdict", "stopped"),
    [
        ("train", 0, "parity", None),
        ("train", 137, "inconclusive", None),
        ("train", 1, "inconclusive", None),
        ("train", 130, "parity", "was stopped"),
        ("train", None, "inconclusive", None),
        ("rollout", 137, "parity", None),
    ],
)
def test_how_the_command_ended(dump, side, code, verdict, stopped):
    write_ending(dump / side, code)
    result = compare(dump / "rollout", dump / "train")
    assert (result.verdict, result.stopped) == (verdict, stopped and f"up to call 4, where the run {stopped}")
    assert not stopped or stopped in render(result).splitlines()[0]
    assert verdict == "parity" or (f"ended with exit code {code}" if code else "still running") in result.doubts[0]


def test_a_capture_that_was_killed_with_its_command(dump):
    (dump / "train" / f"ending-gone-{os.getpid()}.json").write_text(json.dumps({"host": "gone", "pid": os.getpid()}))
    assert "was killed" in compare(dump).doubts[0]


@pytest.mark.parametrize("fault", [None, "no_cfg"])
def test_a_branch_that_the_very_last_call_lacks(tmp_path, fault):
    options = {"cfg": "split", "opt": "manual", "fault": fault, "when": "b==1 and i==3"}
    (dump,), _ = dump_loop(tmp_path, tapped=False, capture={"loss": False}, **options)
    assert compare(dump).verdict == ("inconclusive" if fault else "parity")
    write_ending(dump, 0)
    assert compare(dump).verdict == ("mismatch" if fault else "parity")


def test_a_rank_that_runs_no_dit_is_not_lost_and_a_kill_is_seen(tmp_path):
    path = script(
        tmp_path,
        """
        import os, signal, sys
        import torch, torch.distributed as dist
        from paritycheck import label
        from tests.hooks.support import Toy, toy_inputs

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(not os.fork())
        dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
        if rank == 0:
            model = Toy()
            with torch.no_grad(), label("rollout"):
                model(*toy_inputs())
            model(*toy_inputs())
        dist.barrier()
        if rank == 0:
            os.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(0)
        """,
    )
    dump = tmp_path / "dump"
    assert cli("dump", "--out", dump, "--model=Toy", "--", sys.executable, path, tmp_path / "store").returncode == 137
    (doubt,) = compare(dump).doubts
    assert "ended with exit code 137" in doubt
    assert "rank 1" not in doubt
    shutil.rmtree(next(folder for folder in dump.glob("process-*") if not any(folder.glob("0*"))))
    assert "rank 1 did not record any call" in " ".join(compare(dump).doubts)
