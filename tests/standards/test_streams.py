"""No field of a metric stream is dropped without a word, and no file is read at a cost beyond its size."""

import json

import pytest

from paritycheck import InputError, compare, record
from paritycheck.standards.metrics import load_stream


def stream(path, *lines):
    path.write_text(
        "".join(json.dumps({"step_key": "step", "step": step} | line) + "\n" for step, line in enumerate(lines))
    )
    return path


def test_nested_values_and_numbers_in_text_are_metrics(tmp_path):
    line = {"train": {"loss": 0.5, "kl": {"mean": "1e-3"}}, "rewards": [1, 2], "ok": True}
    assert load_stream(stream(tmp_path / "run.jsonl", line)) == {
        "ok": ((0, 1),),
        "rewards/0": ((0, 1),),
        "rewards/1": ((0, 2),),
        "train/kl/mean": ((0, 0.001),),
        "train/loss": ((0, 0.5),),
    }


@pytest.mark.parametrize("changed", [{"train": {"loss": 0.6}, "kl": "0.1"}, {"train": {"loss": 0.5}, "kl": "nan"}])
def test_a_change_in_them_fails_the_standard(tmp_path, changed):
    standard, run = tmp_path / "standard.json", stream(tmp_path / "run.jsonl", {"train": {"loss": 0.5}, "kl": "0.1"})
    record(metrics=run, standard=standard)
    assert compare(metrics=run, standard=standard).verdict == "parity"
    assert compare(metrics=stream(tmp_path / "other.jsonl", changed), standard=standard).verdict == "mismatch"


def test_text_in_a_metric_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"line 2: the metric 'loss' is 'tensor\(0.4\)', not a number"):
        load_stream(stream(tmp_path / "run.jsonl", {"loss": 0.5}, {"loss": "tensor(0.4)"}))


def test_a_field_that_never_holds_a_number_is_named(tmp_path):
    standard, run = tmp_path / "standard.json", stream(tmp_path / "run.jsonl", {"loss": 0.5, "kl": "tensor(0.1)"})
    said = "These fields of the metric stream hold no number, and are not checked: kl."
    assert record(metrics=run, standard=standard).warnings == (said,)
    assert said in compare(metrics=run, standard=standard).notes


@pytest.mark.parametrize(
    "text",
    ["a." * 30_000 + "a = 1", "[" + '"a b".' * 30_000 + "a]", ("b" + ".a" * 500 + " = 1\n") * 100],
    ids=["key", "table", "many"],
)
def test_a_key_of_thousands_of_parts_is_refused(tmp_path, text):
    (config := tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=r"config.toml, line 1: it has \d+ dots"):
        record(metrics=stream(tmp_path / "run.jsonl", {"loss": 0.5}), standard=tmp_path / "s.json", config=config)


def test_a_step_in_text_and_a_suffix_in_capitals_change_nothing(tmp_path):
    clean, saved = (
        stream(tmp_path / "run.jsonl", {"loss": 0.5}),
        stream(tmp_path / "RUN.JSONL", {"step": "0", "loss": 0.5}),
    )
    assert compare(clean, saved).verdict == "parity"
