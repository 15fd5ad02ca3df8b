import itertools

import pytest
import torch

import paritycheck
from tests.loss import lab


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def dump(tmp_path):
    """Capture the lab with these options, and return the dump's folder."""
    numbers = itertools.count()

    def capture(**options):
        lab.capture(out := tmp_path / f"dump-{next(numbers)}", **options)
        return out

    return capture


@pytest.fixture
def judge(dump):
    return lambda **options: paritycheck.compare(dump(**options))
