"""Every release must open what earlier ones wrote. Add a folder for a new format; never change an old one."""

import json
import math

import msgspec

import paritycheck
from paritycheck.dump import schema
from paritycheck.dump.reader import open_dump
from paritycheck.standards import format
from paritycheck.standards.digests import trace
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
FIRST, SECOND = FIXTURES / "format-1", FIXTURES / "format-2"


def test_every_earlier_format_has_a_fixture():
    found = {json.loads(path.read_text())["format"] for path in FIXTURES.glob("*/dump/*/process.json")}
    assert found >= set(range(1, schema.FORMAT_VERSION))


def test_the_dump_opens_whole():
    dump = open_dump(FIRST / "dump")
    (process,) = dump.folders
    assert dump.gaps == []
    assert {event.record.kind for event in process.events} == {"call", "step", "update"}
    for event in process.events:
        assert bool(process.weights(event.record.weights)) == (event.record.kind == "call")
        for index, slot in enumerate(event.layout.slots):
            assert slot.module or event.tensor(0, index).load().shape == slot.shape


def test_the_standard_loses_no_field_in_reading():
    stored = json.loads((FIRST / "standard.json").read_text())
    read = msgspec.to_builtins(format.load_standard(FIRST / "standard.json"))
    assert json.dumps(read, sort_keys=True) == json.dumps(stored, sort_keys=True)
    assert math.isnan(read["metrics"]["train/grad_norm"][0][1])


def test_the_dump_still_meets_its_standard_bit_for_bit():
    result = paritycheck.compare(FIRST / "dump", standard=FIRST / "standard.json")
    assert (result.verdict, result.standard.parts) == ("parity", ("portable", "digests", "metrics"))


def test_a_standard_covers_the_last_step_which_reaches_no_call():
    *events, _update = open_dump(FIRST / "dump").folders[0].events
    before = trace(events).total
    events[-1].digests = events[-1].digests ^ 1
    assert (events[-1].record.kind, trace(events).total != before) == ("step", True)


def test_a_dump_of_windows_with_a_sample_and_its_loss_opens_whole():
    result = paritycheck.compare(SECOND / "dump", standard=SECOND / "standard.json")
    assert (result.verdict, result.tensors.bit_exact, len(result.windows)) == ("parity", 464, 2)
    assert (result.loss.ratio.samples, len(result.loss.updates)) == (8, 2)
    for process in open_dump(SECOND / "dump").folders:
        for call in (event for event in process.events if event.record.kind == "call"):
            assert all(call.tensor(0, index).load().shape == slot.shape for index, slot in enumerate(call.layout.slots))
    stored = json.loads((SECOND / "standard.json").read_text())
    assert json.loads(msgspec.json.encode(format.load_standard(SECOND / "standard.json"))) == stored
