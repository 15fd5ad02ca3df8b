from pathlib import Path

import pytest

from tests.paired.conftest import bench

__all__ = ["bench"]


@pytest.fixture(scope="module", autouse=True)
def fault(tmp_path_factory):
    """The file that names the fault in the engine's worker."""
    path = tmp_path_factory.mktemp("fault") / "name"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
        patch.setenv("OMNI_FAULT", str(path))
        yield path
