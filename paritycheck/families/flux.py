"""Flux.1. The names agree; the engine takes its timestep and guidance from 0 to 1000, and diffusers from 0 to 1."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paritycheck.dump.engines import VLLM_OMNI
from paritycheck.families.family import Family, Inputs, Replay, Row
from paritycheck.families.parts import (
    clip_config,
    clip_tokenizer,
    image_vae,
    random_dit,
    save_pipeline,
    t5_settings,
    t5_tokenizer,
)
from paritycheck.families.rounding import replace_forward
from paritycheck.families.rows import batch, plain_inputs

# The VAE shrinks by 8, and a token is 2 by 2 latents.
_PIXELS_A_TOKEN = 16


def _build(folder: Path, overrides: Mapping[str, Any]) -> None:
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
    from transformers import CLIPTextModel, T5Config, T5EncoderModel

    dit = random_dit(
        FluxTransformer2DModel,
        overrides,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
        guidance_embeds=True,
    )
    parts = {
        "transformer": dit,
        "vae": image_vae(scaling_factor=0.3611, shift_factor=0.1159),
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        "text_encoder": CLIPTextModel(clip_config()),
        "text_encoder_2": T5EncoderModel(T5Config(**t5_settings(dit.config.joint_attention_dim))),
        "tokenizer": clip_tokenizer(),
        "tokenizer_2": t5_tokenizer(),
    }
    save_pipeline(folder, "FluxPipeline", parts)


def _inputs(rows: Sequence[Row]) -> Inputs:
    import torch

    inputs, first = plain_inputs(rows, ("encoder_hidden_states", "pooled_projections")), rows[0]
    sizes = (1, first.height // _PIXELS_A_TOKEN, first.width // _PIXELS_A_TOKEN)
    other = {
        "img_ids": torch.cartesian_prod(*map(torch.arange, sizes)).to(first.latent.device, torch.float32),
        "txt_ids": torch.zeros(inputs.cond["encoder_hidden_states"].shape[1], 3, device=first.latent.device),
    }
    if first.cond["guidance"] is not None:
        other["guidance"] = batch([row.cond["guidance"] for row in rows])
    return replace(inputs, other=other)


def _match_rounding(dit: Any) -> None:
    """diffusers rounds the timestep to the latents' dtype before it embeds it; the engine embeds it as given."""
    replace_forward(dit, _keep_timestep)
    replace_forward(dit.time_text_embed, _embed_kept_timestep)


def _keep_timestep(dit: Any, *args: Any, timestep: Any, **kwargs: Any) -> Any:
    dit.time_text_embed.kept_timestep = timestep * 1000
    return type(dit).forward(dit, *args, timestep=timestep, **kwargs)


def _embed_kept_timestep(embed: Any, timestep: Any, *args: Any) -> Any:
    return type(embed).forward(embed, embed.kept_timestep, *args)


FLUX = Family(
    name="flux",
    classes=("FluxTransformer2DModel",),
    policy={"latents": "default"},
    autocast=False,
    input_scales={"timestep": 1000.0, "guidance": 1000.0},
    match_rounding=_match_rounding,
    recipe={"rollout": {"negative_prompt": "blurry", "guidance_scale": 3.5}},
    engines={VLLM_OMNI: None},
    replay=Replay(
        pipelines=("FluxPipeline",), model_ids=("FLUX.1-dev",), text_encoders=2, build=_build, inputs=_inputs
    ),
)
