import pytest

from paritycheck import InputError
from paritycheck.api.compare import compare
from paritycheck.api.record import record
from tests.standards.runs import write_run
from tests.support import write


@pytest.fixture
def unreadable(tmp_path):
    """A dump that is refused as damaged as soon as it is opened."""
    dump = write_run(tmp_path / "run")
    next(dump.rglob("process.json")).write_text("{")
    with pytest.raises(InputError, match="damaged"):
        compare(dump)
    return dump


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"standard": "absent.json"}, "no such standard"),
        ({"standard": "bad"}, "not valid JSON"),
        ({"config": "bad"}, "not valid TOML"),
        ({"metrics": "bad"}, "not valid JSON"),
        ({"metric_globs": ["a"]}, "--metric chooses"),
        ({"portable": True}, "--portable"),
        ({"clip_range": 0}, "--clip-range"),
    ],
)
def test_bad_arguments_are_refused_before_the_dump_is_read(unreadable, monkeypatch, options, message):
    monkeypatch.chdir(write(unreadable.parent / "bad", "{").parent)
    with pytest.raises(InputError, match=message):
        compare(unreadable, **options)


@pytest.mark.parametrize("option", ["standard", "config", "metrics"])
def test_record_refuses_bad_files_before_the_dump_is_read(unreadable, tmp_path, option):
    with pytest.raises(InputError, match="not valid"):
        record(unreadable, **{"standard": tmp_path / "s.json", option: write(tmp_path / "bad", "{")})


def test_record_takes_paths_as_compare_does(tmp_path):
    dump, standard = str(write_run(tmp_path / "run")), str(tmp_path / "s.json")
    assert record(dump, standard=standard, metrics=f"{dump}/metrics.jsonl").created
    again = record(dump, standard=standard)
    assert (again.created, again.changes) == (False, ())
    assert compare(dump, standard=standard).standard.parts == ("portable", "digests", "metrics")
