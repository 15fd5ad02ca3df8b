"""Windows on a LoRA SD3 loop, on the real engine, and over a thousand epochs."""

import subprocess
import sys

import psutil
import pytest

from paritycheck import compare, watch
from tests.hooks.support import PARITYCHECK, ROOT, environment
from tests.labs.forks import dump_loop
from tests.windows.test_windows import size

pytestmark = pytest.mark.extended


def test_a_late_fault_is_caught_with_a_quarter_of_the_bytes(tmp_path):
    loop, fault = {"epochs": 40, "batches": 1}, {"fault": "t_round", "when": "e>=25"}
    (whole,), _ = dump_loop(tmp_path / "whole", **loop, **fault)
    (late,), _ = dump_loop(tmp_path / "late", capture={"every": 10}, **loop, **fault)
    (clean,), _ = dump_loop(tmp_path / "clean", capture={"every": 10}, **loop)
    result = compare(late)
    assert [(window.first, window.cause) for window in result.windows[-2:]] == [(20, None), (30, "input-cast")]
    assert size(late) < size(whole) / 4 and compare(clean).verdict == "parity"


@pytest.mark.engine
def test_watch_reports_a_late_fault_on_the_real_engine_while_it_runs(tmp_path):
    keys = ["rollout.count=40", "rollout.steps=4", "rollout.sde_steps=[0,1,2]", "train.ranks=1"]
    keys.append("train.plugin=tests.windows.late_fault:round_timestep")
    command = [PARITYCHECK, "dump", "sd3-fp32", "--out", tmp_path, "--every=3", *(f"--set={key}" for key in keys)]
    # A recipe keeps to loopback by itself.
    with subprocess.Popen(command, env=environment(PYTHONPATH=str(ROOT)), cwd=ROOT) as run:
        try:
            windows = []
            for result in watch(tmp_path):
                windows += result.windows
                if not windows[-1].passed:
                    break
            assert run.poll() is None
        finally:
            run.terminate()
    assert [(window.first, window.outcome) for window in windows] == [(0, "parity"), (1, "parity"), (3, "mismatch")]
    assert (windows[-1].cause, windows[-1].site) == ("input-cast", "input.timestep")


def test_a_thousand_epochs_take_flat_memory_and_bounded_disk(tmp_path):
    out, marks = tmp_path / "dump", []
    loop = "from tests.labs.loop import run; run('both', epochs=1000, batches=1, T=2, layers=1)"
    options = ["--out", out, "--every=10", "--keep=3", "--tap=tests.labs.loop:sde_step"]
    with (
        psutil.Popen([PARITYCHECK, "dump", *options, "--", sys.executable, "-c", loop], env=environment()) as run,
        psutil.Popen([PARITYCHECK, "watch", out], stdout=subprocess.PIPE, text=True) as watcher,
    ):
        for number, line in enumerate(watcher.stdout):
            assert line.startswith("PARITY")
            if number in (20, 90):
                trainer = max(child.memory_info().rss for child in run.children())
                marks.append((trainer, watcher.memory_info().rss, _size_now(out)))
    print("resident bytes of the trainer and of watch, and the dump's bytes, at windows 20 and 90:", marks)
    assert (run.returncode, watcher.returncode, number) == (0, 0, 100)
    (trainer, watching, disk), later = marks
    assert later[0] < trainer + 8e6 and later[1] < watching + 8e6 and later[2] < 2 * disk
    assert len([*out.glob("process-*")]) == 3


def _size_now(out):
    """`watch` may be deleting a folder, which `du` passes over."""
    return int(subprocess.run(["du", "-sb", out], capture_output=True, text=True).stdout.split()[0])
