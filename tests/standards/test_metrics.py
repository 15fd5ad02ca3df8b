import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paritycheck
from paritycheck.standards.metrics import round_up
from tests.support import SHARED, cli, needs_shared, stream, stream_lines, write

METRICS = {
    "rollout/reward": [[0, 0.5], [1, 0.625]],
    "train/grad_norm": [[1.0, math.nan], [2.0, 0.25]],
    "train/loss": [[1.0, 2.0], [2.0, 1.0]],
}
MILES = sorted((SHARED / "miles_standards").glob("*.json"))


@pytest.fixture
def standard(tmp_path):
    return write(tmp_path / "standard.json", json.dumps({"meta": {"commit": "abc", "source": "t"}, "metrics": METRICS}))


def check(standard, metrics, *options):
    run = stream(standard.with_name("run.jsonl"), metrics)
    return cli("compare", "--metrics", run, "--standard", standard, "--verbose", *options)


@needs_shared
@pytest.mark.parametrize("path", MILES, ids=lambda path: path.stem)
def test_a_miles_standard_passes_its_own_values_and_nothing_else(tmp_path, path):
    def verdict(lines):
        return paritycheck.compare(metrics=write(tmp_path / "run.jsonl", "\n".join(lines)), standard=path).verdict

    metrics = json.loads(path.read_text())["metrics"]
    lines = stream_lines(metrics)
    assert verdict(lines) == "parity"
    for index in range(len(lines)):
        assert verdict(lines[:index] + lines[index + 1 :]) == "mismatch"
        assert verdict(lines[: index + 1] + lines[index:]) == "mismatch"
    for name, (*points, (step, value)) in metrics.items():
        assert verdict(stream_lines(metrics | {name: [*points, (step, math.nextafter(value, 9e9))]})) == "mismatch"


@needs_shared
@pytest.mark.parametrize("path", MILES, ids=lambda path: path.stem)
def test_recording_gives_what_miles_wrote_and_warns_of_hollow_gaps(tmp_path, path):
    metrics = json.loads(path.read_text())["metrics"]
    outcome = cli("record", "--metrics", stream(tmp_path / "run.jsonl", metrics), "--standard", tmp_path / "new.json")
    text = (tmp_path / "new.json").read_text()
    recorded = json.loads(text)
    assert text == json.dumps(recorded, indent=2, sort_keys=True) + "\n"
    assert recorded["meta"].keys() == {"commit", "source"}
    assert json.dumps(recorded["metrics"]) == json.dumps(metrics)
    assert "zero by construction" not in outcome.err
    assert ("small beside a large model gap" in outcome.err) == ("qwenimage" in path.name)


def test_every_failure_is_listed_with_the_command_that_records(standard):
    before = standard.read_bytes()
    outcome = check(standard, {"train/grad_norm": [[1.0, 0.1], [3.0, 0.25]], "train/loss": [[1.0, 2.0]]})
    assert outcome.code == 1
    for text in (
        "rollout/reward: missing from the run",
        "train/grad_norm at step 1.0: 0.1, where the standard has nan",
        "point 1 is at step 3.0, where the standard has step 2.0",
        "train/loss: its length is 1, where the standard's is 2",
        "Changed since the recording: commit: abc ->",
        f"paritycheck record --metrics {standard.with_name('run.jsonl')} --standard {standard}",
    ):
        assert text in outcome.text
    assert standard.read_bytes() == before


def test_extra_metrics_are_ignored_and_globs_choose(standard):
    assert check(standard, METRICS | {"train/other": [[1.0, 3]]}).code == 0
    moved = METRICS | {"rollout/reward": [[0, 0.0], [1, 0.0]]}
    assert check(standard, moved, "--metric", "train/*").code == 0
    assert check(standard, moved, "--metric", "train/*", "--metric", "*reward").code == 1
    outcome = check(standard, moved, "--metric", "train/los")
    assert (outcome.code, "The nearest is 'train/loss'" in outcome.text) == (2, True)


@pytest.mark.parametrize(
    ("tolerance", "code"), [("rtol = 0.2", 0), ("rtol = 0.19", 1), ("atol = 0.25", 0), ("atol = 0.24", 1)]
)
def test_tolerances_mean_what_they_do_in_isclose(tmp_path, standard, tolerance, code):
    config = write(tmp_path / "config.toml", f'[tolerances."train/l*"]\n{tolerance}\n')
    outcome = check(standard, METRICS | {"train/loss": [[1.0, 2.0], [2.0, 1.25]]}, "--config", config)
    assert (outcome.code, "A tolerance applies to 1 metric" in outcome.text) == (code, True)
    assert ("would pass with rtol = 0.2 or atol = 0.25" in outcome.text) == bool(code)


