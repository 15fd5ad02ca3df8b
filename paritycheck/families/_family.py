"""What paritycheck knows about a model family."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    # Unqualified names of the DiT's classes, in diffusers and in the engine.
    classes: tuple[str, ...]
    # Defaults for the keys latents, cond and timestep; a missing key is "none".
    policy: Mapping[str, str] = field(default_factory=dict)
    # (regex, replacement) for the engine's module paths, where sglang's own param_names_mapping has no entry.
    renames: tuple[tuple[str, str], ...] = ()
    # fnmatch patterns for sites or module paths that share a name but not a meaning between implementations.
    incomparable: tuple[str, ...] = ()
    # For an argument of the DiT, the engine's value divided by the trainer's.
    input_scales: Mapping[str, float] = field(default_factory=dict)
