"""The engine's real kernels against diffusers' own, under --accept rounding."""

import pytest

from paritycheck import compare

pytestmark = [pytest.mark.engine, pytest.mark.extended]

SMALL = ["train.match_rounding=false", "train.ranks=1", "rollout.prompts=cube", "rollout.count=1"]
# diffusers rounds Flux's timestep before it embeds it, which is more than rounding.
KNOWN = {"flux": [("compute-dtype", "time_text_embed.time_proj")]}
PLANTED = {
    "flux": ["transformer_blocks.0.ff.net.2", "transformer_blocks.1.attn"],
    "wan": ["blocks.0.ffn.net.2", "blocks.1.attn1"],
    "ltx2": ["transformer_blocks.0.ff.net.2", "transformer_blocks.1.attn1"],
    "qwen-image": ["transformer_blocks.0.img_mlp.net.2", "transformer_blocks.1.attn"],
}


def standing(result):
    return [(finding.cause, finding.site) for finding in result.findings if not finding.accepted]


@pytest.mark.parametrize(
    "recipe", ["wan-bf16", "ltx2-fp16", "flux-fp16", "wan-fp16", "ltx2-bf16", "flux-bf16", "qwen-image-bf16"]
)
def test_the_kernels_are_rounding_and_faults_behind_them_are_found(bench, recipe):
    family = recipe.rpartition("-")[0]
    with bench(recipe, *SMALL) as engine:
        clean, faulty = engine.train(), engine.train("train.plugin=rounding_plants:gain_and_scale")
        # The random model is there only while its engine runs.
        known = KNOWN.get(family, [])
        result = compare(*clean, accept="rounding")
        assert (result.verdict, standing(result)) == ("mismatch" if known else "equivalent", known)
        result = compare(*faulty, accept=["rounding", *(cause for cause, _ in known)])
        assert standing(result) == [("unknown", site) for site in PLANTED[family]]
