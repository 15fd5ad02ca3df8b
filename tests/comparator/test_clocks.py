"""Two rollouts and two updates a rollout, on hosts whose clocks may differ."""

import pytest

from paritycheck import compare
from tests.comparator.synthetic import Recorder, normal


def row(seed, weights):
    return {"input.hidden_states": normal(seed, 1, 512), "output": normal([seed, weights], 1, 512)}


def run(root, *, synced, host, offset):
    engine, trainer = Recorder(root, "rollout", host), Recorder(root, "train")
    for index, start in enumerate((0, 200)):
        for number in range(4):
            engine.call(start + 10 * number + offset, row(10 * index + number, 2 * index * synced))
        for update in range(2):
            for number in (2 * update, 2 * update + 1):
                trainer.call(start + 100 + 10 * number, row(10 * index + number, 2 * index + update))
            trainer.update(start + 115 + 20 * update)
    return compare(root)


@pytest.mark.parametrize(("host", "offset"), [("one", 0), ("two", 0), ("two", 1.5), ("two", -1.5)])
@pytest.mark.parametrize("synced", [True, False])
def test_clocks_that_agree_decide(tmp_path, synced, host, offset):
    result = run(tmp_path, synced=synced, host=host, offset=offset)
    assert result.verdict == ("parity" if synced else "mismatch")
    assert (result.rows.paired, result.rows.off_policy) == (4, 4)


@pytest.mark.parametrize("offset", [-5000, -300, -150, -100, -70, 120, 300, 5000])
def test_a_clock_far_off_never_passes_a_broken_sync(tmp_path, offset):
    assert run(tmp_path, synced=False, host="two", offset=offset).verdict != "parity"


@pytest.mark.parametrize("offset", [-5000, -300, -150, -100, 120, 300, 5000])
def test_a_clock_far_off_never_fails_a_clean_run(tmp_path, offset):
    result = run(tmp_path, synced=True, host="two", offset=offset)
    assert result.verdict == "parity" or "clocks" in result.doubts[0]
    assert result.verdict != "mismatch"
