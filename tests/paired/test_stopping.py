"""However a run ends, its children end, and the error says why."""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from paritycheck.paired.children import telling_line

DUMP = [sys.executable, str(Path(__file__).parents[2] / "cli.py"), "dump"]


def still_running(processes):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and processes:
        processes = [p for p in psutil.wait_procs(processes, timeout=0.2)[1] if p.status() != psutil.STATUS_ZOMBIE]
    return processes


def with_word(processes, word):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


@pytest.fixture
def run(tmp_path):
    """A run whose ranks have started."""
    # A test that runs in the background inherits SIGINT as ignored.
    with psutil.Popen(
        [*DUMP, "--out", str(tmp_path)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        while len(with_word(run.children(recursive=True), "paired.trainer.rank")) < 2:
            assert run.poll() is None
            time.sleep(0.2)
        yield run
        if run.poll() is None:
            run.kill()


@pytest.mark.engine
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_to_the_run_ends_every_child(run, number, code):
    children = run.children(recursive=True)
    run.send_signal(number)
    assert "Traceback" not in run.communicate(timeout=30)[1]
    assert run.returncode == code
    assert still_running(children) == []


@pytest.mark.engine
def test_a_killed_rank_ends_the_run(run):
    children = run.children(recursive=True)
    with_word(children, "paired.trainer.rank")[1].kill()
    assert "The trainer failed: Signal 9 (SIGKILL) received" in run.communicate(timeout=120)[1]
    assert run.returncode == 2
    assert still_running(children) == []


@pytest.mark.engine
@pytest.mark.extended
def test_a_killed_worker_ends_the_run(run):
    assert any("Rollout 1" in line for line in run.stderr)
    children = run.children(recursive=True)
    host = with_word(children, "paired.engine.host")[0]
    max(host.children(), key=lambda process: process.memory_info().rss).kill()
    assert "The engine failed: A worker was killed by SIGKILL" in run.communicate(timeout=60)[1]
    assert still_running(children) == []


@pytest.mark.engine
@pytest.mark.extended
def test_an_engine_that_cannot_start_is_quoted(tmp_path):
    done = subprocess.run(
        [*DUMP, "--set=engine.plugin=plants:crash", f"--out={tmp_path}"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "The engine failed: RuntimeError: the planted crash" in done.stderr


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (
            "ImportError: harmless\n[rank1]: ValueError: bad shape\n[rank0]: RuntimeError: Connection reset by peer\n"
            "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \nSignal 15 (SIGTERM) received",
            "ValueError: bad shape",
        ),
        ("\x1b[31mparitycheck.errors.InputError: Do this.\x1b[0m\nNoResultError\n", "Do this."),
        ("KeyError: x\nRuntimeError: Worker-0 exited during initialization (exit code 1).\n", "KeyError: x"),
        ("last words\n\n", "last words"),
    ],
)
def test_the_line_that_matters(log, line):
    assert telling_line(log) == line
