"""An engine's DiT is the engine's wherever its class is defined."""

from pathlib import Path

import pytest

from paritycheck.dump.reader import open_dump
from tests.engines.test_sharded import SMALL

pytestmark = [pytest.mark.engine, pytest.mark.extended]


def test_a_subclass_outside_the_engines_package(bench, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    # Flux's engine takes its timestep in another unit than diffusers does, so a false match would show.
    with bench("flux-fp32", "engine.plugin=own_class:plant", *SMALL) as running:
        clean, faulty = running.compare(), running.compare("policy.timestep=bf16")
    models = {event.layout.model for folder in open_dump(running.engine.out).folders for event in folder.events}
    assert "own_class.OwnDiT" in models
    assert (clean.verdict, faulty.verdict, faulty.findings[0].site) == ("parity", "mismatch", "input.timestep")
