"""Capture reaches the engine however it is started."""

import json
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

import paritycheck
from paritycheck.dump.browse import timeline
from paritycheck.dump.reader import open_dump
from tests.stack.rollout import free_port

pytestmark = pytest.mark.engine


def test_the_engine_and_the_trainer_under_ray_have_parity(work, dump_python, tmp_path):
    for name in ("tiny-sd3-medium", "lora"):
        (tmp_path / name).symlink_to(work / name)
    dump_python(tmp_path / "dump", ["--tap", "sde:sde_step_with_logprob"], "under_ray.py", tmp_path)
    result = paritycheck.compare(tmp_path / "dump")
    assert (result.verdict, result.rows.paired) == ("parity", 16)
    folders = open_dump(tmp_path / "dump").folders
    (worker,) = [folder for folder in folders if folder.events and folder.events[0].record.side == "rollout"]
    assert worker.process.parent_pid in {folder.process.pid for folder in folders}


def _request(port, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return response.read()


def _wait_until_healthy(server, port, log):
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return _request(port, "/health")
        except OSError:
            time.sleep(0.5)
    pytest.fail(log.read_text()[-4000:])


@pytest.mark.extended
def test_sglang_serve_gives_its_warm_up_and_its_step_without_debug_mode(work, stack_environment, tmp_path):
    port, log, out = free_port(), tmp_path / "log", tmp_path / "dump"
    programs = Path(sys.executable).parent
    serve = [programs / "sglang", "serve", "--model-path", work / "tiny-sd3-medium", "--dit-precision", "bf16"]
    serve += ["--host=127.0.0.1", f"--port={port}", f"--master-port={free_port()}", f"--scheduler-port={free_port()}"]
    serve += ["--num-gpus=1", "--warmup-resolutions", "128x128"]
    body = {
        "prompt": "a cube",
        "negative_prompt": "",
        "seed": 1,
        "generator_device": "cpu",
        "height": 128,
        "width": 128,
    }
    body |= {"num_inference_steps": 3, "guidance_scale": 4.0, "rollout_sde_step_indices": [1]}
    with log.open("w") as output:
        command = [programs / "paritycheck", "dump", "--out", out, "--", *serve]
        server = subprocess.Popen(command, cwd=tmp_path, env=stack_environment, stdout=output, stderr=output)
    try:
        _wait_until_healthy(server, port, log)
        quiet = _request(port, "/rollout/generate", body | {"rollout_debug_mode": False})
        debugging = _request(port, "/rollout/generate", body | {"rollout_debug_mode": True})
    finally:
        # As users stop an engine: with no chance to close anything.
        for process in psutil.Process(server.pid).children(recursive=True) if server.poll() is None else ():
            process.send_signal(signal.SIGKILL)
        server.wait()
    assert b"rollout_prev_sample_means" in debugging and b"rollout_prev_sample_means" not in quiet

    dump = open_dump(out)
    events = timeline(dump)
    assert not dump.gaps and events[0].record.warm_up
    real = [event for event in events if not event.record.warm_up]
    assert [event.record.branch for event in real] == ["positive", "negative", None] * 6
    steps = real[2::3]
    assert [step.layout.arguments["sde_type"] for step in steps] == ["ode", "sde", "ode"] * 2
    assert [step.record.request - steps[0].record.request for step in steps] == [0, 0, 0, 1, 1, 1]
    assert steps[0].layout.arguments["guidance_scale"] == 4.0
    for without, with_debug in zip(steps[:3], steps[3:], strict=True):
        assert without.site(0, "step.mean").equals(with_debug.site(0, "step.mean"))
    assert steps[0].site(0, "step.prev_sample").equals(steps[1].site(0, "step.sample"))
    assert not steps[1].site(0, "step.prev_sample").equals(steps[1].site(0, "step.drawn"))
