import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def stack_environment():
    path = os.pathsep.join([str(HERE / "loopback"), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {
        "PYTHONPATH": path,
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCH_COMPILE_DISABLE": "1",
    }


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    from tests.stack import make_model

    folder = tmp_path_factory.mktemp("stack")
    make_model.main(folder)
    return folder


@pytest.fixture(scope="session")
def dump_python(stack_environment):
    """Run Python under `paritycheck dump`, and return what it printed."""

    def run(out, options, *arguments):
        command = [Path(sys.executable).with_name("paritycheck"), "dump", "--out", out, *options, "--", sys.executable]
        done = subprocess.run([*command, *arguments], cwd=HERE, env=stack_environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return done.stdout

    return run
