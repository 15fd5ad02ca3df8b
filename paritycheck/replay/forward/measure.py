"""Hold one captured tensor of each side against its replay, and say whether rounding explains their errors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from paritycheck.replay.readings import (
    BIAS_FLOOR,
    DRIFT_SLOPE,
    FLOOR,
    LOCAL_LIMIT,
    OVERALL_LIMIT,
    SHARED_DRIFT,
    SHARED_FACTOR,
    STANDARD_ERRORS,
    Drift,
    Excess,
    Sizes,
    Test,
)

Both = tuple[Tensor, Tensor]
# Masks hold a dtype's lowest value, which is another in each dtype.
_EXTREME, _EXTREME_IN_FP16 = 1e18, 6e4
# A few elements in which a sum cancels must not decide for a whole tensor; the local tests see them.
_CLIP = 6 * FLOOR
# A ratio is not taken against less than this, as where the other side happens to be exact.
_LEAST_ERROR = 0.3
# Tokens that are nearly alike have nearly the same rounding errors, so a channel counts as this many draws at most.
_DISTINCT_TOKENS = 4
# The channels on either side of one that count as its neighbours.
_NEIGHBOURS = 8
# The axis that each local test averages over.
_LOCAL: dict[Test, int | None] = {"token": 1, "channel": 0, "element": None}


@dataclass(frozen=True)
class _Errors:
    """As matrices of tokens by channels, in units of u times each element's scale."""

    sides: Both
    # The error of a plain implementation, which rounds after every operator.
    plain: Tensor
    # The exact values over their scales.
    values: Both


def measure(captured: Both, exact: Both, plain: Tensor, unit: float, tiny: float, drift: Drift = "none") -> Sizes:
    """`plain` was computed from the right side's inputs. Below `tiny`, the dtype's values are evenly spaced."""
    if not (exact[0].is_floating_point() or exact[0].is_complex()):
        wrong = int(torch.equal(captured[0], exact[0]))
        return Sizes() if torch.equal(*captured) else Sizes(excess=Excess(test="integer", side=wrong))
    tensors = [_matrix(tensor) for tensor in (*captured, *exact, plain)]
    if not all(float(torch.linalg.vector_norm(tensor, math.inf)) < _EXTREME for tensor in tensors):
        ordinary = torch.stack([tensor.abs() < _EXTREME for tensor in tensors[:4]]).all(0)
        if (excess := _extremes(tensors, ~ordinary)) is not None:
            return Sizes(excess=excess)
        tensors = [torch.where(ordinary, tensor, 0) for tensor in tensors]
        tensors[4] = torch.where(tensors[4].abs() < _EXTREME, tensors[4], tensors[3])
    tokens = _distinct((tensors[0], tensors[1]))
    if len(tokens) < len(tensors[0]):
        tensors = [tensor[tokens] for tensor in tensors]
    return _judge(_scaled(tensors, unit, tiny), tokens, unit, torch.equal(tensors[0], tensors[1]), drift)


def _matrix(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()).flatten(-2) if tensor.is_complex() else tensor
    return real.reshape(-1, real.shape[-1] if real.dim() else 1)


def _extremes(tensors: list[Tensor], places: Tensor) -> Excess | None:
    """Where any value is a NaN, an infinity or a mask's, the two sides must be so alike."""
    kinds = [torch.where(t.isnan(), 2, t.sign() * (t.abs() >= _EXTREME_IN_FP16))[places] for t in tensors[:4]]
    if torch.equal(kinds[0], kinds[1]) and (kinds[0].all() or torch.equal(tensors[0][places], tensors[1][places])):
        return None
    return Excess(test="finite", side=int(not torch.equal(kinds[1], kinds[3])))