@settings(derandomize=True)
@given(st.floats(1e-300, 1e300))
def test_a_suggested_bound_is_tight_and_never_too_small(value):
    assert value <= round_up(value) <= value * 1.0101


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: f"\n{text}".replace("\n", "\n \n"),
    ],
    ids=["crlf", "bom", "blank-lines"],
)
def test_files_as_people_save_them(tmp_path, resave):
    standard = write(tmp_path / "standard.json", json.dumps({"meta": {}, "metrics": METRICS}, indent=2))
    run = stream(tmp_path / "run.jsonl", METRICS | {"train/loss": [[1.0, 2.0], [2.0, 1.25]]})
    config = write(tmp_path / "config.toml", '[tolerances."train/loss"]\natol = 0.5\n')
    clean = paritycheck.compare(metrics=run, standard=standard, config=config)
    for path in (standard, run, config):
        path.write_bytes(resave(path.read_text()).encode())
    assert repr(paritycheck.compare(metrics=run, standard=standard, config=config)) == repr(clean)
    assert clean.verdict == "parity"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no metrics"),
        ('{"a": 1}\n{"a": ', "line 2: not valid JSON"),
        ("[1]", "line 1: not a JSON object"),
        ('{"step_key": "s", "s": "one", "a": 1}', "is not a number"),
        ('{"step_key": "s", "s": NaN, "a": 1}', "is not a number"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_unusable_streams(tmp_path, standard, text, message):
    outcome = cli("compare", "--metrics", write(tmp_path / "run.jsonl", text), "--standard", standard)
    assert (outcome.code, "run.jsonl" in outcome.err, message in outcome.err) == (2, True, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "not a standard"),
        ('{"metrics": {}}', "holds no metrics to check"),
        ('{"metrics": {"a": [[0]]}}', "$.metrics"),
        ('{"metrics": {"a": [[0, 1]], "a": []}}', "appears twice"),
        ('{"metrics": {}, "format": 3}', "Upgrade paritycheck"),
        ('{"metrics": {}, "tolerance": {}}', "unknown field `tolerance`"),
        ("<<<<<<< HEAD", "not valid JSON"),
    ],
)
def test_unusable_standards(standard, text, message):
    outcome = check(write(standard, text), METRICS)
    assert (outcome.code, "standard.json" in outcome.err, message in outcome.err) == (2, True, True)


def test_a_missing_standard_fails_and_is_not_written(tmp_path):
    outcome = check(tmp_path / "new.json", METRICS)
    assert (outcome.code, "Record it with: paritycheck record" in outcome.err) == (2, True)
    assert not (tmp_path / "new.json").exists()


def test_portable_without_a_dump_would_judge_nothing(standard):
    assert check(standard, METRICS, "--portable").code == 2


def test_recording_shows_old_against_new_and_keeps_the_choice_of_metrics(tmp_path, standard):
    run = stream(tmp_path / "run.jsonl", METRICS | {"train/loss": [[1.0, 2.0], [2.0, 7.0]], "train/new": [[1.0, 0]]})
    assert "train/loss at step 2.0: 1.0 -> 7.0" in cli("record", "--metrics", run, "--standard", standard).out
    assert json.loads(standard.read_text())["metrics"].keys() == METRICS.keys()
    assert "nothing changed" in cli("record", "--metrics", run, "--standard", standard).out
    assert "rollout/reward: dropped" in cli("record", "--metrics", run, "--standard", standard, "--metric", "t*").out


def test_recording_refuses_a_run_that_lost_a_metric(tmp_path, standard):
    outcome = cli(
        "record", "--metrics", stream(tmp_path / "a.jsonl", {"train/loss": [[1.0, 2]]}), "--standard", standard
    )
    assert (outcome.code, "lacks the standard's metrics rollout/reward" in outcome.err) == (2, True)


def test_several_runs_must_repeat_except_in_their_timings(tmp_path):
    def record(second):
        runs = (
            stream(tmp_path / "a.jsonl", METRICS | {"perf/step_time": [[0, 1.5]]}),
            stream(tmp_path / "b.jsonl", second),
        )
        return cli("record", "--metrics", runs[0], "--metrics", runs[1], "--standard", tmp_path / "new.json")

    outcome = record(METRICS | {"train/loss": [[1.0, 2.0], [2.0, 1.5]]})
    assert (outcome.code, "train/loss at step 2.0" in outcome.err) == (2, True)
    assert not (tmp_path / "new.json").exists()
    assert record(METRICS | {"perf/step_time": [[0, 1.7]]}).code == 0


def test_a_failed_write_leaves_the_old_standard_whole(tmp_path, standard, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before, run = standard.read_bytes(), stream(tmp_path / "run.jsonl", METRICS)
    monkeypatch.setattr("os.fsync", full_disk)
    outcome = cli("record", "--metrics", run, "--standard", standard)
    assert (outcome.code, "No space left" in outcome.err) == (2, True)
    assert (standard.read_bytes(), set(tmp_path.iterdir())) == (before, {standard, run})


def test_recording_never_writes_over_a_file_that_is_no_standard(tmp_path):
    other = write(tmp_path / "package.json", '{"name": "mine"}')
    assert cli("record", "--metrics", stream(tmp_path / "run.jsonl", METRICS), "--standard", other).code == 2
    assert other.read_text() == '{"name": "mine"}'


@pytest.mark.parametrize(
    ("change", "code"),
    [({}, 0), ({"train/loss": [[1.0, 2.0], [2.0, 1.5]]}, 1), ({"train/new": [[1.0, 0.0]]}, 1)],
)
def test_two_standards_or_streams(tmp_path, standard, change, code):
    as_standard = write(tmp_path / "other.json", json.dumps({"meta": {}, "metrics": METRICS | change}))
    for other in (as_standard, stream(tmp_path / "other.jsonl", METRICS | change)):
        assert cli("compare", standard, other).code == cli("compare", other, standard).code == code
