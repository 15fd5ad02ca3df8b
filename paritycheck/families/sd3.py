"""Stable Diffusion 3 and 3.5. sglang reuses diffusers' blocks, so every name agrees."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from paritycheck.dump.engines import VLLM_OMNI
from paritycheck.families.family import Family, Implementation, Replay
from paritycheck.families.parts import (
    clip_config,
    clip_tokenizer,
    image_vae,
    random_dit,
    save_pipeline,
    t5_settings,
    t5_tokenizer,
)
from paritycheck.families.rounding import accumulate_lora, attend_text_first, replace_forward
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


def _match_omni(dit: Any) -> None:
    accumulate_lora(dit)
    for block in dit.transformer_blocks:
        replace_forward(block.attn, _attention)


def _attention(attn: Any, hidden_states: Any, encoder_hidden_states: Any) -> tuple[Any, Any]:
    def stream(tokens: Any, projections: tuple[Any, ...], norms: tuple[Any, ...]) -> list[Any]:
        heads = [projection(tokens).unflatten(2, (attn.heads, -1)) for projection in projections]
        # As in diffusers, a norm takes the heads before the tokens.
        return [norm(x.transpose(1, 2)).transpose(1, 2) if norm else x for norm, x in zip(norms, heads, strict=True)]

    image = stream(hidden_states, (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k, None))
    projections = attn.add_q_proj, attn.add_k_proj, attn.add_v_proj
    text = stream(encoder_hidden_states, projections, (attn.norm_added_q, attn.norm_added_k, None))
    return attend_text_first(attn, text, image)


_RECIPE = {"rollout": {"height": 128, "width": 128}}
_ON_OMNI = Implementation(
    # Its pipeline rounds the timestep to the DiT's dtype.
    policy={"latents": "default", "timestep": "default"},
    autocast=False,
    match_rounding=_match_omni,
    differences={
        "transformer_blocks.*.attn": "vLLM-Omni attends over [text, image] and diffusers over [image, text], "
        "so the sums over tokens run in another order."
    },
    recipe=_RECIPE,
)

SD3 = Family(
    name="sd3",
    classes=("SD3Transformer2DModel",),
    policy={"latents": "default", "cond": "none", "timestep": "fp32"},
    recipe=_RECIPE,
    engines={VLLM_OMNI: _ON_OMNI},
    replay=Replay(
        pipelines=("StableDiffusion3Pipeline",),
        model_ids=("stable-diffusion-3.5-medium",),
        text_encoders=3,
        build=_build,
        inputs=partial(plain_inputs, cond=("encoder_hidden_states", "pooled_projections")),
    ),
)