def _distinct(captured: Both) -> Tensor:
    """The tokens that repeat no earlier one. Padding repeats a token with its rounding errors, which are no bias."""
    left, right = captured
    places = torch.arange(len(left), device=left.device)
    weights = torch.arange(left.shape[1], device=left.device).cos()
    # Sorting one number for each token is cheaper than sorting the tokens. Those that share it are then compared whole.
    fingerprints = torch.addcmul(left, right, weights).mul_(weights).sum(1, dtype=torch.float64)
    _, groups = fingerprints.unique(return_inverse=True)
    first = places.scatter_reduce(0, groups, places, "amin", include_self=False)[groups]
    later = places[first < places]
    repeats = (left[later] == left[first[later]]).all(1) & (right[later] == right[first[later]]).all(1)
    return places[torch.isin(places, later[repeats], invert=True)]


def _scaled(tensors: list[Tensor], unit: float, tiny: float) -> _Errors:
    scales = [_scale(exact.float(), tiny) for exact in tensors[2:4]]
    left, right, plain = (
        (tensors[index] - tensors[2 + side]).float().div_(scales[side]).div_(unit)
        for index, side in ((0, 0), (1, 1), (4, 1))
    )
    return _Errors((left, right), plain, (tensors[2].float() / scales[0], tensors[3].float() / scales[1]))


def _scale(values: Tensor, tiny: float) -> Tensor:
    """The size against which an element's error counts: its own, and that usual for its token and its channel.

    So a few huge channels or tokens neither drown the rest nor look inaccurate.
    """
    squares = values.square()
    channels = _at_least_usual(squares.mean(0, keepdim=True))
    tokens = _at_least_usual((squares / channels).mean(1, keepdim=True))
    channels = _at_least_usual((squares / tokens).mean(0, keepdim=True))
    return squares.addcmul_(tokens, channels).mul_(0.5).sqrt_().clamp_(min=max(tiny, 1e-18))


def _at_least_usual(squares: Tensor) -> Tensor:
    positive = squares[squares > 0]
    return squares.clamp(min=float(positive.median()) if len(positive) else 1e-36)


def _rms(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) / math.sqrt(values.numel())


def _allowance(plain: Tensor) -> Tensor:
    """Where even a plain implementation errs by more, as in a sum that cancels, every error counts for less.

    Over few tokens, a channel's error may be small by chance. So it gets at least what is usual among all channels,
    and a share of the most that its neighbours need, since they err alike in a table of sines.
    """
    needed = plain.square().mean(0, keepdim=True).sqrt_().div_(FLOOR)
    nearby = F.max_pool1d(needed, 2 * _NEIGHBOURS + 1, stride=1, padding=_NEIGHBOURS) / (3 * len(plain))
    return needed.maximum(nearby).clamp(min=max(float(needed.median()), 1.0))


def _judge(errors: _Errors, tokens: Tensor, unit: float, alike: bool, drift: Drift) -> Sizes:
    own = [_rms(one) for one in errors.sides]
    allowance = _allowance(errors.plain)
    left, right, plain = (one / allowance for one in (*errors.sides, errors.plain))
    values = errors.values[0] / allowance, errors.values[1] / allowance
    slope, slope_limit, slope_side = _bias((left, right), plain, values)
    if drift == "own":
        slope_limit += SHARED_DRIFT * max(_rms(errors.plain), min(own))
    elif drift == "mixed":
        slope_limit += DRIFT_SLOPE * max(_rms(errors.plain) - FLOOR, 0.0)

    limit = OVERALL_LIMIT * (1 + 2.5 / math.sqrt(left.numel()))
    overall = [_rms(one.clamp(-_CLIP, _CLIP)) for one in (left, right)]
    off_model = min(overall) > limit * FLOOR
    if off_model:
        # Both sides run code that the rebuilt model lacks. What they share cancels, and the rest must be rounding.
        left, right = torch.zeros_like(left), (right - left) / math.sqrt(2)
        overall = [0.0, _rms(right.clamp(-_CLIP, _CLIP))]
    side = int(overall[1] >= overall[0])
    size_limit = limit * max(FLOOR, overall[1 - side])
    # The share of its limit that each test reaches, with the side, the place and the size that it found.
    trials: list[tuple[float, Test, int, int | None, float]] = [
        (overall[side] / size_limit, "size", side, None, own[side]),
        (abs(slope) / slope_limit, "bias", slope_side, None, abs(slope)),
        *sorted(_local_trials((left, right), plain, tokens), key=lambda trial: (trial[1] == "element", -trial[0])),
    ]
    failed = [] if alike else [trial for trial in trials if not trial[0] <= 1]
    excess = None
    if failed and not off_model:
        _, test, side, index, size = failed[0]
        gain = slope * (1 if side else -1) * unit if abs(slope) > max(slope_limit, size / 2) else None
        ratio = (own[side] if index is None else size) / max(own[1 - side], _LEAST_ERROR)
        excess = Excess(test=test, side=side, size=size * unit, gain=gain, ratio=ratio, index=index)
    return Sizes(
        errors=(0.0, 0.0) if off_model else (own[0] * unit, own[1] * unit),
        smallest=min(slope_limit, size_limit / (_rms(values[1]) or 1.0)) * unit,
        reach=0.0 if alike else max(trial[0] for trial in trials),
        excess=excess,
        unlike_the_model=bool(failed) and off_model,
    )


