"""The verdict and the findings of every planted fault, as users have seen them.

Change a line of frozen.json only together with an entry in the changelog. Runs whose last bits depend on the CPU are
not in it.
"""

import json
from pathlib import Path

import pytest

from paritycheck import compare
from tests.labs.forks import dump_pair

FROZEN = json.loads(Path(__file__).with_name("frozen.json").read_text())


def told(result):
    return [result.verdict, *(f"{one.cause} at {one.site}, {one.confidence}" for one in result.findings)]


@pytest.mark.parametrize("name", FROZEN["scenarios"])
def test_a_scenario(judged, name):
    assert told(judged(name)) == FROZEN["scenarios"][name]


@pytest.mark.extended
@pytest.mark.parametrize("faults", FROZEN["pairs"])
def test_an_engine_and_a_trainer(tmp_path, faults):
    assert told(compare(*dump_pair(tmp_path, faults)[0])) == FROZEN["pairs"][faults]
