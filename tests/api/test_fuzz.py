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


@pytest.mark.parametrize("times", [1, pytest.param(100, marks=pytest.mark.extended)])
@pytest.mark.parametrize("target", CASES)
def test_damaged_input_is_refused_or_judged_and_never_passes_falsely(target, times):
    command = [sys.executable, "-m", "tests.api.fuzz", target, str(CASES[target] * times)]
    # Each BLAS thread reserves memory, which on a large machine would use up the cap.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout).keys() == {"result", "refused"}, done.stderr
