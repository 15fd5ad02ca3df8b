"""The real engine on two workers, against a trainer of another layout."""

from pathlib import Path

import pytest

from paritycheck import compare
from tests.engines.rank_fault import SITE

pytestmark = [pytest.mark.engine, pytest.mark.extended]

SMALL = ["train.ranks=1", "rollout.count=1", "rollout.steps=3", "rollout.sde_steps=1", "rollout.prompts=cube"]
# recipe, its setting, and the cause that a clean run may have, with the words that blame the sharding
LAYOUTS = [
    pytest.param("flux-fp32", "engine.tp_size=2", "kernel", "sharding itself", id="tp"),
    pytest.param("flux-fp32", "engine.ulysses_degree=2", "kernel", "sharding itself", id="sp"),
    pytest.param("sd3-fp32", "engine.cfg_parallel=true", "cfg", "CFG parallelism itself", id="cfg"),
]


@pytest.mark.parametrize(("recipe", "setting", "cause", "words"), LAYOUTS)
def test_shards_pair_and_a_fault_on_the_second_rank_is_found(
    bench, tmp_path, monkeypatch, recipe, setting, cause, words
):
    monkeypatch.setenv("RANK_FAULT", str(tmp_path / "on"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    with bench(recipe, setting, "engine.plugin=rank_fault:plant", *SMALL, values="all") as engine:
        clean = engine.compare()
        (tmp_path / "on").touch()
        # Sharding may round differently from the first block on, and only a replay sees behind that.
        faulty = compare(*engine.train("seed=1"), accept="rounding")
    for result in (clean, faulty):
        assert (result.rows.paired, result.rows.unpaired_train, result.doubts, result.coverage.sharded) == (
            4,
            0,
            (),
            (),
        )
        assert result.coverage.step_observed
    assert clean.failures == ()
    assert clean.tensors.shape_mismatches == 0
    assert clean.tensors.bit_exact > 200
    assert all(f.cause == cause and words in " ".join([f.summary, *f.evidence]) for f in clean.findings)
    assert (faulty.verdict, faulty.findings[0].site) == ("mismatch", SITE)
