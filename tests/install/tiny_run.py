"""One side of a tiny run that knows nothing of paritycheck: `python tiny_run.py rollout|train [GAIN]`."""

import sys

import torch
from diffusers import SD3Transformer2DModel
from peft import LoraConfig, get_peft_model


def main(side, gain="1"):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "caption_projection_dim": 32}
    dit = SD3Transformer2DModel(8, num_layers=2, joint_attention_dim=16, pooled_projection_dim=16, **sizes)
    model = get_peft_model(dit.bfloat16(), LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False))
    dit.transformer_blocks[1].ff.register_forward_hook(lambda module, args, output: output * float(gain))
    shapes = {"hidden_states": (16, 8, 8), "encoder_hidden_states": (5, 16), "pooled_projections": (16,)}
    for timestep in (900.0, 300.0):
        inputs = {name: torch.randn(2, *shape).bfloat16() for name, shape in shapes.items()}
        with torch.set_grad_enabled(side == "train"), torch.autocast("cpu", torch.bfloat16):
            model(**inputs, timestep=torch.full((2,), timestep))


if __name__ == "__main__":
    main(*sys.argv[1:])
