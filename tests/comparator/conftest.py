import subprocess
import sys
from pathlib import Path

import pytest

from paritycheck import compare


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """The folder with a dump of every scenario."""
    out = tmp_path_factory.mktemp("lab")
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "tests.comparator.scenarios", out], cwd=root, check=True)
    return out


@pytest.fixture
def judged(lab):
    return lambda *names: compare(*(lab / name for name in names))
