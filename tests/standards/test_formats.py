"""Every release must open what earlier ones wrote. Add a folder for a new format; never change an old one."""

import json
import math

import msgspec
import pytest

import paritycheck
from paritycheck.dump import schema
from paritycheck.dump.reader import open_dump
from paritycheck.standards import format
from paritycheck.standards.digests import trace
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
VERSIONS = pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)


def test_the_current_formats_have_a_fixture():
    assert all((FIXTURES / f"format-{module.FORMAT_VERSION}").is_dir() for module in (schema, format))


@VERSIONS
def test_the_dump_opens_whole(folder):
    dump = open_dump(folder / "dump")
    (process,) = dump.folders
    assert dump.gaps == []
    assert {event.record.kind for event in process.events} == {"call", "step", "update"}
    for event in process.events:
        assert bool(process.weights(event.record.weights)) == (event.record.kind == "call")
        for index, slot in enumerate(event.layout.slots):
            assert slot.module or event.tensor(0, index).load().shape == slot.shape


@VERSIONS
def test_the_standard_loses_no_field_in_reading(folder):
    stored = json.loads((folder / "standard.json").read_text())
    read = msgspec.to_builtins(format.load_standard(folder / "standard.json"))
    assert json.dumps(read, sort_keys=True) == json.dumps(stored, sort_keys=True)
    assert math.isnan(read["metrics"]["train/grad_norm"][0][1])


@VERSIONS
def test_the_dump_still_meets_its_standard_bit_for_bit(folder):
    result = paritycheck.compare(folder / "dump", standard=folder / "standard.json")
    assert (result.verdict, result.standard.parts) == ("parity", ("portable", "digests", "metrics"))


def test_a_standard_covers_the_last_step_which_reaches_no_call():
    *events, _update = open_dump(FIXTURES / "format-1" / "dump").folders[0].events
    before = trace(events).total
    events[-1].digests = events[-1].digests ^ 1
    assert (events[-1].record.kind, trace(events).total != before) == ("step", True)
