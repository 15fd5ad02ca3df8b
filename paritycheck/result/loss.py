"""The part of the result tree that follows a run past its DiT: the ratio, the step's direction and the updates."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RealRatio:
    """The ratio that the trainer's loss used, over the on-policy samples."""

    samples: int
    # Those for which the dumps predict it.
    judged: int
    # The mean and the largest |ratio - 1|, and the largest that the dumps allow.
    ratio_abs_minus_1: float
    largest: float
    allowed: float | None
    # The share outside the clip range.
    clipfrac: float
    # The loss's own bounds where they were found, and otherwise those of --clip-range.
    clip: tuple[float, float]
    own_clip: bool


@dataclass(frozen=True, kw_only=True)
class Direction:
    """The angle between what the trainer's log-prob measures and the noise that the rollout drew."""

    samples: int
    largest_sine: float
    # The trainer's, where it has two CFG branches.
    guidance_scale: float | None


@dataclass(frozen=True, kw_only=True)
class UpdateSize:
    # From 1.
    update: int
    # Over all shards, as the optimizer got it. None if an element is not finite.
    gradient_norm: float | None
    # It is larger where the clip bit. None where the gradient was not followed that far.
    norm_before_clipping: float | None = None
    # Of the sampled elements with a gradient, the share that changed in the optimizer's weights. None if none had one.
    changed: float | None
    # The same share, in each half-precision dtype in which the forward or the engine sees the weights.
    changed_in: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Loss:
    ratio: RealRatio | None = None
    direction: Direction | None = None
    # Of the trainer, or of the left run.
    updates: tuple[UpdateSize, ...] = ()
    # Between two runs, the updates whose gradients were compared.
    compared_updates: int = 0
    # The checks that did not apply, and why.
    remarks: tuple[str, ...] = ()
