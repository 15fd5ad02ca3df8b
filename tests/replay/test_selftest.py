"""`paritycheck selftest`."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from paritycheck.hooks.tensors import device, sheet
from paritycheck.selftest import checks
from tests.hooks.model.test_versions import _use_device_path
from tests.support import cli


def outcomes(*names):
    with mock.patch.object(checks, "_CHECKS", {name: checks._CHECKS[name] for name in names}):
        return [(outcome.passed, outcome.seen) for outcome in checks.run_checks(torch.device("cpu"))]


def test_it_passes_with_torch_alone():
    others = "{'diffusers', 'transformers', 'peft', 'sglang'} & {*sys.modules}"
    script = f"import atexit, sys, paritycheck.commands as c; atexit.register(lambda: print({others})); c.main()"
    done = subprocess.run([sys.executable, "-c", script, "selftest", "--device", "cpu"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("| ok |")) == (0, len(checks._CHECKS)), done.stdout + done.stderr
    assert done.stdout.endswith("set()\n")


def test_a_devices_path_passes_and_a_wrong_kernel_fails(monkeypatch):
    _use_device_path(monkeypatch)
    found = outcomes("digests and tokens", "an unwritten tile")
    assert all(passed for passed, _ in found), found
    monkeypatch.setattr("paritycheck.hooks.tensors.kernel.hash_chunks", lambda data, rows, chunks, out, _: out.zero_())
    assert not outcomes("digests and tokens")[0][0]


@pytest.mark.parametrize("broken", ["copy", "recorder"])
def test_what_goes_wrong_is_a_line_of_the_table(monkeypatch, broken):
    _use_device_path(monkeypatch)
    if broken == "copy":
        # As a copy that runs too late would.
        monkeypatch.setattr(device.Queue, "values", lambda _, tensor, start, size: torch.zeros(size).byte().numpy)
    else:
        monkeypatch.setattr(sheet.Sheet, "add", lambda *args, **kwargs: 1 / 0)
    ((passed, seen),) = outcomes("copies")
    assert not passed and seen


def test_a_device_that_is_not_there_is_refused():
    outcome = cli("selftest", "--device", "cuda:99")
    assert (outcome.code, "cannot be used" in outcome.err) == (2, True)
