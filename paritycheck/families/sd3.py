"""Stable Diffusion 3 and 3.5. sglang reuses diffusers' blocks, so every name agrees."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from paritycheck.families.family import Family, Replay
from paritycheck.families.parts import (
    clip_config,
    clip_tokenizer,
    image_vae,
    random_dit,
    save_pipeline,
    t5_settings,
    t5_tokenizer,
)
from paritycheck.families.rows import plain_inputs


def _build(folder: Path, overrides: Mapping[str, Any]) -> None:
    from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
    from transformers import CLIPTextModelWithProjection, T5Config, T5EncoderModel

    dit = random_dit(
        SD3Transformer2DModel,
        overrides,
        sample_size=16,
        num_layers=4,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=96,
        caption_projection_dim=64,
        pooled_projection_dim=64,
        pos_embed_max_size=32,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
    )
    parts = {
        "transformer": dit,
        "vae": image_vae(scaling_factor=1.5305, shift_factor=0.0609),
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0),
        "text_encoder": CLIPTextModelWithProjection(clip_config()),
        "text_encoder_2": CLIPTextModelWithProjection(clip_config()),
        "text_encoder_3": T5EncoderModel(T5Config(**t5_settings(dit.config.joint_attention_dim))),
        "tokenizer": clip_tokenizer(),
        "tokenizer_2": clip_tokenizer(),
        "tokenizer_3": t5_tokenizer(),
    }
    save_pipeline(folder, "StableDiffusion3Pipeline", parts)


SD3 = Family(
    name="sd3",
    classes=("SD3Transformer2DModel",),
    policy={"latents": "default", "cond": "none", "timestep": "fp32"},
    recipe={"rollout": {"height": 128, "width": 128}},
    replay=Replay(
        pipelines=("StableDiffusion3Pipeline",),
        model_ids=("stable-diffusion-3.5-medium",),
        text_encoders=3,
        build=_build,
        inputs=partial(plain_inputs, cond=("encoder_hidden_states", "pooled_projections")),
    ),
)
