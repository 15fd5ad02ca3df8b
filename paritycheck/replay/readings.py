"""What a replay finds at each point, and the limits that rounding keeps to.

Errors are in units of u, the unit roundoff, and relative to the size of the values around them. One rounding gives a
root mean square (RMS) error of about 0.42.
"""

from dataclasses import dataclass
from typing import Literal

# An error of two roundings is always allowed, whatever the trainer's own is.
FLOOR = 0.6
# How many times its yardstick an error may be: over a whole tensor, and in its worst token, channel or element.
OVERALL_LIMIT, LOCAL_LIMIT = 2.0, 3.0
# The slope that is allowed however many elements show it, and the standard errors that are allowed on top.
BIAS_FLOOR, STANDARD_ERRORS = 0.15, 6.0
# A factor that a whole token or channel shares, such as a norm's, may itself have been rounded two or three times.
SHARED_FACTOR = 1.25
# The share of the drift in unforced tokens that may show as a slope, since they drift alike.
DRIFT_SLOPE = 0.25
# The share of a drift that all elements may have in common, as when they pass through one rounded gate.
SHARED_DRIFT = 0.5
# How a tensor depends on tokens that were never forced: not at all, by way of attention, or as their own result.
Drift = Literal["none", "mixed", "own"]

Test = Literal["size", "bias", "token", "channel", "element", "norm", "finite", "integer"]


@dataclass(frozen=True, kw_only=True)
class Excess:
    """An error that rounding cannot make."""

    test: Test
    # 0 for the left side, 1 for the right.
    side: int
    # As a share of the values.
    size: float = 0.0
    # The share by which the side's values are too large, where that is significant.
    gain: float | None = None
    # Over the other side's error.
    ratio: float = 0.0
    # Which token, channel or element.
    index: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sizes:
    # Each side's RMS error, as a share of the values.
    errors: tuple[float, float] = (0.0, 0.0)
    # The smallest error in scale that would have been a fault.
    smallest: float = 0.0
    # The same for one token's scale, where only its norm was kept.
    smallest_in_a_token: float = 0.0
    # The highest share of a limit that any test reached.
    reach: float = 0.0
    excess: Excess | None = None
    # Neither side computes what the rebuilt model does, and they do not depart from it alike.
    unlike_the_model: bool = False


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """A linear layer whose error on the right side is that of quantized operands."""

    # Such as "fp8 weights and fp8 activations".
    scheme: str
    # As a share of the values.
    size: float
    of_weights: bool


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One point of one row."""

    site: str
    # The module whose own arithmetic made the tensor; empty for the DiT itself.
    owner: str
    # The class of that module.
    kind: str
    sizes: Sizes
    # The modules that ran since the point before, whose tensors one side lacks.
    unseen: tuple[str, ...] = ()
    # The module whose input came through unchanged, where that explains the excess.
    skipped: str | None = None
    # An argument of a few elements, such as a timestep, that one side rounded: its site and each side's value.
    rounded_scalar: tuple[str, float, float] | None = None
    quantized: Quantized | None = None
    # An earlier fault, in tokens that were not kept, may be all that the excess shows.
    knock_on: bool = False
    # For a row that was judged by its sketches alone, its step.
    step: int | None = None
