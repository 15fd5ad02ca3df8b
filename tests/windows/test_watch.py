"""`watch`, `--keep` and `--stop-after`."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest

from paritycheck import InputError, compare, record, watch
from paritycheck.api import watch as watching
from paritycheck.dump.windows import Survey
from paritycheck.standards.metrics import load_stream
from tests.hooks.support import PARITYCHECK, cli, environment, script
from tests.windows.long_run import Loop
from tests.windows.test_windows import size

ENDLESS = """
    import os, sys, torch
    from tests.hooks.support import Toy
    from tests.windows import long_run

    print(os.getpid(), flush=True)
    model, epoch = Toy(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        path = long_run.sample(model)
        long_run.score(model, path, 1, "timestep" if epoch >= int(sys.argv[1]) else None).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        epoch += 1
    """
CAPTURE = ["--model=Toy", "--tap=tests.windows.long_run:step", "--every=5"]


def _live(monkeypatch, loop, out, **settings):
    """The run takes one epoch whenever the watcher sleeps. Yields each result with the epochs that had run."""
    epochs, done = loop.epoch_by_epoch(out, **settings), []
    done.append(next(epochs))
    monkeypatch.setattr(watching.time, "sleep", lambda seconds: done.append(next(epochs, None)))
    return ((result, len(done)) for result in watch(out))


@pytest.mark.parametrize("apart", [False, True])
def test_each_window_is_judged_while_the_run_goes_on_and_as_compare_judges_it(out, monkeypatch, apart):
    loop = Loop(17, apart=apart, batches=4, fault="timestep", since=12, resumes=(9,), engine_restarts=(5,))
    seen = list(_live(monkeypatch, loop, out, every=4))
    assert [result.windows[0] for result, _ in seen] == list(compare(out).windows)
    result, epochs = next(each for each in seen if each[0].verdict == "mismatch")
    assert epochs <= 15 and result.findings[0].cause == "input-cast"
    assert result.numbers["parity/verdict"] == result.numbers["parity/first_cause/input-cast"] == 1
    assert {"parity/ratio_abs_minus_1", "parity/clipfrac"} <= result.numbers.keys()
    assert all(type(value) in (int, float) for each, _ in seen for value in each.numbers.values())


@pytest.mark.parametrize("apart", [pytest.param(False, marks=pytest.mark.extended), True])
def test_keep_bounds_the_disk_and_the_work_of_each_window(out, monkeypatch, apart):
    load, loads, sizes = watching.open_folder, [0], []
    monkeypatch.setattr(watching, "open_folder", lambda *given: (loads.append(loads.pop() + 1), load(*given))[1])
    # The budget would end a capture whose dropped bytes were not given back.
    for result, _ in _live(monkeypatch, Loop(90, apart=apart), out, every=3, keep=2, budget=4_000_000):
        assert result.windows[0].outcome in ("parity", "empty")
        sizes.append(size(out))
        loads.append(0)
    assert len(sizes) == 31 and max(sizes[20:]) < 1.5 * max(sizes[:10]) and max(loads[20:]) <= max(loads[:10]) + 1
    result = compare(out)
    assert result.verdict == "parity" and [window.number for window in result.windows] == list(range(31))
    assert [window.dropped for window in result.windows] == [True] * 29 + [False] * 2
    assert [each.windows[0].number for each in watch(out)] == [29, 30]


@pytest.mark.parametrize("apart", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_window_that_failed_or_is_unread_is_never_dropped(out, apart):
    Loop(8, apart=apart, batches=4, fault="timestep", since=4).run(out, every=2, keep=1)
    Loop(14, apart=apart, batches=4).run(out, every=2, keep=1)
    before = compare(out).windows
    assert not any(window.dropped for window in before)
    list(watch(out))
    after = compare(out)
    assert [(w.outcome, w.rows) for w in after.windows] == [(w.outcome, w.rows) for w in before]
    assert [w.outcome for w in after.windows if not w.dropped] == ["mismatch", "mismatch", "parity"]
    assert (after.onset.last_good, after.findings[0].cause) == (2, "input-cast")


def test_a_window_waits_for_an_engines_folders_that_are_copied_late(out):
    epochs = Loop(9, apart=True, batches=4).epoch_by_epoch(out / "engine", out / "trainer", every=3)
    next(epochs), next(epochs)
    assert list(watch(out / "trainer", follow=False)) == []
    shutil.copytree(out / "engine", out / "trainer/other-host")
    assert [result.verdict for result in watch(out / "trainer", follow=False)] == ["parity"]
    epochs.close()


def test_each_window_is_held_against_a_standard(out):
    Loop(3).run(out / "recorded")
    record(out / "recorded", standard=out / "standard.json")
    for tap, verdict in ((True, "parity"), (False, "mismatch")):
        Loop(3).run(out / verdict, every=2, tap=tap)
        assert [result.verdict for result in watch(out / verdict, standard=out / "standard.json")] == [verdict] * 3


def test_a_dump_without_windows_is_refused(out):
    Loop(1).run(out)
    with pytest.raises(InputError, match="captured without --every"):
        list(watch(out))


def test_the_command_prints_and_appends_a_line_for_each_window(out):
    Loop(7, fault="timestep", since=4).run(out, every=2)
    done = cli("watch", out, "--json", out / "report.json")
    assert done.returncode == 1 and [line.split()[0] for line in done.stdout.splitlines()] == [
        *["PARITY"] * 3,
        *["MISMATCH"] * 2,
    ]
    assert "window 3 (rollout 4)" in done.stdout and "input-cast at input.timestep" in done.stdout
    assert json.loads((out / "report.json").read_text())["windows"][0]["number"] == 3
    stopped = cli("watch", out, "--exit-on-mismatch")
    assert stopped.returncode == 1 and "window 4" not in stopped.stdout and "Fix:" in stopped.stdout
    assert load_stream(out / "watch.jsonl")["parity/verdict"] == ((0, 0), (1, 0), (2, 0), (3, 1), (4, 1))


def test_stop_after_ends_an_endless_loop_while_it_is_watched(tmp_path):
    out, program = tmp_path / "dump", f"{sys.executable} {script(tmp_path, ENDLESS)} 1000000; echo never"
    with subprocess.Popen([PARITYCHECK, "watch", out], stdout=subprocess.PIPE, text=True, env=environment()) as watcher:
        done = cli("dump", "--out", out, *CAPTURE, "--stop-after=4", "--keep=2", "--", "sh", "-c", program)
        lines = watcher.communicate(timeout=120)[0].splitlines()
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    pid = int(done.stdout)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert watcher.returncode == 0 and [line.split()[0] for line in lines] == ["PARITY"] * 4
    assert sorted(part.window.first for part in Survey([out]).parts()) == [5, 10]
    result = compare(out)
    assert result.verdict == "parity" and len(result.windows) == 4 and not result.warnings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--every=0"], "not a count"), (["--keep=2"], "Add --every"), (["--stop-after=0"], "not a count")],
)
def test_a_mistake_in_the_options_is_refused(tmp_path, arguments, message):
    done = cli("dump", *arguments, "--", "true", cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and not any(tmp_path.iterdir())
