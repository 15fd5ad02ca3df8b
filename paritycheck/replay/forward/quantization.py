"""Find the quantization of a linear layer's operands that reproduces a side's error.

An error of the right size proves nothing, since a fault can have any size. The scheme must give the error itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from paritycheck.measure.modules.weights import differing
from paritycheck.replay.forward.kept import Kept
from paritycheck.replay.forward.lanes import Lane
from paritycheck.replay.readings import Quantized, Sizes
from paritycheck.replay.script import Script

_LARGEST = {"fp8": 448.0, "fp8 e5m2": 57344.0, "int8": 127.0}
_FLOATS = {"fp8": torch.float8_e4m3fn, "fp8 e5m2": torch.float8_e5m2}
_BLOCK = 128
# The elements that share a scale, as (rows, columns). None stands for all of them.
_GRAINS = {"tensor": (None, None), "row": (1, None), "group": (1, _BLOCK), "block": (_BLOCK, _BLOCK)}
# What a scheme may leave unexplained, as a share of its own error. A fault that large or larger is never taken for it.
_LEFT_OVER = 0.6
# Among fewer outputs than this, one of the many schemes could fit by chance.
_FEWEST = 48
# The fit uses this many tokens at most.
_TOKENS = 16


@dataclass(frozen=True)
class Quantizer:
    format: str
    grain: str
    # A scale that was calibrated, or taken over rows that the replay does not have.
    scale: float | None = None

    def __call__(self, values: Tensor) -> Tensor:
        matrix = values.reshape(-1, values.shape[-1]).float()
        scale = self._scales(matrix) if self.scale is None else self.scale
        return _rounded(matrix, scale, self.format).reshape(values.shape).to(values.dtype)

    def _scales(self, matrix: Tensor) -> Tensor:
        height, width = (
            min(size or whole, whole) for size, whole in zip(_GRAINS[self.grain], matrix.shape, strict=True)
        )
        padded = F.pad(matrix.abs(), (0, -matrix.shape[1] % width, 0, -len(matrix) % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        largest = blocks.amax((1, 3), keepdim=True).clamp(min=1e-30).expand_as(blocks).reshape(padded.shape)
        return largest[: len(matrix), : matrix.shape[1]] / _LARGEST[self.format]


def _rounded(values: Tensor, scale: Tensor | float, format: str) -> Tensor:
    steps = (values / scale).clamp_(-_LARGEST[format], _LARGEST[format])
    return (steps.to(_FLOATS[format]).float() if format in _FLOATS else steps.round_()).mul_(scale)


@dataclass(frozen=True)
class Scheme:
    weights: Quantizer | None = None
    activations: Quantizer | None = None

    @property
    def words(self) -> str:
        parts = (("weights", self.weights), ("activations", self.activations))
        return " and ".join(f"{one.format} {what}" for what, one in parts if one)

    def error(self, given: Tensor, weight: Tensor) -> Tensor:
        """What quantizing adds to the layer's output."""
        weight = weight.to(given.dtype)
        quantized = self.activations(given) if self.activations else given
        return F.linear(quantized, self.weights(weight) if self.weights else weight) - F.linear(given, weight)


def _weight_quantizers() -> Iterator[Quantizer]:
    for format in _LARGEST:
        yield from (Quantizer(format, grain) for grain in _GRAINS)
        if format in _FLOATS:
            yield Quantizer(format, "tensor", 1.0)


def scheme_of_weights(exact: Tensor, quantized: Tensor) -> Scheme | None:
    """For a side that holds its weights widened again."""
    for quantizer in _weight_quantizers():
        made = quantizer(exact)
        if (quantized - made).norm() < _LEFT_OVER * (made - exact).norm():
            return Scheme(quantizer)
    return None


