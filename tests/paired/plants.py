"""Faults and rewards that the recipes of these tests name."""

import torch


def _nudge(model, path, rows=slice(None)):
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    with torch.no_grad():
        model.get_submodule(path).weight[rows] *= 2


def renamed_in_engine(dit):
    _nudge(dit, "blocks.1.ffn.fc_out")


def renamed_in_trainer(model):
    _nudge(model, "blocks.1.ffn.net.2")


def fused_in_engine(dit):
    path = "transformer_blocks.1.attn.to_added_qkv"
    third = len(dit.get_submodule(path).weight) // 3
    _nudge(dit, path, slice(third, 2 * third))


def fused_in_trainer(model):
    _nudge(model, "transformer_blocks.1.attn.add_k_proj")


def crash(model):
    raise RuntimeError("the planted crash")


def redness(frames, prompt):
    return frames[..., 0].mean()
