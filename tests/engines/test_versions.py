"""Other releases of sglang. `make test-versions` installs them beside the environment, and runs this."""

import sys
from pathlib import Path

import pytest

from paritycheck import compare
from paritycheck.dump.reader import open_dump

pytestmark = [pytest.mark.engine, pytest.mark.versions]

SMALL = ["train.ranks=1", "rollout.steps=4", "rollout.sde_steps=1", "rollout.prompts=cube"]


def use(monkeypatch, version):
    folder = Path(sys.prefix, f"sglang-{version}")
    assert folder.is_dir(), "run `make test-versions`"
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


def versions_in(dump):
    return {folder.process.libraries["sglang"] for folder in open_dump(dump).folders if folder.events}


@pytest.mark.parametrize("version", ["0.5.21", "1.0.1"])
def test_the_hooks_see_calls_and_steps(bench, monkeypatch, version):
    use(monkeypatch, version)
    with bench("sd3-bf16", *SMALL) as engine:
        rollout, train = engine.train()
    result = compare(rollout, train)
    assert versions_in(rollout) == {version}
    assert (result.verdict, result.rows.paired, result.coverage.step_observed) == ("parity", 8, True)


def test_wans_drift_between_releases_is_traced_to_its_cond(bench, monkeypatch):
    rollouts = []
    for version in (None, "1.0.1"):
        if version:
            use(monkeypatch, version)
        with bench("wan-bf16", *SMALL, "rollout.count=1") as engine:
            rollouts.append(engine.train()[0])
    result = compare(*rollouts)
    assert [versions_in(rollout) for rollout in rollouts] == [{"0.5.23"}, {"1.0.1"}]
    assert result.verdict == "mismatch"
    assert result.first_divergence == "input.encoder_hidden_states"
    assert (result.findings[0].site, result.findings[0].reaches_output) == ("input.encoder_hidden_states", True)
