"""miles_diffusion's models that have no family file. `make test-versions` installs the releases that have them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from paritycheck import compare

pytestmark = pytest.mark.versions
ROOT, RELEASES = Path(__file__).parents[2], Path(sys.prefix, "diffusers-0.43.0")
# The arguments that take each model's timestep and its prompt, and the layer that is made faulty.
MODELS = {
    "krea2": ("timestep", "encoder_hidden_states", "transformer_blocks.1.attn.to_v"),
    "cosmos3": ("vision_timesteps", "input_ids", "proj_out"),
    "minimax_h3": ("timestep", "encoder_hidden_states", "transformer_blocks.1.attn.to_v"),
    "ltx_core": ("video.sigma", "video.context", "transformer_blocks.1.attn1.to_v"),
}
CASES = ("guided+reversed+one-noise", "timestep", "prompt", "layer")


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    assert RELEASES.is_dir(), "run `make test-versions`"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (RELEASES, ROOT)))}
    subprocess.run([sys.executable, __file__, out := tmp_path_factory.mktemp("miles")], env=environment, check=True)
    return out


@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_run_and_three_faults(dumps, name):
    healthy, *faulty = (compare(dumps / name / case) for case in CASES)
    assert (healthy.verdict, healthy.rows.paired) == ("parity", 12)
    timestep, prompt, layer = MODELS[name]
    expected = [("input-cast", f"input.{timestep}"), ("input-value", f"input.{prompt}"), ("weight-value", layer)]
    assert [(result.findings[0].cause, result.findings[0].site) for result in faulty] == expected


if __name__ == "__main__":
    from tests.labs.forks import captured, zoo

    for model in MODELS:
        for case in CASES:
            captured(Path(sys.argv[1], model, case), zoo, f"miles_models.{model}", *case.split("+"))
