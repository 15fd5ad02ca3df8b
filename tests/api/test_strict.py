"""Warnings stand under the verdict, and `--strict` fails on them."""

import pytest

from paritycheck import InputError, compare, record
from tests.labs.forks import dump_pair
from tests.support import cli


@pytest.fixture(scope="module")
def warned(tmp_path_factory):
    """Without its loss, nothing shows whether the trainer recomputes its old log-probs."""
    return dump_pair(tmp_path_factory.mktemp("warned"), "next-rounded-loop", loss=False)[0]


def test_a_warning_passes_unless_strict(warned):
    assert [compare(*warned, strict=strict).verdict for strict in (False, True)] == ["parity", "mismatch"]
    lenient, strict = cli("compare", *warned), cli("compare", *warned, "--strict")
    assert (lenient.code, strict.code) == (0, 1)
    top = " ".join(lenient.out.splitlines()[:10])
    assert top.startswith("PARITY") and "Warning, rounded-after-scoring" in top and "rounded after it was scored" in top
    assert "Under --strict, a warning is a mismatch." in strict.out
    assert [finding.cause for finding in compare(*warned, strict=True).findings] == ["rounded-after-scoring"]


def test_an_accepted_warning_is_shown_and_passes_strict(warned):
    result = compare(*warned, strict=True, accept="rounded-after-scoring")
    assert (result.verdict, result.warnings, result.findings[0].accepted) == ("parity", (), True)


def test_strict_passes_a_run_without_warnings(tmp_path):
    dumps, _ = dump_pair(tmp_path, "clean")
    assert record(*dumps, standard=tmp_path / "standard.json", strict=True).created
    assert compare(*dumps, standard=tmp_path / "standard.json", strict=True).verdict == "parity"


def test_record_refuses_a_warning_under_strict(warned, tmp_path):
    standard = tmp_path / "standard.json"
    with pytest.raises(InputError, match="--strict allows no warning"):
        record(*warned, standard=standard, strict=True)
    assert cli("record", *warned, "--standard", standard, "--strict").code == 2 and not standard.exists()
    assert "rounded after it was scored" in record(*warned, standard=standard).warnings[0]
    result = compare(*warned, standard=standard, strict=True)
    assert (result.verdict, result.standard.failures) == ("mismatch", ())
