"""Faults of a trainer that hide behind the engine's other kernels."""

import sys


def gain_and_scale(model):
    """1% in the first block's feed-forward, and 5% in the scale of the second block's self-attention."""
    dit = model.get_base_model() if hasattr(model, "get_base_model") else model
    blocks = dit.blocks if hasattr(dit, "blocks") else dit.transformer_blocks
    feed_forward = next(getattr(blocks[0], name) for name in ("ffn", "ff", "img_mlp") if hasattr(blocks[0], name))
    feed_forward.net[2].register_forward_hook(lambda _, args, output: (output.float() * 1.01).to(output.dtype))

    attention = blocks[1].attn1 if hasattr(blocks[1], "attn1") else blocks[1].attn
    code = sys.modules[type(attention.processor).__module__]
    attend, inside = code.dispatch_attention_fn, []
    attention.register_forward_pre_hook(lambda *_: inside.append(True))
    attention.register_forward_hook(lambda *_: inside.clear())

    def scaled(query, *args, **kwargs):
        return attend(query, *args, **kwargs | ({"scale": 1.05 * query.shape[-1] ** -0.5} if inside else {}))

    code.dispatch_attention_fn = scaled
