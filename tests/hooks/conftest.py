import pytest

from paritycheck import detach


@pytest.fixture
def out(tmp_path):
    """A folder for a capture in this process, which ends with the test."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield tmp_path / "dump"
    detach()
    torch.set_num_threads(threads)
