"""Parts that the small random pipelines share."""

import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

LETTERS = list(string.ascii_lowercase + string.digits + ".,!?")
WORD_START = "\u2581"
_CLIP_TOKENS = [*LETTERS, *(f"{letter}</w>" for letter in LETTERS), "<|startoftext|>", "<|endoftext|>"]


def clip_tokenizer() -> Any:
    from transformers import CLIPTokenizer

    return CLIPTokenizer(vocab={token: i for i, token in enumerate(_CLIP_TOKENS)}, merges=[], model_max_length=77)


def clip_config() -> Any:
    from transformers import CLIPTextConfig

    end = len(_CLIP_TOKENS) - 1
    return CLIPTextConfig(
        vocab_size=len(_CLIP_TOKENS),
        hidden_size=32,
        intermediate_size=64,
        projection_dim=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=end - 1,
        eos_token_id=end,
        pad_token_id=end,
    )


def t5_tokenizer() -> Any:
    from transformers import T5Tokenizer

    special = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), (WORD_START, -2.0)]
    return T5Tokenizer(vocab=special + [(letter, -3.0) for letter in LETTERS], extra_ids=0, model_max_length=512)


def t5_settings(width: int) -> dict[str, Any]:
    sizes = {"vocab_size": 64, "d_model": width, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    return {**sizes, "feed_forward_proj": "gated-gelu", "dropout_rate": 0.0}


def image_vae(scaling_factor: float, shift_factor: float) -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        latent_channels=16,
        block_out_channels=(8,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
        sample_size=128,
        scaling_factor=scaling_factor,
        shift_factor=shift_factor,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def random_dit(cls: Any, overrides: Mapping[str, Any], **config: Any) -> Any:
    """A DiT with no constant parameter: ones and zeros survive any cast and any order of rounding."""
    import torch

    dit = cls(**{**config, **overrides})
    with torch.no_grad():
        for parameter in dit.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return dit


def save_pipeline(folder: Path, pipeline: str, parts: Mapping[str, Any], **settings: Any) -> None:
    import diffusers

    index = {"_class_name": pipeline, "_diffusers_version": diffusers.__version__, **settings}
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        package = type(part).__module__.split(".")
        # A class that lives beside one pipeline is listed under that pipeline's package.
        index[name] = [package[2] if package[:2] == ["diffusers", "pipelines"] else package[0], type(part).__name__]
    (folder / "model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