def _local_trials(sides: Both, plain: Tensor, tokens: Tensor) -> Iterator[tuple[float, Test, int, int | None, float]]:
    """A side's worst token, channel or element against the others' worst, so that their number does not matter.

    `tokens` has each token's place in the captured tensor.
    """
    squares = [one.square() for one in (*sides, plain)]
    count, width = plain.shape
    # By chance, the worst of n tokens varies only as much as one token with 2 ln n times the channels.
    draws = {"token": width * max(1, 2 * math.log(count)), "channel": min(count, _DISTINCT_TOKENS), "element": 1}
    for test, axis in _LOCAL.items():
        groups = [one.reshape(-1) if axis is None else one.mean(axis) for one in squares]
        worst = [math.sqrt(float(one.max())) for one in groups]
        side = int(worst[1] >= worst[0])
        limit = LOCAL_LIMIT * (1 + 4 / math.sqrt(draws[test]))
        reach = worst[side] / (limit * max(FLOOR, worst[1 - side], worst[2]))
        index = int(groups[side].argmax()) if reach > 1 else 0
        if test == "token":
            index = int(tokens[index])
        elif test == "element":
            index = int(tokens[index // width]) * width + index % width
        yield reach, test, side, index, worst[side]


def _bias(sides: Both, plain: Tensor, values: Both) -> tuple[float, float, int]:
    """Rounding errors are uncorrelated with the values. Regress each side's on them.

    Returns the right side's slope less the left's, its limit, and the side with the steeper one.
    """
    weights = [one.square() for one in values]
    totals = [float(one.sum()) for one in weights]
    if not min(totals) > 0:
        return 0.0, math.inf, 1
    products = [error * one for error, one in zip(sides, values, strict=True)]
    slopes = [float(product.sum()) / total for product, total in zip(products, totals, strict=True)]
    # Errors are not independent within a token or a channel, so the standard error is taken over those.
    variance, shared = 0.0, 0.0
    for axis in (1, 0):
        shares = [weight.sum(axis) / total for weight, total in zip(weights, totals, strict=True)]
        pulls = [products[i].sum(axis) / totals[i] - slopes[i] * shares[i] for i in (0, 1)]
        variance += float((pulls[1] - pulls[0]).square().sum())
        # Among a few tokens, the spread of their rounded factors may be small by chance.
        shared = max(shared, SHARED_FACTOR * min(1.0, 3 * float(shares[1].square().sum())) ** 2)
    # A slope that a plain implementation clearly has too comes of rounding, as when all tokens share one factor.
    by_right = 2 * (abs(float((plain * values[1]).sum())) / totals[1] - 2 * math.sqrt(variance))
    limit = BIAS_FLOOR + max(shared, by_right) + STANDARD_ERRORS * math.sqrt(variance)
    return slopes[1] - slopes[0], limit, int(abs(slopes[1]) >= abs(slopes[0]))
