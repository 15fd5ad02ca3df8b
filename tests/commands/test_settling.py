"""An inconclusive verdict ends with a command, and running that command settles it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.standards.runs import write_run
from tests.support import cli, write

PROGRAM = """
import os
import torch

class Dit(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(8, 8)

    def forward(self, hidden_states, timestep):
        return self.proj(hidden_states) * timestep.view(-1, 1, 1)

def sde_step(model_output, sample, prev_sample=None):
    mean = sample - 0.25 * model_output
    prev_sample = mean + torch.randn(mean.shape, generator=own) if prev_sample is None else prev_sample
    return prev_sample, -(prev_sample - mean).square().mean((1, 2)), mean, torch.ones(2, 1, 1)

model, own = Dit(), torch.Generator().manual_seed(0)
times, path = [torch.full((2,), t) for t in (0.9, 0.6, 0.3)], [torch.randn(2, 40, 8)]
with torch.no_grad():
    for t in times:
        path.append(sde_step(model(path[-1], t), path[-1])[0])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for i, t in enumerate(times):
    sde_step(model(path[i], t), path[i], path[i + 1])[1].mean().backward()
    if os.environ.get("FLAKY") and i:
        raise SystemExit(3)
optimizer.step()
"""
TAP = "--tap __main__:sde_step"


def shell(line, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | variables | {"PATH": path}
    return subprocess.run(["bash", "-c", line], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        pytest.param("", {}, id="a sampler that nothing shows to be one"),
        pytest.param("--tap __main__:sde_stpe", {}, id="a misspelt tap", marks=pytest.mark.extended),
        pytest.param(TAP, {"FLAKY": "1"}, id="a trainer that crashed", marks=pytest.mark.extended),
    ],
)
def test_a_new_capture_settles_it(tmp_path, flags, variables):
    write(tmp_path / "train.py", PROGRAM)
    line = f"paritycheck dump --model Dit {flags} --out run -- python train.py; paritycheck compare run"
    first = shell(line, tmp_path, **variables)
    *_, title, command = first.stdout.splitlines()
    assert (first.returncode, title) == (2, "To settle it, run:"), first.stdout + first.stderr
    second = shell(command, tmp_path)
    assert second.returncode == 0 and "PARITY" in second.stdout, command + second.stdout + second.stderr


def test_a_recording_settles_a_standard_of_another_machine(tmp_path):
    standard, other = tmp_path / "standard.json", write_run(tmp_path / "other", device="cpu B")
    assert cli("record", write_run(tmp_path / "first"), "--standard", standard).code == 0
    outcome = cli("compare", other, "--standard", standard)
    assert outcome.code == 2 and shell(outcome.out.splitlines()[-1], tmp_path).returncode == 0
    assert cli("compare", other, "--standard", standard).code == 0
