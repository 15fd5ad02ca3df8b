"""sglang's Wan under capture: its own path, a step that was replaced, and weights that come and go."""

import pytest

import paritycheck
from paritycheck.dump.reader import open_dump
from tests.paired.conftest import bench  # noqa: F401

pytestmark = pytest.mark.engine

SMALL = ("train.ranks=1", "rollout.prompts=cube", "rollout.count=2", "lora.targets=to_q")


@pytest.fixture(scope="module")
def run(bench, request):  # noqa: F811
    def run(plant):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(request.path.parent), prepend=":")
            patch.syspath_prepend(request.path.parent)
            with bench("wan-fp32", *SMALL, f"engine.plugin=engine_plants:{plant}") as running:
                dumps = running.train()
        (worker,) = [folder for folder in open_dump(dumps[0]).folders if folder.events]
        return worker, paritycheck.compare(*dumps)

    return run


@pytest.fixture(scope="module")
def production(run):
    return run("production")


def test_wan_keeps_its_cache_and_its_chain_of_residuals(production):
    worker, result = production
    assert [note for note in worker.notes if note.startswith("plain")] == ["plain=True cached=True chained=True"]
    assert result.verdict == "parity"
    judged = {site.site: site.compared for site in result.sites}
    for site in ("blocks.0", "blocks.1.attn2.to_k", "blocks.1.attn2.norm_k", "blocks.1.attn2.to_v"):
        assert judged[site] == judged["output"]


def test_a_replaced_step_is_recorded_once(production):
    worker, result = production
    calls, steps = ([e.record for e in worker.events if e.record.kind == kind] for kind in ("call", "step"))
    assert [(s.request, s.step) for s in steps] == [*dict.fromkeys((c.request, c.step) for c in calls if not c.warm_up)]
    assert "step.mean" in {site.site for site in result.sites}


@pytest.mark.extended
def test_a_fault_in_the_cache_is_found(run):
    _, result = run("spoiled_cache")
    assert result.verdict == "mismatch" and result.findings[0].site.startswith("blocks.1.attn2")


@pytest.mark.extended
def test_a_rollout_with_no_recorded_step_is_a_doubt(run):
    _, result = run("hidden_step")
    assert result.verdict == "inconclusive" and "no step was recorded" in " ".join(result.doubts)


@pytest.mark.extended
def test_offloaded_weights_are_read_while_they_are_there(run):
    worker, result = run("offloaded")
    for weights in {event.record.weights for event in worker.events} - {None}:
        assert worker.unread(weights) == () and all(weight.shape != (1,) for weight in worker.weights(weights))
    assert [(each.cause, each.site) for each in result.findings] == [("weight-value", "blocks.1.ffn.net.2")]


@pytest.mark.extended
def test_a_weight_that_was_never_read_is_a_doubt(run):
    _, result = run("offloaded_and_opaque")
    assert result.verdict == "inconclusive" and "never in memory" in " ".join(result.doubts)
