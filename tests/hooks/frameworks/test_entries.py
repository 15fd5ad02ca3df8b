"""Entries that users add from TOML files."""

import os
import sys
from importlib import import_module

import pytest
import torch

from paritycheck import attach
from paritycheck.errors import InputError
from paritycheck.hooks.frameworks.entries import FILES_VARIABLE, users_entries
from tests.hooks.support import Toy, cli, events, holds

ENTRY = """\
format = 1
name = "ours"

[[steps]]
function = "ours.sde:Kernel.score"
arguments = { sample = "state.z", model_output = "flow", prev_sample = "target", noise_level = "self.churn" }
results = { mean = 0, log_prob = 1 }
"""


@pytest.fixture
def entry(tmp_path, monkeypatch):
    path = tmp_path / "ours.toml"
    monkeypatch.setenv(FILES_VARIABLE, f"{path}{os.pathsep}")
    return path


def test_an_entry_is_tapped_with_no_flag(out, entry, write_module):
    entry.write_text(ENTRY)
    text = "class Kernel:\n    churn = 0.5\n    def score(self, state, flow, target): return flow * 2, flow.sum(1)"
    name = write_module("ours.sde", text)
    attach(Toy(), out)
    latent, flow, target = torch.randn(3, 2, 5)
    import_module(name).Kernel().score({"z": latent}, flow, target)
    (step,) = events(out, "step")
    expected = {"sample": latent, "mean": flow * 2, "log_prob": flow.sum(1), "prev_sample": target}
    assert all(holds(step, f"step.{site}", tensor) for site, tensor in expected.items())
    assert step.layout.arguments == {"noise_level": 0.5}


def test_a_file_as_windows_saves_it(entry):
    entry.write_text(ENTRY)
    clean = users_entries()
    entry.write_bytes(ENTRY.replace("\n", "\r\n").encode("utf-8-sig"))
    assert users_entries() == clean and clean[0]["modules"] == ("ours",)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "newer than this paritycheck"),
        ("[[steps]]", "[[step]]", "nearest known key is 'steps'"),
        ("results =", "result =", "nearest known key is 'results'"),
        ("mean = 0", "means = 0", "nearest known key is 'mean'"),
        ("sample = ", "sampel = ", "nearest known key is 'sample'"),
        ("ours.sde:Kernel", "ours.sde.Kernel", r"steps\[0\].function"),
        ('"state.z"', '"state[0]"', r"steps\[0\].arguments"),
        ("mean = 0", "mean = -1", r"steps\[0\].results"),
        ('name = "ours"', "", "missing required field `name`"),
        (ENTRY, 'name = "ours"', "names no step and no model"),
        ("[[steps]]", "[[steps]", "not valid TOML"),
        ('name = "ours"', f'name = "ours"\nmodules = ["{"m" * 40_000}"]', "more than 32 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused(entry, old, new, message):
    entry.write_text(ENTRY.replace(old, new))
    with pytest.raises(InputError, match=message):
        users_entries()


def test_a_bad_file_is_refused_before_the_command_starts(tmp_path, entry):
    ran = tmp_path / "ran"
    done = cli("dump", "--out", tmp_path / "dump", "--", sys.executable, "-c", f"open({str(ran)!r}, 'w')")
    assert done.returncode == 2 and entry.name in done.stderr and "Traceback" not in done.stderr
    assert not ran.exists() and not (tmp_path / "dump").exists()
