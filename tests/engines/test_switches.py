"""sglang's defaults and caches, on the real engine: a finding names the switch."""

import pytest

from paritycheck.dump.engines import engines_started, silent_engines
from paritycheck.dump.reader import open_dump

pytestmark = [pytest.mark.engine, pytest.mark.extended]

SMALL = ("train.ranks=1", "rollout.prompts=cube", "rollout.steps=6", "rollout.sde_steps=1,3")


def test_the_default_quality_is_named(bench):
    with bench("sd3-bf16", *SMALL) as running:
        (finding,) = running.compare("rollout.args.quality=lossless").findings
    assert (finding.cause, finding.settings) == ("kernel", {"rollout.args.quality": "exact"})
    assert 'request quality="exact"' in finding.fix
    dump = open_dump(running.engine.out)
    assert [engines_started(folder) for folder in dump.folders if folder.events] == [["sglang"]]
    assert silent_engines(dump) == []


def test_cache_dit_is_skipped_work_and_not_a_kernel(bench):
    eager = "rollout.args.cache_dit_params={residual_diff_threshold=10.0, max_warmup_steps=2}"
    with bench("qwen-image-bf16", *SMALL, "rollout.count=1", "random_dit.num_layers=3") as running:
        (finding,) = running.compare("rollout.args.enable_cache_dit=true", eager).findings
    assert (finding.cause, finding.site, finding.confidence) == ("skipped", "transformer_blocks.1", "confirmed")
    assert "transformer_blocks.1, transformer_blocks.2 at step 3," in finding.summary
    assert "enable_cache_dit=False" in finding.fix
