"""For every cause, doing what the report says mends a planted fault."""

import re

import pytest
import torch

import paritycheck
from paritycheck.rules.registry import rules
from tests.comparator.advice import follow
from tests.comparator.lab import Lab
from tests.comparator.scenarios import SCENARIOS
from tests.comparator.test_causes import FAULTS, STACKED
from tests.labs import programs
from tests.labs.forks import dump_loop
from tests.loss import lab as loss_lab


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def mended(scenario, findings, out):
    lab = Lab()
    SCENARIOS[scenario](lab)
    for finding in findings:
        follow(lab, finding)
    lab.values = "boundary"
    try:
        lab.run(out)
    finally:
        paritycheck.detach()
    return paritycheck.compare(out)


@pytest.mark.parametrize("name", [*FAULTS, *STACKED, "batches_sum_in_halves", "latents_transposed"])
def test_following_the_fixes_reaches_parity(judged, name, tmp_path):
    findings = judged(name).findings
    assert findings and (name != "batches_sum_in_halves" or findings[0].cause == "batch-shape")
    result = mended(name, findings, tmp_path / "dump")
    assert result.verdict == "parity", result.findings


def stale_casts(folder, fix):
    clear = "call torch.clear_autocast_cache() after" in fix
    options = {"epochs": 2, "batches": 1, "tapped": False, "capture": {"loss": False}}
    return dump_loop(folder, program=programs.under_one_autocast, clear=clear, **options)[0]


def shuffled_old_log_probs(folder, fix):
    alike = "the old log-probs with the same indices as their latents" in fix
    loss_lab.capture(folder, taps="both", fault="" if alike else "shuffled")
    return [folder]


def one_overflow(folder, fix):
    """The first gradient overflows."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1, enabled="as GradScaler does" in fix)
    values = iter([float("inf"), 0.0])

    def update(model, optimizer, losses):
        for loss in losses:
            scaler.scale(loss).backward()
        model.out.weight.grad[3, 5] += next(values, 0.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    loss_lab.capture(folder, update, taps="both", epochs=1 + scaler.is_enabled())
    return [folder]


def two_rates(folder, fix):
    rates = (0.1, 0.1 if re.search("Compare the optimizers: their learning rates", fix) else 0.3)
    for number, rate in enumerate(rates):
        loss_lab.capture(folder / str(number), optimizer=lambda weights, rate=rate: torch.optim.SGD(weights, lr=rate))
    return [folder / "0", folder / "1"]


# These lie outside the lab's loop. Each program has its fault unless the fix says what it can change.
PROGRAMS = {
    "stale-cache": stale_casts,
    "old-log-prob": shuffled_old_log_probs,
    "gradient": one_overflow,
    "update": two_rates,
}


@pytest.mark.parametrize("cause", PROGRAMS)
def test_following_the_fix_of_a_fault_in_the_training(cause, tmp_path):
    (finding,) = paritycheck.compare(*PROGRAMS[cause](tmp_path / "fault", "")).findings
    assert finding.cause == cause
    assert paritycheck.compare(*PROGRAMS[cause](tmp_path / "mended", finding.fix)).verdict == "parity"


def test_no_cause_is_left_out():
    # The tests of joining and of the replay plant these two.
    explaining = {rule.id for rule in rules().values() if rule.explains} - {"ranks-disagree", "quantized"}
    assert {*(cause for cause, *_ in FAULTS.values()), "batch-shape", *PROGRAMS} >= explaining
