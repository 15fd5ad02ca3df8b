"""A trainer's precision logic: the input policy, autocast, and FSDP2's dtypes. See docs/recipes.md."""

from paritycheck.precision.policy import InputDtypePolicy, autocast
from paritycheck.precision.wrap import Unit, apply_fsdp2, wrap_plan

__all__ = ["InputDtypePolicy", "Unit", "apply_fsdp2", "autocast", "wrap_plan"]