def scheme_of(error: Tensor, given: Tensor, largest: float, weight: Tensor, likely: Scheme | None) -> Scheme | None:
    """`error` is a side's at the tokens `given`, and `largest` the greatest magnitude in the layer's whole input."""
    picked = torch.linspace(0, len(given) - 1, min(len(given), _TOKENS), device=given.device).long()
    error, given, weight = error[picked].float(), given[picked].float(), weight.float()
    if error.numel() < _FEWEST or not bool(error.isfinite().all() and given.isfinite().all()):
        return None
    # A few large channels must not decide.
    exact = F.linear(given, weight)
    scale = exact.square().mean(0).sqrt()
    scale = scale.clamp(min=float(scale.median()) or 1.0)

    def left_over(scheme: Scheme) -> float:
        return float(((error - scheme.error(given, weight)) / scale).norm())

    def share(scheme: Scheme) -> float:
        return left_over(scheme) / (float((scheme.error(given, weight) / scale).norm()) or 1e-30)

    # The layers of one model nearly always share a scheme.
    if likely and share(likely) < _LEFT_OVER / 2:
        return likely
    best = min([Scheme(), *map(Scheme, _weight_quantizers())], key=left_over)
    held = best.weights(weight) if best.weights else weight
    target = error + exact
    options = [Quantizer(format, grain) for format in _LARGEST for grain in ("row", "group")]
    options += [Quantizer(format, "tensor", 1.0) for format in _FLOATS]
    options += [_one_scale(format, given, largest, held, target, scale) for format in _LARGEST]
    best = min([best, *(replace(best, activations=one) for one in options)], key=left_over)
    return best if share(best) < _LEFT_OVER else None


def _one_scale(format: str, given: Tensor, largest: float, weight: Tensor, target: Tensor, scale: Tensor) -> Quantizer:
    """One scale for a whole batch, which may be up to twice this row's. A float's errors repeat with each doubling."""
    best = (largest or 1.0) / _LARGEST[format] * 2**0.48
    for octaves, count in ((0.52, 129), (0.01, 17)):
        scales = best * torch.linspace(-octaves, octaves, count, device=given.device).exp2()
        misses = (F.linear(_rounded(given, scales[:, None, None], format), weight) - target) / scale
        best = float(scales[misses.flatten(1).norm(dim=1).argmin()])
    return Quantizer(format, "tensor", best)


@dataclass(frozen=True)
class Explained:
    found: Quantized
    # The lanes' outputs, with the right side's and the plain one quantized alike.
    computed: list[Tensor]

    def allowed_for(self, sizes: Sizes) -> Sizes:
        """A fitted scale is not quite the side's, so a few operands round the other way. That makes no slope."""
        excess = sizes.excess
        if excess and excess.test == "size" and excess.gain is None and excess.size < self.found.size:
            return replace(sizes, excess=None, reach=0.0, smallest=max(sizes.smallest, self.found.size))
        return sizes


class Quantizing:
    """The right side's linear layers in one replay."""

    def __init__(self, script: Script, lanes: Sequence[Lane]) -> None:
        self._script, self._lanes = script, lanes
        self._last: Scheme | None = None

    def explain(
        self, path: str, given: list[Tensor], kept: Kept, computed: list[Tensor], sizes: Sizes
    ) -> Explained | None:
        """`given` has each lane's input, and `sizes` the errors with nothing quantized."""
        unit, excess = self._script.view.units.get(path), sizes.excess
        held = unit.left.weights.get("weight") if unit and given and path in self._script.parts[0] else None
        if unit is None or held is None or held.facts.shape != (computed[0].shape[-1], given[0].shape[-1]):
            return None
        # Once one layer is known to be quantized, so may others be whose error is within rounding.
        if not (self._last or (excess and excess.side) or differing(unit, ["weight"])):
            return None
        exact, own = (lane.weight(path, "weight") for lane in self._lanes[:2])
        if own is not exact and not torch.equal(own, exact):
            scheme = scheme_of_weights(exact, own)
            size = float((own - exact).norm() / exact.norm())
            return Explained(Quantized(scheme=scheme.words, size=size, of_weights=True), computed) if scheme else None
        rows, width = given[1].reshape(-1, exact.shape[1]), len(exact)
        if len(rows) * width != computed[1].numel() or (kept.places is not None and kept.places.shape[1] != width):
            return None
        tokens = rows if kept.places is None else rows[kept.places[:, 0] // width]
        values = kept.cut(computed[1]).reshape(-1, width)
        error = kept.values[1].reshape(-1, width) - values
        if (scheme := scheme_of(error, tokens, float(rows.abs().max()), exact, self._last)) is None:
            return None
        self._last = scheme
        quantized = [one + scheme.error(own, exact) for one, own in zip(computed[1:], given[1:], strict=True)]
        found = Quantized(scheme=scheme.words, size=sizes.errors[1], of_weights=scheme.weights is not None)
        return Explained(found, [computed[0], *quantized])
