"""What paritycheck knows about a model family."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Row:
    """One sample at one step in one CFG branch, as the engine returned it. Tensors have a batch of one."""

    latent: Tensor
    timestep: Tensor
    step: int
    # The other keyword arguments of the engine's DiT.
    cond: Mapping[str, Any]
    # The picture's size in pixels.
    height: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The keyword arguments of diffusers' DiT, under the key of the input policy that casts them."""

    latents: Mapping[str, Tensor]
    timestep: Mapping[str, Tensor]
    cond: Mapping[str, Any]
    # Never cast: positions, sizes and the like.
    other: Mapping[str, Any] = field(default_factory=dict)


def plain_cfg(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    return negative + scale * (positive - negative)


@dataclass(frozen=True, kw_only=True)
class Replay:
    """How the paired run samples a family on the engine and runs it again in diffusers."""

    # The values of `_class_name` in model_index.json.
    pipelines: tuple[str, ...]
    # The name under which sglang knows the model: for a pipeline of one DiT, then of two.
    model_ids: tuple[str, ...]
    text_encoders: int
    # Write a small random pipeline to a folder. The mapping overrides the DiT's configuration.
    build: Callable[[Path, Mapping[str, Any]], None]
    # Batch rows for diffusers' DiT, before `input_scales` and the input policy apply.
    inputs: Callable[[Sequence[Row]], Inputs]
    guide: Callable[[Tensor, Tensor, float], Tensor] = plain_cfg
    # The engine's sampling arguments that take the guidance scale.
    guidance_arguments: tuple[str, ...] = ("guidance_scale",)
    # Called once in the engine's worker, before its first request.
    prepare_engine: Callable[[], None] | None = None


@dataclass(frozen=True, kw_only=True)
class Implementation:
    """How an engine's version of a DiT relates to diffusers', and what a trainer needs to match it."""

    # Defaults for the keys latents, cond and timestep; a missing key is "none".
    policy: Mapping[str, str] = field(default_factory=dict)
    # Whether the trainer runs the DiT under autocast in half precision.
    autocast: bool = True
    # (regex, replacement) for the engine's module paths, where sglang's own param_names_mapping has no entry.
    renames: tuple[tuple[str, str], ...] = ()
    # fnmatch patterns for sites or module paths that share a name but not a meaning between implementations.
    incomparable: tuple[str, ...] = ()
    # For an argument of the DiT, the engine's value divided by the trainer's.
    input_scales: Mapping[str, float] = field(default_factory=dict)
    # Change diffusers' DiT in place, so that it rounds where the engine's does.
    match_rounding: Callable[[Any], None] | None = None
    # For an fnmatch pattern of module paths, a sentence on what the engine computes differently there.
    differences: Mapping[str, str] = field(default_factory=dict)
    # Defaults of the family's recipes, shaped like a recipe file.
    recipe: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Family(Implementation):
    """The fields of Implementation describe sglang's DiT, and that of any engine which `engines` does not list."""

    name: str
    # Unqualified names of the DiT's classes, in diffusers and in the engine.
    classes: tuple[str, ...]
    # None for a family that is only compared, and has no built-in run.
    replay: Replay | None = None
    # By an engine's name, what takes the place of those fields on it. None where the family knows nothing of its DiT.
    engines: Mapping[str, Implementation | None] = field(default_factory=dict)

    def on(self, engine: str) -> Family | None:
        """The family as it is on this engine."""
        if engine not in self.engines:
            return self
        own = self.engines[engine]
        return None if own is None else replace(self, **vars(own), engines={})
