"""The loss and the updates on two ranks, under DDP, FSDP2, FSDP1 and ZeRO."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import paritycheck
from tests.hooks.model.test_sharding import DEEPSPEED
from tests.hooks.support import environment
from tests.loss.test_ratio import causes, said
from tests.loss.test_updates import failed

STACKS = ["ddp", "fsdp2", "fsdp1-flat"]
RARER = ["hsdp", "fsdp1-original", "fsdp1-whole"]
ZERO = ["zero2", "zero3"]
FAULTS = ["", ":shuffled", ":detached", ":nan", ":summed"]
DRIFTS = ["ddp:bypassed", "ddp:no-sync", "ddp:rates", "plain:alone", "plain:local-sgd", "plain:by-hand"]
SPOILED = {":zero-inside": "are cleared between", ":clip-inside": "clipped or scaled", ":never-zero": "never cleared"}
EVERY = [
    *STACKS,
    *(pytest.param(stack, marks=pytest.mark.extended) for stack in RARER),
    *(pytest.param(stack, marks=pytest.mark.versions) for stack in ZERO),
]


def run(folder, cases, path=""):
    variables = environment(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=str(folder / "cache"))
    variables["PYTHONPATH"] += path
    command = [sys.executable, Path(__file__).with_name("ranks_run.py"), folder, *cases]
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    cases = (stack + fault for stack in STACKS for fault in (*FAULTS, *SPOILED, ":accumulated"))
    return run(tmp_path_factory.mktemp("ranks"), [*cases, *DRIFTS])


@pytest.fixture(scope="module")
def rarer_dumps(tmp_path_factory):
    return run(tmp_path_factory.mktemp("rarer"), [stack + fault for stack in RARER for fault in FAULTS])


@pytest.fixture(scope="module")
def zero_dumps(tmp_path_factory):
    cases = [stack + fault for stack in ZERO for fault in FAULTS]
    return run(tmp_path_factory.mktemp("zero"), cases, f"{os.pathsep}{DEEPSPEED}")


@pytest.fixture
def of_stack(request, stack):
    folder = request.getfixturevalue("zero_dumps" if stack in ZERO else "rarer_dumps" if stack in RARER else "dumps")
    return lambda fault="": folder / (stack + fault)


@pytest.mark.parametrize("stack", EVERY)
def test_a_healthy_run_and_its_faults(of_stack, stack):
    healthy, shuffled, detached, nan = (paritycheck.compare(of_stack(fault)) for fault in FAULTS[:4])
    assert (healthy.verdict, healthy.warnings) == ("parity", ()), said(healthy)
    assert healthy.loss.ratio.judged == healthy.loss.direction.samples == 32 and healthy.loss.updates[0].changed > 0.9
    assert causes(shuffled) == ["old-log-prob"]
    assert failed(detached, "untrained-weights", "2 of 10 trained weights had no gradient")
    assert detached.findings[0].site == "blocks.0.gate"
    # ZeRO skips such a step itself, or applies it.
    assert causes(nan) == (["gradient"] if nan.loss.updates else []) and (nan.loss.updates or stack in ZERO)


@pytest.mark.parametrize("stack", EVERY[1:])
def test_another_sharding_gives_ddps_gradient_unless_it_sums(dumps, of_stack, stack):
    result = paritycheck.compare(dumps / "ddp", of_stack())
    assert (result.verdict, result.loss.compared_updates) == ("parity", 1), said(result)
    result = paritycheck.compare(dumps / "ddp", of_stack(":summed"))
    assert causes(result) == ["gradient"] and "gradient 2.0 times too large from update 1" in said(result)


@pytest.mark.parametrize(
    ("case", "cause", "words"),
    [
        *(
            (case, "gradient", "do not share their gradients")
            for case in ("ddp:bypassed", "ddp:no-sync", "plain:alone")
        ),
        ("ddp:rates", "update", "take different updates"),
    ],
)
def test_replicas_that_disagree(dumps, case, cause, words):
    result = paritycheck.compare(dumps / case)
    assert (result.verdict, causes(result)) == ("mismatch", [cause]) and words in said(result), said(result)


@pytest.mark.parametrize("case", [*(f"{stack}:accumulated" for stack in STACKS), "plain:by-hand"])
def test_a_gradient_that_is_shared_and_clipped_only_at_the_end(dumps, case):
    result = paritycheck.compare(dumps / case)
    assert (result.verdict, result.warnings) == ("parity", ()), said(result)
    assert result.loss.updates[0].gradient_norm == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("fault", SPOILED)
@pytest.mark.parametrize("stack", STACKS)
def test_an_accumulation_that_is_spoiled(dumps, stack, fault):
    result = paritycheck.compare(dumps / (stack + fault))
    assert failed(result, "accumulation", SPOILED[fault]) and causes(result) == ["accumulation"], said(result)


def test_replicas_that_are_averaged_after_each_update(dumps):
    result = paritycheck.compare(dumps / "plain:local-sgd")
    assert result.verdict == "parity" and "as in local SGD" in said(result), said(result)
