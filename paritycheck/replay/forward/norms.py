"""Hold every token's norm against the replay's, to see a fault that spares the few tokens that were kept whole."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.tokens import Grid, grouped
from paritycheck.replay.readings import BIAS_FLOOR, LOCAL_LIMIT, SHARED_FACTOR, STANDARD_ERRORS, Excess, Sizes

# The capture sums a token's squares in fp32.
_SUMMING = 1e-5
# Tokens that are alike err alike, so they count as this many draws at most.
_DRAWS = 64


def with_norms(
    sizes: Sizes, captured: tuple[np.ndarray, np.ndarray], computed: list[Tensor], grid: Grid, unit: float
) -> Sizes:
    """`computed` has each side's exact tensor, and the plain one.

    These tokens were never forced, so they have drifted since the DiT's input. A norm moves by no more than its token
    does, so the yardstick is how far the plain forward's worst token has drifted.
    """
    left, right, drift = (_norms(one, grid) for one in (computed[0], computed[1], computed[2] - computed[1]))
    usable = np.isfinite(left) & np.isfinite(right) & np.isfinite(drift)
    usable &= np.isfinite(captured[0]) | np.isfinite(captured[1])
    if not usable.any() or not (usual := np.median(right[usable & (right > 0)]) if right[usable].any() else 0.0):
        return sizes
    with np.errstate(all="ignore"):
        errors = [
            np.where(
                usable, np.nan_to_num(np.abs(own - exact) / np.maximum(exact, usual), nan=np.inf, posinf=np.inf), 0
            )
            for own, exact in zip(captured, (left, right), strict=True)
        ]
    worst = [float(one.max()) for one in errors]
    side = int(worst[1] >= worst[0])
    plain = float((drift / np.maximum(right, usual))[usable].max())
    limit = LOCAL_LIMIT * max(SHARED_FACTOR * unit, _SUMMING, plain, worst[1 - side])
    reach = 0.0 if np.array_equal(*captured) else worst[side] / limit
    sizes = replace(sizes, reach=max(sizes.reach, min(reach, 1e9)), smallest_in_a_token=limit)
    if sizes.excess or reach <= 1:
        return sizes
    if np.isinf(worst[side]):
        return replace(sizes, excess=Excess(test="finite", side=side))
    ratio, index = worst[side] / max(worst[1 - side], unit / 4), int(errors[side].argmax()) * grid.group
    return replace(sizes, excess=Excess(test="norm", side=side, size=worst[side], ratio=ratio, index=index))


def with_gain(
    sizes: Sizes, captured: tuple[np.ndarray, np.ndarray], computed: list[Tensor], grid: Grid, unit: float
) -> Sizes:
    """For a normalization, where each token has a rounded factor of its own, so that a few tokens show no small bias.

    Its output's norms do not follow its input's scale, so here the norms of all tokens can be averaged despite drift.
    """
    left, right, plain = (_norms(one, grid) for one in computed)
    with np.errstate(all="ignore"):
        gains = np.stack([captured[0] / left, captured[1] / right, plain / right]) - 1
    # Padding repeats a token with its rounding errors.
    gains = np.unique(gains[:, np.isfinite(gains).all(0)], axis=1)
    if sizes.excess or sizes.unlike_the_model or gains.shape[1] < _DRAWS:
        return sizes
    means, spread = gains.mean(1).tolist(), max(float((gains[1] - gains[0]).std()), float(gains[2].std()))
    doubt = spread / _DRAWS**0.5
    # A gain that a plain implementation clearly has too comes of rounding.
    limit = max(BIAS_FLOOR * unit, _SUMMING) + 2 * max(abs(means[2]) - 2 * doubt, 0) + STANDARD_ERRORS * doubt
    side, apart = int(abs(means[1]) >= abs(means[0])), abs(means[1] - means[0])
    reach = 0.0 if np.array_equal(*captured) else apart / limit
    ratio = sizes.errors[side] / (sizes.errors[1 - side] or unit)
    excess = Excess(test="bias", side=side, size=apart, gain=means[side] - means[1 - side], ratio=ratio)
    smallest = min(sizes.smallest, limit)
    return replace(sizes, reach=max(sizes.reach, reach), smallest=smallest, excess=excess if reach > 1 else None)


def _norms(tensor: Tensor, grid: Grid) -> np.ndarray:
    norms = torch.linalg.vector_norm(tensor.reshape(grid), dim=2 if grid.outer == 1 else (0, 2))
    return grouped(norms.reshape(-1).cpu().numpy().astype(np.float64), grid)
