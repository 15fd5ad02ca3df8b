"""The dtypes in which inputs enter the DiT, and the autocast around it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paritycheck.errors import InputError
from paritycheck.families.registry import family_named
from paritycheck.precision.dtypes import TORCH_NAMES, torch_dtype
from paritycheck.textfiles import unknown_key

if TYPE_CHECKING:
    import torch

_KEYS = ("latents", "cond", "timestep")
_VALUES = ("none", "default", *TORCH_NAMES)


@dataclass(frozen=True, kw_only=True)
class InputDtypePolicy:
    """For each kind of input: "fp32", "bf16", "fp16", "default" (the forward dtype), or "none" or None (no cast)."""

    latents: str | None = "none"
    cond: str | None = "none"
    timestep: str | None = "none"

    def __post_init__(self) -> None:
        for key in _KEYS:
            value = getattr(self, key)
            if value is None:
                object.__setattr__(self, key, "none")
            elif value not in _VALUES:
                raise InputError(f"The input policy's {key} is {value!r}. Choose one of {', '.join(_VALUES)}.")

    @classmethod
    def from_mapping(cls, values: Mapping[str, str | None]) -> InputDtypePolicy:
        for key in values:
            if key not in _KEYS:
                raise unknown_key("The input policy", key, _KEYS)
        return cls(**values)

    @classmethod
    def for_family(cls, name: str, **overrides: str | None) -> InputDtypePolicy:
        return cls.from_mapping({**family_named(name).policy, **overrides})

    def apply(self, *, latents: Any, cond: Any, timestep: Any, dtype: str | torch.dtype) -> tuple[Any, Any, Any]:
        """Return latents, cond and timestep as the DiT should get them. Call it once, after scaling the timestep.

        Each is a tensor or a mapping of names to values. Only floating tensors are cast, and only at the top level.
        """
        forward = torch_dtype(dtype)
        return (
            _cast(latents, self.latents, forward),
            _cast(cond, self.cond, forward),
            _cast(timestep, self.timestep, forward),
        )


def _cast(value: Any, rule: str | None, forward: torch.dtype) -> Any:
    import torch

    if rule in (None, "none"):
        return value
    target = forward if rule == "default" else torch_dtype(str(rule))

    def cast(item: Any) -> Any:
        return item.to(target) if isinstance(item, torch.Tensor) and item.is_floating_point() else item

    return {name: cast(item) for name, item in value.items()} if isinstance(value, Mapping) else cast(value)


def autocast(device: str | torch.device, dtype: str | torch.dtype, *, enabled: bool = True) -> torch.autocast:
    """The context for the DiT's forward. It is off for fp32, and when off it also lifts an enclosing autocast."""
    import torch

    forward = torch_dtype(dtype)
    on = enabled and forward != torch.float32
    return torch.autocast(torch.device(device).type, dtype=forward if on else None, enabled=on)
