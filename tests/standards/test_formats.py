"""Every release must open what earlier ones wrote. Add a folder for a new format; never change an old one."""

import json
import math
import shutil

import msgspec
import pytest

import paritycheck
from paritycheck.dump import schema, upgrade
from paritycheck.dump.engines import engine_of
from paritycheck.dump.reader import open_dump
from paritycheck.paired.recipe.load import load_recipe, recipe_text
from paritycheck.standards import format
from paritycheck.standards.digests import trace
from tests.support import ROOT, cli, write

FIXTURES = ROOT / "tests" / "fixtures"
FIRST, SECOND = FIXTURES / "format-1", FIXTURES / "format-2"
# The second release wrote further fields under format 1.
EXTENDED = FIXTURES / "format-1-second"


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


def test_the_second_releases_format_1_is_met_and_recorded_again_as_format_2(tmp_path):
    result = paritycheck.compare(EXTENDED / "dump", standard=EXTENDED / "standard.json")
    assert (result.verdict, result.standard.parts, len(result.loss.updates)) == ("parity", ("portable", "digests"), 2)
    path = shutil.copy(EXTENDED / "standard.json", tmp_path / "standard.json")
    old = format.load_standard(path)
    paritycheck.record(EXTENDED / "dump", standard=path)
    new = format.load_standard(path)
    assert (old.format, new.format, new.accept, new.classes) == (1, 2, ("input-cast",), old.classes)
    assert all(len(record.gradients) == 2 for record in old.classes.values())


def test_a_standard_that_claims_parity_for_a_spoiled_run_opens_and_the_run_fails_with_its_finding():
    dump, standard = EXTENDED / "spoiled/dump", EXTENDED / "spoiled/standard.json"
    assert format.load_standard(standard).portable.parity
    result = paritycheck.compare(dump, standard=standard)
    assert (result.verdict, result.findings[0].cause) == ("mismatch", "untrained-weights")
    assert paritycheck.compare(dump, standard=standard, accept=["untrained-weights"]).verdict == "equivalent"


@pytest.mark.parametrize("pattern", ["loss-*", "loss-00000001-*", "loss-00000003-*", "ending-*", "weights-*", "count"])
def test_an_older_dump_has_no_list_of_its_files_and_still_shows_a_loss(tmp_path, pattern):
    copy = shutil.copytree(EXTENDED / "dump", tmp_path / "dump", ignore=shutil.ignore_patterns(pattern))
    assert paritycheck.compare(copy).verdict == "inconclusive"


def test_the_first_release_told_sglang_by_its_module():
    layouts = (schema.Layout(model=model, slots=()) for model in ("sglang.dits.Wan", "diffusers.Wan"))
    assert [engine_of(upgrade.layout(layout)) for layout in layouts] == ["sglang", None]


@pytest.mark.parametrize(("folder", "engine"), [(FIRST, "sglang"), (EXTENDED, "vllm-omni")])
def test_an_older_recipe_keeps_every_value(folder, engine):
    recipe = load_recipe(folder / "recipe.toml")
    stored, today = (set(text.splitlines()) for text in ((folder / "recipe.toml").read_text(), recipe_text(recipe)))
    assert (stored - today, recipe.format, recipe.engine.name) == ({"format = 1"}, 2, engine)


@pytest.mark.parametrize("kind", ["dump", "standard", "recipe", "families", "frameworks"])
def test_a_file_newer_than_its_reader_says_so(tmp_path, monkeypatch, kind):
    dump = shutil.copytree(EXTENDED / "dump", tmp_path / "dump")
    path = next(dump.glob("*/process.json")) if kind == "dump" else tmp_path / "newer"
    write(path, '{"format": 9, "further": 1}' if kind in ("dump", "standard") else "format = 9\nfurther = 1")
    monkeypatch.setenv(f"PARITYCHECK_{kind.upper()}", str(path))
    words = {
        "dump": ["compare", dump],
        "standard": ["compare", dump, "--standard", path],
        "recipe": ["dump", path, "--out", tmp_path / "out"],
        "families": ["dump", "no-recipe", "--out", tmp_path / "out"],
        "frameworks": ["env", "--out", tmp_path / "out"],
    }
    outcome = cli(*words[kind])
    assert (outcome.code, "this file is newer than this paritycheck. It has format 9" in outcome.text) == (2, True)
