"""An engine's renamed and fused modules get the names that diffusers has for them."""

from types import SimpleNamespace

import torch
from torch import nn

from paritycheck import attach
from paritycheck.dump.reader import open_dump
from paritycheck.hooks.engines.sglang import context
from paritycheck.hooks.engines.sglang.names import diffusers_names
from paritycheck.hooks.engines.sglang.steps import StepHooks
from paritycheck.hooks.recorder.calls import active_calls
from tests.hooks.support import Toy, events, holds, sites, toy_inputs, weights

FUSING = {rf"^(.*)\.add_{part}_proj\.(.+)$": (r"\1.to_added_qkv.\2", index, 3) for index, part in enumerate("qkv")}


def test_parents_follow_their_weights_and_a_name_that_means_something_else_is_marked():
    renames = {
        "adaln.emb.linear": "time_embed.emb.linear",
        "patch.proj": "patch",
        "blocks.0.to_q": "blocks.0.attn1.to_q",
        "blocks.0.attn2.to_q": "blocks.0.attn2.to_q",
        "blocks.0.attn2.to_out": "blocks.0.attn2.to_out.0",
        "blocks.0.residual.norm": "blocks.0.norm2",
    }
    paths = ["adaln", "adaln.silu", "adaln.emb", "patch", "blocks", "blocks.0", "blocks.0.attn1", "blocks.0.attn2"]
    loaded = {f"{ours}.weight": (f"{theirs}.weight", None, None) for ours, theirs in renames.items()}
    names = diffusers_names([*paths, "blocks.0.residual", *renames], loaded, {}).modules
    assert {path: names[path] for path in renames} == renames
    assert [names[path] for path in paths] == [
        *("time_embed", "time_embed.silu", "time_embed.emb", "sglang:patch"),
        *("blocks", "blocks.0", "sglang:blocks.0.attn1", "blocks.0.attn2"),
    ]


def test_a_fused_projection_is_recorded_as_its_parts(out):
    model, (latent, _) = nn.Sequential(nn.Sequential()), toy_inputs()
    model.__class__ = type("Fused", (nn.Sequential,), {"param_names_mapping": FUSING})
    fused = model[0].to_added_qkv = nn.Linear(16, 12)
    model.reverse_param_names_mapping = {"0.to_added_qkv.weight": ("0.add_k_proj.weight", 1, 3)}
    attach(model, out, values="all")
    output = model(latent)
    (call,) = events(out)
    assert sites(call)[2:-2] == [f"0.add_{part}_proj{argument}" for part in "qkv" for argument in ("(input)", "")]
    assert holds(call, "0.add_v_proj", output[..., 8:])
    stored = call.folder.stored(weights(call)["0.add_k_proj", "weight"]).load()
    assert torch.equal(torch.from_numpy(stored), fused.weight[4:8])


def test_a_moved_hook_point_is_a_clear_error(out):
    attach(Toy(), out)
    StepHooks(active_calls().patches, context.Context())._hook_stage(SimpleNamespace(DenoisingStage=object))
    (gap,) = open_dump(out).gaps
    assert "has moved a hook point (DenoisingStage._predict_noise_with_cfg)" in gap and context.SUPPORTED in gap
