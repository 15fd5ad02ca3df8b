"""Hold every token's norm against the replay's, to see a fault that spares the few tokens that were kept whole."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.tokens import Grid, grouped
from paritycheck.replay.readings import LOCAL_LIMIT, SHARED_FACTOR, Excess, Sizes

# The capture sums a token's squares in fp32.
_SUMMING = 1e-5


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


def _norms(tensor: Tensor, grid: Grid) -> np.ndarray:
    norms = torch.linalg.vector_norm(tensor.reshape(grid), dim=2 if grid.outer == 1 else (0, 2))
    return grouped(norms.reshape(-1).cpu().numpy().astype(np.float64), grid)
