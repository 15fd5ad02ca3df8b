"""Faults in vLLM-Omni's worker. A test turns one on by writing its name into the file that OMNI_FAULT names."""

import os
from pathlib import Path

import torch


def _on(name):
    path = Path(os.environ["OMNI_FAULT"])
    return path.exists() and path.read_text() == name


def install(dit):
    from vllm_omni.diffusion.lora.manager import DiffusionLoRAManager

    activate, lookup, first = DiffusionLoRAManager.set_active_adapter, DiffusionLoRAManager._get_lora_weights, []

    def set_active_adapter(manager, request, scale=1.0):
        # The engine caches an adapter by its number, so a sync that reuses the number changes nothing.
        first[:] = (first or [request]) if _on("stale") else []
        activate(manager, first[0] if first else request, scale)

    def get_lora_weights(manager, model, name):
        if _on("no-key-adapter"):
            model.loras.pop("transformer.transformer_blocks.1.attn.to_k", None)
        return lookup(manager, model, name)

    DiffusionLoRAManager.set_active_adapter = set_active_adapter
    DiffusionLoRAManager._get_lora_weights = get_lora_weights


def _double(model, path, name="weight"):
    with torch.no_grad():
        getattr(model.get_base_model().get_submodule(path), name).mul_(2)


def head_norm(model):
    _double(model, "transformer_blocks.1.attn.norm_added_k")


def fused_part(model):
    _double(model, "transformer_blocks.1.attn.add_k_proj")


def renamed_layer(model):
    _double(model, "blocks.1.ffn.net.2")


def moved_table(model):
    _double(model, "", "scale_shift_table")
