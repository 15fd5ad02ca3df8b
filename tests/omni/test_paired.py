"""The paired run on the real vLLM-Omni, clean and with faults."""

import itertools

import psutil
import pytest

import paritycheck

pytestmark = pytest.mark.omni

SMALL = ("engine.name=vllm-omni", "train.ranks=1", "rollout.prompts=cube")
# The rank is padded in the engine, the scale is no power of two, and the fused projections have an adapter in part.
ODD_ADAPTER = ("lora.rank=6", "lora.alpha=7", "lora.targets=to_q,to_v,to_out.0")
QUERY = "transformer_blocks.0.attn.to_q"


@pytest.fixture(scope="module")
def sd3(bench, fault):
    seeds = itertools.count()
    with bench(
        "sd3-bf16", *SMALL, "rollout.steps=4", "rollout.sde_steps=1", "engine.plugin=omni_plants:install"
    ) as run:

        def compare(*settings, planted=""):
            fault.write_text(planted)
            return run.compare(*settings, f"seed={next(seeds)}")

        compare.host = psutil.Process(run.engine.host.process.pid)
        yield compare


def found(result):
    return [(finding.cause, finding.site, finding.confidence) for finding in result.findings]


def test_sd3_has_parity_at_every_site_and_stays_on_loopback(sd3):
    result = sd3(*ODD_ADAPTER, "rollout.sde_type=cps")
    assert (result.verdict, result.rows.paired, result.coverage.step_observed) == ("parity", 8, True)
    assert result.log_prob.log_prob_mean_abs_diff == 0
    compared = {site.site.removeprefix("transformer_blocks.1.attn.") for site in result.sites}
    assert compared >= {"to_k", "add_v_proj", "norm_q", "norm_added_k", "to_out.0", "step.mean"}
    assert {one.laddr.ip for one in sd3.host.net_connections("inet")} <= {"127.0.0.1"}


def test_a_timestep_that_the_trainer_does_not_round(sd3):
    """Behind it every adapted layer differs, and the scale that the engine folded into B must not be blamed."""
    result = sd3(*ODD_ADAPTER, "policy.timestep=fp32")
    assert found(result) == [("input-cast", "input.timestep", "confirmed")]
    assert result.findings[0].settings == {"policy.timestep": "default"}


@pytest.mark.parametrize(
    ("settings", "planted", "cause", "site", "words"),
    [
        (("rollout.args.guidance_scale=6", "rollout.count=1"), "", "cfg", "step.model_output", "g = 6"),
        (("rollout.args.lora_scale=0.5",), "", "lora-scale", QUERY, "train 2, rollout 1"),
        (("rollout.args.lora_scale=0",), "", "lora-missing", QUERY, "the rollout's layer has none"),
        ((), "no-key-adapter", "lora-missing", "transformer_blocks.1.attn.to_k", "partly bound"),
        ((), "stale", "weight-value", QUERY, "lora_B is stale"),
        (
            ("train.plugin=omni_plants:head_norm", "rollout.count=1"),
            "",
            "weight-value",
            "transformer_blocks.1.attn.norm_added_k",
            "weight differs",
        ),
    ],
    ids=["cfg", "lora-scale", "no-adapter", "one-part-unbound", "stale", "norm"],
)
def test_a_planted_fault_is_the_one_finding(sd3, settings, planted, cause, site, words):
    (finding,) = sd3(*settings, planted=planted).findings
    assert (finding.cause, finding.site) == (cause, site)
    assert words in finding.summary


def test_diffusers_as_it_is_differs_by_the_order_of_its_tokens(sd3):
    result = sd3("train.match_rounding=false", "rollout.count=1")
    assert found(result) == [("kernel", "transformer_blocks.0.attn", "likely")]
    assert "[text, image]" in result.findings[0].fix
    assert result.tensors.dtype_mismatches == 0


@pytest.mark.parametrize(
    ("recipe", "plants"),
    [
        ("qwen-image-bf16", {"fused_part": "transformer_blocks.1.attn.add_k_proj"}),
        ("wan-bf16", {"renamed_layer": "blocks.1.ffn.net.2", "moved_table": "model"}),
    ],
)
def test_other_families_have_parity_and_diffusers_names(bench, recipe, plants):
    with bench(recipe, *SMALL) as running:
        result = running.compare()
        assert (result.verdict, result.coverage.incomparable) == ("parity", ())
        assert all(site.endswith(".to_out.1") for site in result.coverage.one_sided[0])
        for seed, (plant, site) in enumerate(plants.items(), 1):
            (finding,) = running.compare(
                f"train.plugin=omni_plants:{plant}", "rollout.count=1", f"seed={seed}"
            ).findings
            assert (finding.cause, finding.site) == ("weight-value", site)


def test_diffusers_as_it_is_differs_only_by_rounding(bench):
    settings = "train.match_rounding=false", "rollout.steps=3", "rollout.sde_steps=1"
    with bench("sd3-bf16", *SMALL, *settings, values="all") as running:
        assert paritycheck.compare(*running.train(), accept=["rounding"]).verdict == "equivalent"


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_sd3_has_parity_in_the_other_dtypes(bench, dtype):
    with bench(f"sd3-{dtype}", *SMALL, "rollout.steps=4", "rollout.sde_steps=1") as running:
        assert running.compare().verdict == "parity"


def test_cache_dit_is_skipped_work_and_its_switch_is_named(bench):
    eager = "engine.args.cache_config={residual_diff_threshold=10.0, max_warmup_steps=2}"
    with bench("sd3-bf16", *SMALL, "rollout.count=1", "engine.args.cache_backend=cache_dit", eager) as running:
        (finding,) = running.compare().findings
    assert (finding.cause, finding.site, finding.confidence) == ("skipped", "transformer_blocks.1", "confirmed")
    assert 'cache_backend="none"' in finding.fix
