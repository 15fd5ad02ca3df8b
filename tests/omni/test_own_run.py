"""A program that starts the stock vLLM-Omni, under `dump` with no flag."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from paritycheck.dump.engines import engine_of, silent_engines
from paritycheck.dump.reader import open_dump
from paritycheck.paired.engine.omni_sampler import OFFLINE
from tests.hooks.support import cli, environment, events

pytestmark = pytest.mark.omni


def dump(folder, family, **settings):
    program = [sys.executable, Path(__file__).with_name("stock.py"), folder, family, json.dumps(settings)]
    return cli("dump", "--out", folder / "dump", "--", *program)


def test_calls_have_their_side_request_step_and_branch(tmp_path):
    done = dump(tmp_path, "sd3")
    assert done.returncode == 0, done.stderr
    calls, steps = events(tmp_path / "dump"), events(tmp_path / "dump", "step")
    assert {(call.record.side, engine_of(call.layout)) for call in calls} == {("rollout", "vllm-omni")}
    assert [call.record.request for call in calls if call.record.warm_up] == [0, 0]
    assert [(one.request, one.step, one.branch) for call in calls if not (one := call.record).warm_up] == [
        (request, step, branch) for request in (1, 2) for step in range(3) for branch in ("positive", "negative")
    ]
    assert [step.layout.arguments["guidance_scale"] for step in steps if not step.record.warm_up] == [4.5] * 6
    assert steps[-2].site(0, "step.prev_sample").digest == steps[-1].site(0, "step.sample").digest
    assert any("name the function that does so with --tap" in note for note in calls[0].folder.notes)
    assert silent_engines(open_dump(tmp_path / "dump")) == []


def test_step_execution_is_told_by_request(tmp_path):
    done = dump(tmp_path, "qwen-image", step_execution=True)
    assert done.returncode == 0, done.stderr
    calls = [call.record for call in events(tmp_path / "dump") if not call.record.warm_up]
    assert [(call.request, call.branch) for call in calls] == [
        (request, branch) for request in (1, 2) for _ in range(3) for branch in ("positive", "negative")
    ]


def test_an_engine_whose_dit_is_never_seen_is_named(tmp_path):
    """TeaCache runs the blocks itself, and never calls the DiT's forward."""
    done = dump(tmp_path, "qwen-image", cache_backend="tea_cache")
    compared = cli("compare", tmp_path / "dump")
    for one in (done, compared):
        assert one.returncode == 2
        assert "and no call of a DiT was captured there" in " ".join(one.stderr.split())


def test_installing_paritycheck_gives_the_engine_no_platform():
    code = "from vllm_omni.platforms import current_omni_platform as p; print('platform', type(p).__module__)"
    variables = environment(**OFFLINE, VLLM_TARGET_DEVICE="cpu")
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=True)
    assert "platform vllm_omni.platforms." in done.stdout
