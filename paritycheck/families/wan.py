"""Wan 2.1 and 2.2. Wan 2.2 has two DiTs, and changes to the second below timestep 875."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from paritycheck.dump.engines import VLLM_OMNI
from paritycheck.families.family import Family, Implementation, Replay
from paritycheck.families.parts import random_dit, save_pipeline, t5_settings, t5_tokenizer
from paritycheck.families.rounding import accumulate_lora, replace_forward
from paritycheck.families.rows import plain_inputs


def _build(folder: Path, overrides: Mapping[str, Any]) -> None:
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
    from transformers import UMT5Config, UMT5EncoderModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "ffn_dim": 64, "num_layers": 2}
    first, second = (random_dit(WanTransformer3DModel, overrides, **sizes) for _ in range(2))
    parts = {
        "transformer": first,
        "transformer_2": second,
        "vae": AutoencoderKLWan(base_dim=8, dim_mult=[1] * 4, num_res_blocks=1),
        "scheduler": UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        "text_encoder": UMT5EncoderModel(UMT5Config(**t5_settings(first.config.text_dim))),
        "tokenizer": t5_tokenizer(),
    }
    save_pipeline(folder, "WanPipeline", parts, boundary_ratio=0.875)


def _match_rounding(dit: Any) -> None:
    """The engine rounds a norm's output before it modulates it, rotates in half precision, and feeds norm2 in fp32."""
    for block in dit.blocks:
        replace_forward(block, _block)
    replace_forward(dit.condition_embedder, _embed)
    _match_ends(dit)


def _match_omni(dit: Any) -> None:
    for block in dit.blocks:
        replace_forward(block, _narrow_block)
    _match_ends(dit)
    accumulate_lora(dit)


def _match_ends(dit: Any) -> None:
    replace_forward(getattr(dit.patch_embedding, "base_layer", dit.patch_embedding), _patches)
    replace_forward(dit.norm_out, lambda norm, x: type(norm).forward(norm, x).to(dit.proj_out.weight.dtype))


def _patches(conv: Any, video: Any) -> Any:
    """The engine embeds patches with a matrix product, which now and then rounds unlike the convolution."""
    from torch.nn.functional import linear

    for dim, size in enumerate(conv.kernel_size, 2):
        video = video.unfold(dim, size, size)
    patches = video.movedim(1, 4).flatten(4).contiguous()
    tokens = linear(patches.flatten(1, 3), conv.weight.flatten(1), conv.bias)
    return tokens.transpose(1, 2).unflatten(2, patches.shape[1:4])


def _embed(embedder: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    # diffusers gives the time embedding the dtype of the cond, which the engine leaves in fp32.
    time, modulation, *cond = type(embedder).forward(embedder, *args, **kwargs)
    return time.to(modulation.dtype), modulation, *cond


def _modulation(block: Any, temb: Any) -> tuple[Any, ...]:
    # With a timestep for each token, temb has one more dimension.
    return (block.scale_shift_table + temb).reshape(len(temb), -1, *temb.shape[-2:]).unbind(2)


def _narrow_block(block: Any, hidden_states: Any, encoder_hidden_states: Any, temb: Any, rotary_emb: Any) -> Any:
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = _modulation(block, temb)
    tables = tuple(table.to(hidden_states.dtype) for table in rotary_emb)
    normed = block.norm1(hidden_states) * (1 + scale) + shift
    hidden_states = hidden_states + block.attn1(normed, None, None, tables) * gate
    hidden_states = hidden_states + block.attn2(block.norm2(hidden_states), encoder_hidden_states, None, None)
    return hidden_states + block.ffn(block.norm3(hidden_states) * (1 + ffn_scale) + ffn_shift) * ffn_gate


def _block(block: Any, hidden_states: Any, encoder_hidden_states: Any, temb: Any, rotary_emb: Any) -> Any:
    dtype = hidden_states.dtype
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = _modulation(block, temb.float())
    normed = (block.norm1(hidden_states) * (1 + scale) + shift).to(dtype)
    wide = hidden_states + block.attn1(normed, None, None, tuple(table.to(dtype) for table in rotary_emb)) * gate
    hidden_states = wide.to(dtype) + block.attn2(block.norm2(wide).to(dtype), encoder_hidden_states, None, None)
    normed = (block.norm3(hidden_states) * (1 + ffn_scale) + ffn_shift).to(dtype)
    return (hidden_states + block.ffn(normed) * ffn_gate).to(dtype)


_RECIPE = {
    # Not to_out.0: there sglang adds the bias after the adapter's update, and PEFT before it.
    # vLLM-Omni has no layer of that name.
    "lora": {"targets": ["to_q", "to_k", "to_v"]},
    # One trained step for each DiT.
    "rollout": {"frames": 5, "guidance_scale": 4.0, "negative_prompt": "blurry", "sde_steps": [3, 7]},
}
_STAYS_NARROW = (
    "vLLM-Omni keeps a block's norms, gates and sums in the forward dtype, and diffusers widens them to fp32."
)
_ON_OMNI = Implementation(
    policy={"latents": "default"},
    autocast=False,
    match_rounding=_match_omni,
    differences={
        "patch_embedding": "vLLM-Omni embeds patches with a matrix product, and diffusers with a convolution.",
        **dict.fromkeys(("blocks.?", "blocks.??", "blocks.*.norm?", "blocks.*.attn1", "norm_out"), _STAYS_NARROW),
    },
    recipe=_RECIPE,
)

WAN = Family(
    name="wan",
    classes=("WanTransformer3DModel",),
    policy={"latents": "default"},
    # The engine's norms include the scale and shift that follow them, and its DiT ignores the masks that it gets.
    incomparable=("blocks.*.norm1", "norm_out", "input.encoder_attention_mask", "input.encoder_hidden_states_mask"),
    match_rounding=_match_rounding,
    recipe={**_RECIPE, "train": {"gather": {"blocks.*.norm2": "fp32"}}},
    engines={VLLM_OMNI: _ON_OMNI},
    replay=Replay(
        pipelines=("WanPipeline",),
        model_ids=("Wan2.1-T2V-1.3B-Diffusers", "Wan2.2-T2V-A14B-Diffusers"),
        text_encoders=1,
        build=_build,
        inputs=partial(plain_inputs, cond=("encoder_hidden_states",)),
        guidance_arguments=("guidance_scale", "guidance_scale_2"),
    ),
)
