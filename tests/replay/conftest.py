import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _quick_attach():
    """`attach` looks through every object for optimizers, and most objects are the libraries' own."""
    gc.freeze()
    yield
    gc.unfreeze()
