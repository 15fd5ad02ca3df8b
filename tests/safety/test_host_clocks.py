"""No offset between two hosts' clocks changes a verdict."""

import functools
import time
from dataclasses import dataclass

import pytest

from paritycheck import compare, watch
from tests.comparator.synthetic import Recorder, normal
from tests.hooks.support import Toy
from tests.windows import long_run

OFFSETS = (0, -5000, -300, -150, -100, -95, -90, -70, -1.5, 1.5, 70, 90, 95, 100, 120, 5000)


def row(seed, weights):
    return {"input.hidden_states": normal(seed, 1, 512), "output": normal([seed, weights], 1, 512)}


def in_turns(root, synced, offset):
    """Two rollouts, with two updates on each."""
    engine, trainer = Recorder(root, "rollout", "two"), Recorder(root, "train")
    for index, start in enumerate((0, 200)):
        for number in range(4):
            engine.call(start + 10 * number + offset, row(10 * index + number, 2 * index * synced))
        for update in range(2):
            for number in (2 * update, 2 * update + 1):
                trainer.call(start + 100 + 10 * number, row(10 * index + number, 2 * index + update))
            trainer.update(start + 115 + 20 * update)
    return compare(root)


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("synced", [True, False])
def test_an_engine_and_a_trainer_that_take_turns(tmp_path, synced, offset):
    result = in_turns(tmp_path, synced, offset)
    assert result.verdict == ("parity" if synced else "mismatch")
    assert (result.rows.paired, result.rows.off_policy) == (4, 4)


@pytest.mark.parametrize("offset", [0, -95, 95])
@pytest.mark.parametrize("synced", [True, False])
def test_a_trainer_that_takes_samples_as_they_arrive(tmp_path, synced, offset):
    engine, trainer = Recorder(tmp_path, "rollout", "two"), Recorder(tmp_path, "train")
    for index, start in enumerate((0, 55, 110)):
        for number in range(4):
            engine.call(start + 10 * number + offset, row(10 * index + number, index * synced))
            trainer.call(start + 10 * number + 8, row(10 * index + number, index))
        trainer.update(start + 45)
    result = compare(tmp_path)
    assert (result.verdict, result.rows.paired) == (("parity", 12) if synced else ("inconclusive", 4))


@pytest.mark.parametrize("offset", [0, -95, 95])
def test_an_engine_that_runs_a_rollout_ahead_is_off_policy(tmp_path, offset):
    engine, trainer = Recorder(tmp_path, "rollout", "two"), Recorder(tmp_path, "train")
    for index in range(4):
        for number in range(4):
            engine.call(50 * index + 10 * number + offset, row(10 * index + number, max(0, index - 1)))
            trainer.call(50 * index + 10 * number + 50, row(10 * index + number, index))
        trainer.update(50 * index + 85)
    result = compare(tmp_path)
    assert (result.verdict, result.rows.paired, result.rows.off_policy) == ("parity", 4, 12)


@dataclass
class Hosts:
    """A clock that ticks with the work, so that a busy machine changes nothing, and that the engine reads wrongly."""

    # None puts the engine on the trainer's host.
    offset: float | None
    ticks: int = 0
    in_engine: bool = False

    def install(self, patch):
        running, forward = long_run.Process.running, Toy.forward

        def on_its_host(process):
            self.in_engine = self.offset is not None and process._arguments[3].get("side") == "rollout"
            self.ticks += 1000
            return running(process)

        @functools.wraps(forward)
        def working(*args, **kwargs):
            self.ticks += 1000
            return forward(*args, **kwargs)

        patch.setattr(long_run.Process, "running", on_its_host)
        patch.setattr(Toy, "forward", working)
        patch.setattr("socket.gethostname", lambda: "engine" if self.in_engine else "trainer")
        patch.setattr(time, "time_ns", self.now)

    def now(self):
        self.ticks += 1
        return 10**18 + self.ticks * 10**6 + (int(self.offset * 10**9) if self.in_engine else 0)


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize(("fault", "updates"), [(None, 2), ("sync", 1), ("latent", 1)])
def test_a_captured_run_whole_and_in_windows(tmp_path, monkeypatch, fault, updates, every):
    found = []
    for offset in (None, -95, 20):
        out = tmp_path / str(offset)
        with monkeypatch.context() as patch:
            Hosts(offset).install(patch)
            long_run.Loop(5, apart=True, updates=updates, fault=fault, since=3).run(out, every=every, loss=False)
        result = compare(out)
        watched = [each.windows[0].outcome for each in watch(out, follow=False)] if every else []
        found.append((result.verdict, result.rows, [window.outcome for window in result.windows], watched))
        assert not every or (set(watched) - {"empty"} == {"parity"}) == (fault is None)
    assert (found[0][0] == "parity") == (fault is None)
    assert found[1:] == found[:1] * 2
