"""`--stop-after`, Ctrl-C and SIGTERM end the captured processes that the command detached, and no others."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.hooks.support import PARITYCHECK, environment
from tests.safety.toy_run import CAPTURE

# As `ray start` does, it leaves a daemon and a trainer in sessions of their own, and is the parent of neither.
LAUNCHER = """
setsid -f sh -c 'echo $$ > daemon.pid; exec sleep 600'
setsid -f "$0" -m tests.safety.toy_run --pid-file trainer.pid
exec sleep "$1"
"""


def runs(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def launch(tmp_path):
    with ExitStack() as stack:

        def kill(process):
            with suppress(psutil.Error):
                process.kill()

        def owned(process):
            stack.callback(kill, process)
            return process

        def announced(path):
            deadline = time.monotonic() + 300
            while not (path.exists() and path.read_text()):
                assert time.monotonic() < deadline
                time.sleep(0.02)
            return owned(psutil.Process(int(path.read_text())))

        def start(*options, seconds="600"):
            command = [PARITYCHECK, "dump", "--out=dump", *CAPTURE, *options, "--", "sh", "-c", LAUNCHER]
            dump = psutil.Popen(
                [*command, sys.executable, seconds],
                cwd=tmp_path,
                env=environment(),
                stderr=stack.enter_context((tmp_path / "stderr").open("w")),
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            return owned(dump), announced(tmp_path / "daemon.pid"), announced(tmp_path / "trainer.pid")

        start.bystander = lambda: owned(psutil.Popen(["sleep", "600"]))
        yield start


@pytest.mark.parametrize("seconds", ["600", "0"], ids=["the launcher waits", "the launcher returns"])
def test_stop_after_ends_a_detached_trainer(tmp_path, launch, seconds):
    dump, daemon, trainer = launch("--stop-after=3", seconds=seconds)
    assert (dump.wait(300), runs(trainer), runs(daemon)) == (0, False, True)
    assert f"Left running on this host: {daemon.pid} " in (tmp_path / "stderr").read_text()
    assert subprocess.run([PARITYCHECK, "compare", tmp_path / "dump"], check=False).returncode == 0


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_ends_a_detached_trainer_and_no_process_that_only_has_a_folder(tmp_path, launch, send, number):
    dump, daemon, trainer = launch()
    reused, other_run, other_host = (launch.bystander() for _ in range(3))
    source = next((tmp_path / "dump").glob(f"process-*-{trainer.pid}-*"))
    facts = json.loads((source / "process.json").read_text())
    for process, changes in (
        (reused, {}),
        (other_run, {"run": "another", "born": None}),
        (other_host, {"host": "far", "born": None}),
    ):
        (folder := tmp_path / f"dump/process-copied-{process.pid}-0").mkdir()
        shutil.copy(source / "status.ok", folder)
        (folder / "process.json").write_text(json.dumps(facts | changes | {"pid": process.pid, "counted": False}))
    send(dump.pid, number)
    assert (dump.wait(300), runs(trainer)) == (128 + number, False)
    assert all(map(runs, (daemon, reused, other_run, other_host)))
    said = (tmp_path / "stderr").read_text()
    assert (f"{other_run.pid} (" in said, f"on far: {other_host.pid}." in said) == (True, True)
