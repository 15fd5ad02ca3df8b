"""`--every`: which work is kept, and what `compare` makes of it."""

import random
import socket
import time
from pathlib import Path

import pytest

from paritycheck import compare
from paritycheck.dump.schema import Process, Window
from paritycheck.dump.windows import Part, by_window, next_window, window_at
from paritycheck.hooks.capture import current
from paritycheck.report import html, terminal
from tests.windows.long_run import Loop


def outcomes(result):
    return {window.first: window.outcome for window in result.windows}


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("unit", ["rollouts", "updates", "versions"])
def test_each_window_begins_where_the_one_before_says(unit):
    for every in (1, 2, 3, 4, 5, 10):
        firsts = sorted({window_at(count, unit, every) for count in range(60)} - {None})
        assert firsts[:2] == [0, 1] and [next_window(first, unit, every) for first in firsts[:-1]] == firsts[1:]


def test_a_window_has_the_ranks_of_all_hosts_and_none_of_a_resumed_job():
    def part(opened, rank):
        window = Window(every=2, unit="updates", first=0, opened=opened, trains=True)
        facts = {"job": f"name-{rank}:29500", "rank": rank, "world_size": 2, "window": window}
        return Part(Path(), Path(), Process(digest="", host=str(rank), pid=opened, **facts))

    parts = [part(1, 0), part(2, 1), part(3, 1), part(4, 0)]
    assert by_window(parts[::-1]) == [parts[:2], parts[2:]]


SHAPES = [
    {},
    {"updates": 2, "reference": "before"},
    {"updates": 2, "reference": "after", "evaluations": (3, 4, 9)},
    {"by_hand": True},
]


@pytest.mark.parametrize("tap", [True, pytest.param(False, marks=pytest.mark.extended)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_process_that_samples_and_trains_keeps_every_nth_rollout(out, shape, tap):
    Loop(14, **shape).run(out / "clean", every=4, tap=tap)
    clean = compare(out / "clean")
    assert clean.verdict == "parity" and outcomes(clean) == dict.fromkeys((0, 1, 4, 8, 12), "parity")
    assert len({window.rows for window in clean.windows}) == 1 and clean.onset is None
    Loop(14, fault="timestep", since=6, **shape).run(out / "late", every=4, tap=tap)
    late = compare(out / "late")
    assert (late.verdict, late.onset.last_good, late.onset.first_bad) == ("mismatch", 2, 3)
    assert (late.windows[3].cause, late.windows[3].site) == ("input-cast", "input.timestep")


def test_sampling_between_a_rollouts_updates_is_no_false_alarm(out):
    Loop(10, updates=2, validates=True).run(out, every=2)
    assert outcomes(compare(out)) == dict.fromkeys((0, 1, 2, 4, 6, 8), "parity") | {10: "empty"}


def test_a_process_never_misses_its_own_rollout(out):
    Loop(6, fault="latent", since=3).run(out, every=4)
    assert outcomes(compare(out)) == {0: "parity", 1: "parity", 4: "mismatch"}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(1, 12))])
def test_an_engine_and_a_trainer_keep_the_same_work_whatever_befalls_them(out, seed):
    chance = random.Random(seed)
    shape = {name: tuple(chance.sample(range(1, 24), 2)) for name in ("evaluations", "engine_restarts", "resumes")}
    shape |= {"updates": chance.choice([1, 2]), "reference": chance.choice([None, "before"]), "batches": 4}
    Loop(24, apart=True, **shape).run(out / "engine", out / "trainer", every=4)
    clean = compare(out / "engine", out / "trainer")
    assert clean.verdict == "parity" and {*outcomes(clean).values()} <= {"parity", "empty"}
    assert sum(window.passed for window in clean.windows) >= 7 and clean.windows[-2].rows
    Loop(24, apart=True, fault="sync", since=17, **shape).run(out / "broken", every=4)
    broken = compare(out / "broken")
    assert broken.verdict == "mismatch" and broken.findings[0].cause == "weight-value"
    assert broken.onset.first_bad >= 4 and not any(window.passed for window in broken.windows[-1:])


@pytest.mark.parametrize("updates", [1, 2, 4])
@pytest.mark.parametrize("every", [2, 1000])
def test_the_first_sync_is_seen_whole(out, updates, every):
    Loop(2, apart=True, updates=updates, batches=4, fault="sync").run(out, every=every)
    result = compare(out)
    assert [(window.outcome, window.rows) for window in result.windows if window.outcome != "empty"] == [
        ("parity", 24 // updates),
        ("mismatch", 24 // updates),
    ]
    assert "the trainer's weights changed, and the rollout's did not" in result.onset.between


@pytest.mark.parametrize(
    "uncaptured",
    [range(7, 13), *(pytest.param(each, marks=pytest.mark.extended) for each in (range(8, 20), range(3)))],
    ids=str,
)
def test_a_window_that_the_engine_missed_is_no_false_alarm_and_hides_no_fault(out, uncaptured):
    shape = {"apart": True, "uncaptured": uncaptured, "batches": 4, "reference": "before"}
    Loop(20, **shape).run(out / "clean", every=4)
    clean = compare(out / "clean")
    assert clean.verdict == "parity" and "missed" in outcomes(clean).values() and clean.rows.left_out
    assert "The engine's capture missed" in clean.notes[0]
    Loop(20, fault="sync", since=5, **shape).run(out / "broken", every=4)
    assert compare(out / "broken").verdict == "mismatch"


def test_latents_that_a_running_engine_never_made_do_not_pass(out):
    Loop(20, apart=True, batches=4, fault="latent", since=8).run(out, every=4)
    result = compare(out)
    assert result.verdict == "inconclusive" and "The engine went on sampling" in result.doubts[-1]


def test_hosts_need_no_common_clock(out, monkeypatch):
    def on_engine():
        return current._sink is not None and current._sink.settings.side == "rollout"

    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 3600 * 10**9 * on_engine())
    monkeypatch.setattr(socket, "gethostname", lambda: "engine" if on_engine() else "trainer")
    Loop(12, apart=True, batches=4).run(out / "clean", every=4)
    assert {*outcomes(compare(out / "clean")).values()} == {"parity"}
    Loop(12, apart=True, batches=4, fault="sync", since=8).run(out / "broken", every=4)
    assert [window.first for window in compare(out / "broken").windows if not window.passed] == [8]


@pytest.mark.parametrize("apart", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_windows_take_a_small_part_of_the_bytes(out, apart):
    Loop(40, apart=apart).run(out / "whole")
    Loop(40, apart=apart).run(out / "windows", every=10)
    assert size(out / "windows") < size(out / "whole") / (2.5 if apart else 4)


def test_reports_say_when_the_fault_began_and_what_happened(out):
    Loop(9, fault="timestep", since=5, resumes=(5,)).run(out, every=4)
    result = compare(out)
    text = " ".join(terminal.render(result, verbose=True).split())
    assert "began after window 2 (rollout 4), the last good one; the first bad one is window 3 (rollout 0)" in text
    assert "the trainer was restarted" in text
    page = html.render(result)
    assert "Unequal tensors in each window" in page and "MISMATCH  window 3 (rollout 0)" in page
