import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

# Cases for each reader in the quick run. The long run has a hundred times as many.
CASES = {
    "dump": 60,
    "windows": 40,
    "framework": 100,
    "faulty_dump": 60,
    "standard": 60,
    "unmet_standard": 40,
    "metrics": 60,
    "recipe": 200,
    "config": 100,
    "plain": 100,
}
# A setting that no float can hold, an underflow among no elements, and a figure that is numpy's.
HARD = [("dump", 1372), ("windows", 706), ("windows", 203)]


@pytest.mark.parametrize("times", [1, pytest.param(100, marks=pytest.mark.extended)])
@pytest.mark.parametrize("target", CASES)
def test_damaged_input_is_refused_or_judged_and_never_passes_falsely(target, times):
    assert fuzz(target, CASES[target] * times).keys() == {"result", "refused"}


@pytest.mark.parametrize(("target", "seed"), HARD)
def test_damage_that_the_long_run_alone_meets(target, seed):
    assert fuzz(target, 1, seed).keys() <= {"result", "refused"}


def fuzz(target, cases, seed=0):
    command = [sys.executable, "-m", "tests.api.fuzz", target, str(cases), str(seed)]
    # Each BLAS thread reserves memory, which on a large machine would use up the cap.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "failed" not in done.stdout, done.stderr
    return json.loads(done.stdout)
