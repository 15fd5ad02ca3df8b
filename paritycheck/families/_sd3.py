"""Stable Diffusion 3 and 3.5. sglang reuses diffusers' blocks, so every name agrees."""

from paritycheck.families._family import Family

SD3 = Family(
    name="sd3",
    classes=("SD3Transformer2DModel",),
    policy={"latents": "default", "cond": "none", "timestep": "fp32"},
)
