"""LTX-2. Its DiT denoises video and audio together, and the engine runs both CFG branches in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paritycheck.dump.engines import VLLM_OMNI
from paritycheck.families.family import Family, Inputs, Replay, Row, plain_cfg
from paritycheck.families.parts import LETTERS, WORD_START, random_dit, save_pipeline
from paritycheck.families.rounding import replace_forward
from paritycheck.families.rows import batch, cond_of

if TYPE_CHECKING:
    from torch import Tensor

_TEXT_WIDTH = 32
_COND = ("encoder_hidden_states", "audio_encoder_hidden_states")
_MASKS = ("encoder_attention_mask", "audio_encoder_attention_mask")


def _text_parts() -> dict[str, Any]:
    from diffusers.pipelines.ltx2 import LTX2TextConnectors
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration, GemmaTokenizer

    shared = {"hidden_size": _TEXT_WIDTH, "intermediate_size": 64, "num_attention_heads": 2}
    gemma = Gemma3Config(
        text_config={
            **shared,
            "vocab_size": 64,
            "num_hidden_layers": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 1024,
            "max_position_embeddings": 2048,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        vision_config={**shared, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=61,
        eoi_token_index=62,
        image_token_index=63,
    )
    connector = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "num_learnable_registers": 4}
    connectors = LTX2TextConnectors(
        caption_channels=_TEXT_WIDTH,
        text_proj_in_factor=3,
        connector_rope_base_seq_len=4096,
        rope_theta=10000.0,
        rope_double_precision=True,
        causal_temporal_positioning=False,
        rope_type="split",
        **{f"{stream}_connector_{key}": value for stream in ("video", "audio") for key, value in connector.items()},
    )
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", WORD_START, *LETTERS]
    tokenizer = GemmaTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    return {"text_encoder": Gemma3ForConditionalGeneration(gemma), "tokenizer": tokenizer, "connectors": connectors}


def _build(folder: Path, overrides: Mapping[str, Any]) -> None:
    import diffusers
    from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder
    from safetensors.torch import load_file, save_file

    parts = {
        "transformer": random_dit(
            diffusers.LTX2VideoTransformer3DModel,
            overrides,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=32,
            cross_attention_dim=64,
            audio_num_attention_heads=2,
            audio_attention_head_dim=16,
            audio_cross_attention_dim=32,
            caption_channels=_TEXT_WIDTH,
            rope_type="split",
        ),
        "vae": diffusers.AutoencoderKLLTX2Video(
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            decoder_causal=False,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(base_channels=128, ch_mult=(1, 1, 1), num_res_blocks=1),
        "vocoder": LTX2Vocoder(hidden_channels=32, resnet_kernel_sizes=[3], resnet_dilations=[[1, 3, 5]]),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1
        ),
        **_text_parts(),
    }
    save_pipeline(folder, "LTX2Pipeline", parts)
    # sglang's Gemma loader expects the vision tower's keys as transformers 4 wrote them.
    path = folder / "text_encoder" / "model.safetensors"
    old, new = "vision_tower.vision_model.", "vision_tower."
    weights = {key.replace(old, new).replace(new, old): value.clone() for key, value in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})


def _return_audio() -> None:
    """The engine's rollout data lacks the audio latents and the audio cond, without which no call can be repeated."""
    from sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.ltx_2.denoising import (
        LTX2DenoisingStage,
    )

    run_step = LTX2DenoisingStage._run_denoising_step

    @wraps(run_step)
    def keep_audio(stage: Any, ctx: Any, step: Any, batch: Any, server_args: Any) -> None:
        sizes = {"num_frames": ctx.latent_num_frames_for_model, "height": ctx.latent_height, "width": ctx.latent_width}
        branches = [(ctx.pos_cond_kwargs, batch.audio_prompt_embeds)]
        if ctx.neg_cond_kwargs:
            branches.append((ctx.neg_cond_kwargs, batch.negative_audio_prompt_embeds))
        # The rollout data takes these dicts as they stand when the loop ends.
        for cond, text in branches:
            cond.setdefault("audio_latents", []).append(ctx.audio_latents.clone())
            cond.update(audio_encoder_hidden_states=text[0], sizes={**sizes, "fps": batch.fps})
        run_step(stage, ctx, step, batch, server_args)

    LTX2DenoisingStage._run_denoising_step = keep_audio


def _inputs(rows: Sequence[Row]) -> Inputs:
    audio = batch([row.cond["audio_latents"][row.step] for row in rows])
    timestep = batch([row.timestep for row in rows])
    mask = batch([cond_of(row, "encoder_attention_mask") for row in rows])
    return Inputs(
        latents={"hidden_states": batch([row.latent for row in rows]), "audio_hidden_states": audio},
        timestep={"timestep": timestep, "audio_timestep": timestep},
        cond={name: batch([cond_of(row, name) for row in rows]) for name in _COND},
        other={**dict.fromkeys(_MASKS, mask), **rows[0].cond["sizes"], "audio_num_frames": audio.shape[1]},
    )


def _guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    return plain_cfg(positive.float(), negative.float(), scale)


def _match_rounding(dit: Any) -> None:
    """The engine keeps its RoPE tables in the forward dtype and rotates in it; diffusers does both in fp32."""
    from diffusers.models.transformers import transformer_ltx2

    def tables(rope: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return tuple(table.to(dit.proj_in.weight.dtype) for table in type(rope).forward(rope, *args, **kwargs))

    for rope in (dit.rope, dit.audio_rope, dit.cross_attn_rope, dit.cross_attn_audio_rope):
        replace_forward(rope, tables)
    # The attention processor looks this name up in its module. With fp32 tables the result is still diffusers'.
    transformer_ltx2.apply_split_rotary_emb = _rotate_halves


def _rotate_halves(x: Tensor, tables: tuple[Tensor, Tensor]) -> Tensor:
    import torch

    cos, sin = (table.transpose(1, 2) for table in tables)
    first, second = x.unflatten(-1, (cos.shape[2], -1)).to(cos.dtype).chunk(2, dim=-1)
    halves = (first * cos).addcmul_(-sin, second), (second * cos).addcmul_(sin, first)
    return torch.cat(halves, dim=-1).flatten(2).to(x.dtype)


LTX2 = Family(
    name="ltx2",
    classes=("LTX2VideoTransformer3DModel",),
    policy={"latents": "default", "cond": "default", "timestep": "none"},
    match_rounding=_match_rounding,
    recipe={
        # Not to_out.0: there the engine adds the bias after the adapter's update, and PEFT before it.
        "lora": {"targets": ["to_q", "to_k", "to_v"]},
        "rollout": {"frames": 9, "guidance_scale": 4.0, "negative_prompt": "blurry"},
        "train": {"cfg": "joint"},
    },
    engines={VLLM_OMNI: None},
    replay=Replay(
        pipelines=("LTX2Pipeline",),
        model_ids=("LTX-2",),
        text_encoders=1,
        build=_build,
        inputs=_inputs,
        guide=_guide,
        prepare_engine=_return_audio,
    ),
)
