"""The families with an implementation of their own in sglang, on the real engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import paritycheck
from paritycheck.families import family_named
from paritycheck.paired.children import common_environment
from paritycheck.paired.recipe.load import load_recipe

pytestmark = pytest.mark.engine

SMALL = ("rollout.prompts=a cube", "rollout.steps=4", "rollout.sde_steps=1,3", "train.ranks=1")
FIRST_ROLLOUT = ("rollout.count=1", "train.ranks=1")
# Where diffusers' own DiT first leaves the engine's in half precision.
STOCK_DIVERGENCE = {
    "ltx2": "rope[0]",
    "qwen-image": "txt_norm",
    "wan": "condition_embedder[0]",
    "flux": "time_text_embed.time_proj",
}


def cases():
    for family in STOCK_DIVERGENCE:
        for dtype in ("fp32", "bf16", "fp16"):
            quick = family in ("ltx2", "qwen-image") and dtype == "bf16"
            yield pytest.param(family, dtype, marks=() if quick else pytest.mark.extended)


@pytest.mark.parametrize(("family", "dtype"), list(cases()))
def test_a_built_in_recipe_meets_its_standard(bench, standards, family, dtype):
    with bench(f"{family}-{dtype}") as running:
        result = paritycheck.compare(*running.train(), standard=standards / f"{family}-{dtype}.json", portable=True)
        assert result.verdict == "parity"
        assert result.tensors.bit_exact == result.tensors.compared >= 500
        assert any("attn" in site.site for site in result.sites)
        if dtype == "bf16":
            # Autocast rounds the latent in the first layer, as the engine did before its call.
            uncast = running.compare(*FIRST_ROLLOUT, "autocast=true", "policy.latents=fp32")
            assert "input-cast" not in {finding.cause for finding in uncast.findings}
            assert any("input.hidden_states" in note and "in other forms" in note for note in uncast.notes)


@pytest.mark.extended
@pytest.mark.parametrize("family", STOCK_DIVERGENCE)
def test_diffusers_own_rounding_differs_where_the_docs_say(bench, family):
    with bench(f"{family}-bf16", *SMALL, "train.match_rounding=false", "rollout.count=1") as running:
        result = running.compare()
    assert result.first_divergence == STOCK_DIVERGENCE[family]
    assert "padding" not in {finding.cause for finding in result.findings}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("recipe", "fault", "site"),
    [
        ("wan-bf16", "renamed", "blocks.1.ffn.net.2"),
        ("qwen-image-fp32", "fused", "transformer_blocks.1.attn.add_k_proj"),
    ],
)
def test_a_fault_in_the_engine_is_placed_at_its_diffusers_name(bench, recipe, fault, site):
    with bench(recipe, *SMALL, f"engine.plugin=plants:{fault}_in_engine") as running:
        result = running.compare("rollout.count=1")
        control = running.compare(f"train.plugin=plants:{fault}_in_trainer")
    assert (result.first_divergence, result.findings[0].site) == (site, site)
    assert control.verdict == "parity"
    assert any("torch fallback" in note for note in control.notes)


@pytest.mark.extended
def test_qwen_image_pads_and_masks_a_batch_of_prompts(bench):
    with bench("qwen-image-fp32", *SMALL, "train.cfg=joint", "rollout.count=1") as running:
        result = running.compare()
    assert (result.rows.paired, result.rows.unpaired_train) == (8, 0)
    assert (result.findings[0].cause, result.findings[0].site) == ("padding", "input.encoder_hidden_states")
    # The mask hides the padding, so only rounding is left.
    assert result.log_prob.model_output_rel_max < 1e-4


@pytest.mark.extended
def test_an_adapter_on_an_output_projection_differs_there(bench):
    with bench("wan-fp32", *SMALL, "lora.targets=to_out.0") as running:
        assert running.compare().first_divergence == "blocks.0.attn1.to_out.0"


@pytest.mark.extended
def test_a_users_own_run_of_a_family(tmp_path):
    family_named("flux").replay.build(tmp_path / "FLUX.1-dev", {})
    here = Path(__file__).parent
    command = [sys.executable, here / "own_flux_run.py", tmp_path / "FLUX.1-dev"]
    subprocess.run(
        [sys.executable, here.parents[1] / "cli.py", "dump", "--out", tmp_path / "dump", "--", *command],
        env=os.environ | common_environment(load_recipe(), threads=1),
        cwd=tmp_path,
        check=True,
    )
    result = paritycheck.compare(tmp_path / "dump")
    assert (result.verdict, result.rows.paired) == ("parity", 4)
    assert result.tensors.compared >= 500
