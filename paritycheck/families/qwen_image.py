"""Qwen-Image. Its prompts differ in length, and its CFG keeps the norm of the positive branch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paritycheck.dump.engines import VLLM_OMNI
from paritycheck.families.family import Family, Implementation, Inputs, Replay, Row, plain_cfg
from paritycheck.families.parts import random_dit, save_pipeline
from paritycheck.families.rounding import accumulate_lora, attend_text_first, replace_forward
from paritycheck.families.rows import batch, cond_of, plain_inputs

if TYPE_CHECKING:
    from torch import Tensor


def _text_encoder(width: int) -> Any:
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    text = {
        "vocab_size": 320,
        "hidden_size": width,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": width // 16,
        "num_key_value_heads": width // 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]},
        "bos_token_id": 256,
        "eos_token_id": 258,
        "pad_token_id": 256,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "fullatt_block_indexes": [0]}
    config = Qwen2_5_VLConfig(
        text_config=text,
        vision_config={**vision, "out_hidden_size": width},
        image_token_id=300,
        video_token_id=301,
        vision_start_token_id=302,
        vision_end_token_id=303,
    )
    return Qwen2_5_VLForConditionalGeneration(config)


def _build(folder: Path, overrides: Mapping[str, Any]) -> None:
    from diffusers import AutoencoderKLQwenImage, FlowMatchEulerDiscreteScheduler, QwenImageTransformer2DModel
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    dit = random_dit(
        QwenImageTransformer2DModel,
        overrides,
        num_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    markers = ["<|im_start|>", "<|im_end|>"]
    vocabulary = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>", *markers])}
    parts = {
        "transformer": dit,
        "vae": AutoencoderKLQwenImage(base_dim=8, dim_mult=[1] * 4, num_res_blocks=1),
        "scheduler": FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
        "text_encoder": _text_encoder(dit.config.joint_attention_dim),
        "tokenizer": Qwen2Tokenizer(vocab=vocabulary, merges=[], additional_special_tokens=markers),
    }
    save_pipeline(folder, "QwenImagePipeline", parts)


def _inputs(rows: Sequence[Row]) -> Inputs:
    import torch

    inputs = plain_inputs(rows, ("encoder_hidden_states",))
    masks = [_mask(row) for row in rows]
    # A mask changes the attention kernel, so, like the engine, pass one only where something is padded.
    mask = batch([mask.to(torch.bool) for mask in masks])
    other = {
        "img_shapes": [shapes for row in rows for shapes in row.cond["img_shapes"]],
        "encoder_hidden_states_mask": None if mask.all() else mask,
    }
    return replace(inputs, other=other)


def _mask(row: Row) -> Tensor:
    if row.cond.get("encoder_hidden_states_mask") is not None:
        return cond_of(row, "encoder_hidden_states_mask")
    text = cond_of(row, "encoder_hidden_states")
    return text.new_ones(text.shape[:2])


def _guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    guided = plain_cfg(positive, negative, scale)
    return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True).clamp_min(1e-12))


def _match_rounding(dit: Any) -> None:
    """The engine's norms work in fp32 and round once. diffusers' RMSNorm rounds before its weight too."""
    from diffusers.models.normalization import RMSNorm

    for module in dit.modules():
        if isinstance(module, RMSNorm):
            replace_forward(module, _rms_norm)
    for block in dit.transformer_blocks:
        for norm in (block.img_norm1, block.img_norm2, block.txt_norm1, block.txt_norm2):
            replace_forward(norm, lambda norm, x: type(norm).forward(norm, x.float()).to(x.dtype))


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    wide = hidden_states.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight).to(hidden_states.dtype)


def _match_omni(dit: Any) -> None:
    _match_rounding(dit)
    accumulate_lora(dit)
    for block in dit.transformer_blocks:
        replace_forward(block.attn, _attention)


def _attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    encoder_hidden_states_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from torch.nn.functional import pad

    def stream(tokens: Tensor, projections: tuple[Any, ...], norms: tuple[Any, Any], turns: Tensor) -> list[Tensor]:
        query, key, value = (projection(tokens).unflatten(2, (attn.heads, -1)) for projection in projections)
        return [_rotate(norms[0](query), turns), _rotate(norms[1](key), turns), value]

    image = stream(hidden_states, (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k), image_rotary_emb[0])
    projections = attn.add_q_proj, attn.add_k_proj, attn.add_v_proj
    text = stream(encoder_hidden_states, projections, (attn.norm_added_q, attn.norm_added_k), image_rotary_emb[1])
    # Releases of diffusers pass either the text's mask or the joint one.
    if encoder_hidden_states_mask is not None:
        attention_mask = pad(encoder_hidden_states_mask.bool(), (0, hidden_states.shape[1]), value=True)[:, None, None]
    return attend_text_first(attn, text, image, attention_mask)


def _rotate(heads: Tensor, turns: Tensor) -> Tensor:
    from torch import stack

    cos, sin = (part.to(heads.dtype)[:, None] for part in (turns.real, turns.imag))
    real, imaginary = heads.unflatten(-1, (-1, 2)).unbind(-1)
    return stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(-2)


_RECIPE = {
    # Not to_out.0 or to_add_out: there sglang adds the bias after the adapter's update, and PEFT before it.
    # vLLM-Omni has no layer called to_out.0.
    "lora": {"targets": ["to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"]},
    "rollout": {"negative_prompt": " ", "guidance_scale": 4.0},
}
_ON_OMNI = Implementation(
    policy={"latents": "default"},
    autocast=False,
    match_rounding=_match_omni,
    differences={
        "*.attn.norm_*": "vLLM-Omni's RMSNorm rounds once, and diffusers' also before its weight.",
        "txt_norm": "vLLM-Omni's RMSNorm rounds once, and diffusers' also before its weight.",
        "*.attn": "vLLM-Omni rotates q and k in the forward dtype, and diffusers in fp32.",
    },
    recipe=_RECIPE,
)

QWEN_IMAGE = Family(
    name="qwen-image",
    classes=("QwenImageTransformer2DModel",),
    policy={"latents": "default"},
    autocast=False,
    # The engine's norms include the scale and shift that follow them.
    incomparable=("*.img_norm1", "*.txt_norm1"),
    input_scales={"timestep": 1000.0},
    match_rounding=_match_rounding,
    recipe=_RECIPE,
    engines={VLLM_OMNI: _ON_OMNI},
    replay=Replay(
        pipelines=("QwenImagePipeline",),
        model_ids=("Qwen-Image",),
        text_encoders=1,
        build=_build,
        inputs=_inputs,
        guide=_guide,
    ),
)
