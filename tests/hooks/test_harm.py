"""The captured program runs as it would without capture."""

import copy
import io
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch

from paritycheck import attach
from paritycheck.dump.ending import outcome
from paritycheck.dump.reader import open_dump
from paritycheck.hooks.boot.launch import SITE
from paritycheck.hooks.boot.launch import environment as capture_environment
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.tensors import sheet
from tests.hooks.support import PARITYCHECK, Block, Toy, environment, events, script, sites, toy_inputs


@pytest.mark.parametrize("given", [":a", "a::b", "a:", ":", "", "a"])
def test_the_program_has_the_import_path_that_it_would_have_had(tmp_path, monkeypatch, given):
    monkeypatch.setenv("PYTHONPATH", given)

    def path(variables):
        command = [sys.executable, script(tmp_path, "import sys; print(*sys.path, sep='\\n')")]
        return subprocess.check_output(command, env=os.environ | variables, cwd="/", text=True).splitlines()

    captured = path(capture_environment(Settings(str(tmp_path))))
    assert [entry for entry in captured if entry != str(SITE)] == path({})


def _ignore(module, args, output):
    pass


def test_another_thread_copies_and_saves_a_model_during_its_forward(out, monkeypatch):
    model, inputs, copies, file = Toy(), toy_inputs(), [], io.BytesIO()
    model.embed.register_forward_hook(_ignore)
    expected, forward = model(*inputs), Block.forward

    def interrupted(block, *args, **kwargs):
        if not copies:
            thread = threading.Thread(target=lambda: (copies.append(copy.deepcopy(model)), torch.save(model, file)))
            thread.start()
            thread.join()
        return forward(block, *args, **kwargs)

    monkeypatch.setattr(Block, "forward", interrupted)
    attach(model, out)
    model(*inputs)
    assert "blocks.1.proj" in sites(events(out)[0])
    torch.nn.init.zeros_(model.embed.weight)
    for twin in (copies[0], torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin(*inputs), expected)
        assert not any("forward" in vars(module) for module in twin.modules())
        assert [*twin.embed._forward_hooks.values()] == [_ignore]


def _time_out(number, frame):
    raise TimeoutError("the watchdog")


def _time_out_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError("the watchdog")


@pytest.mark.parametrize("handler", [_time_out, _time_out_once])
@pytest.mark.parametrize("place", ["__init__", "add", "add_argument", "write"])
def test_an_exception_from_the_programs_signal_handler_reaches_it(out, monkeypatch, handler, place):
    model, before = Toy(), signal.signal(signal.SIGUSR1, handler)
    attach(model, out)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="the watchdog"):
        patch.setattr(sheet.Sheet, place, lambda *args, **kwargs: signal.raise_signal(signal.SIGUSR1))
        model(*toy_inputs())
    signal.signal(signal.SIGUSR1, before)
    model(*toy_inputs())
    assert len(events(out)) == 1 and "forward" not in vars(model.embed)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_program_once(tmp_path, number, send):
    program = f"""
        import signal, time
        heard = []
        signal.signal({int(number)}, lambda *arguments: heard.append(1))
        print("ready", flush=True)
        while not heard:
            time.sleep(0.01)
        time.sleep(0.8)
        raise SystemExit(40 + len(heard))
        """
    command = [PARITYCHECK, "dump", "--out", tmp_path / "dump", "--", sys.executable, script(tmp_path, program)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # A test that runs in the background inherits SIGINT and SIGQUIT as ignored.
    with subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL), **pipes
    ) as running:
        running.stdout.readline()
        send(running.pid, number)
        assert running.wait(60) == 41
    assert [*map(outcome, open_dump(tmp_path / "dump").endings)] == ["stopped"]


@pytest.mark.parametrize("python", [sys.executable, *(f"python{v}" for v in ("2.7", "3.6", "3.7", "3.8", "3.9"))])
def test_an_older_python_runs_quietly_with_its_own_sitecustomize(tmp_path, python):
    if shutil.which(python) is None or subprocess.run([python, "-c", ""], capture_output=True).returncode:
        pytest.skip(f"{python} is not installed")
    script(tmp_path, "print('theirs')", "sitecustomize.py")
    variables = environment(PYTHONPATH=os.pathsep.join([str(SITE), str(tmp_path)]), PYTHONDONTWRITEBYTECODE="1")
    code = "import sys; print('paritycheck.hooks' in sys.modules)"
    done = subprocess.run([python, "-c", code], env=variables, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["theirs", str(python == sys.executable)], "")
