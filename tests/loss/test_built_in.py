"""Faults past the DiT in the built-in run: sglang, and the FSDP2 trainer with its step's tap taken away."""

import pytest

from tests.loss.test_ratio import causes, said
from tests.loss.test_updates import failed, warned
from tests.paired.conftest import bench  # noqa: F401
from tests.support import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.extended]

SMALL = ("rollout.prompts=a cube", "rollout.steps=4", "rollout.sde_steps=1", "rollout.count=1", "train.ranks=1")


@pytest.fixture(scope="module")
def compare(bench):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        with bench("sd3-bf16") as running:
            yield lambda *overrides: running.compare(*SMALL, *overrides)


def test_a_healthy_run(compare):
    result = compare("train.plugin=tests.loss.plants:untapped", "seed=1")
    assert not (result.findings or warned(result, "gradient") or warned(result, "round away")), said(result)
    assert result.loss.direction.guidance_scale == pytest.approx(4.5, abs=0.1)


def test_shuffled_old_log_probs(compare):
    result = compare("train.plugin=tests.loss.plants:shuffled", "train.micro_batch=2", "seed=2")
    assert "old-log-prob" in causes(result), said(result)


def test_a_wrong_noise_level(compare):
    result = compare("train.plugin=tests.loss.plants:noise_level", "seed=3")
    assert (result.verdict, causes(result)) == ("mismatch", ["schedule"]), said(result)


def test_a_detached_path(compare):
    result = compare("train.plugin=tests.loss.plants:detached", "seed=4")
    assert failed(result, "untrained-weights", "blocks.1.attn.to_v.lora_B"), said(result)


def test_master_weights_in_bf16(compare):
    result = compare("train.master_dtype=bf16", "train.learning_rate=1e-5", "rollout.count=2", "seed=5")
    assert failed(result, "lost-update", "round away in the bf16 master weights"), said(result)
