"""Classifier-free guidance: the weights of the branches in a tensor, and the formulas that give its bits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from paritycheck.numerics.casts import least_squares, round_numbers
from paritycheck.numerics.dtypes import cast, same_bits, short, widen

Round = Callable[[np.ndarray], np.ndarray]
_FORMULAS: dict[str, Callable[[np.ndarray, np.ndarray, float, Round], np.ndarray]] = {
    "neg + g*(pos - neg)": lambda pos, neg, g, r: r(neg + r(np.float32(g) * r(pos - neg))),
    "g*pos + (1 - g)*neg": lambda pos, neg, g, r: r(r(np.float32(g) * pos) + r(np.float32(1 - g) * neg)),
    "pos + (g - 1)*(pos - neg)": lambda pos, neg, g, r: r(pos + r(np.float32(g - 1) * r(pos - neg))),
}


@dataclass(frozen=True)
class Fit:
    # One for each branch. They are NaN where a tensor is not finite.
    weights: np.ndarray
    # The share of the target's norm that the fit leaves.
    left_over: float

    @property
    def positive(self) -> int:
        """The branch of the prompt itself, which guidance weights most."""
        return int(np.argmax(np.abs(self.weights)))

    def scale(self, positive: int) -> float:
        """The guidance scale, also where the target holds only a multiple of the guided output."""
        total = float(self.weights.sum())
        return float(self.weights[positive]) / total if total else math.nan


def fit(target: np.ndarray, branches: Sequence[np.ndarray], beside: Sequence[np.ndarray] = ()) -> Fit:
    """The weighted sum that comes nearest to the target. `beside` are further terms, such as a step's latent."""
    matrix = np.stack([widen(column).reshape(-1) for column in (*branches, *beside)], axis=1)
    target = widen(target).reshape(-1)
    weights = least_squares(matrix, target)
    with np.errstate(all="ignore"):
        left_over = float(np.linalg.norm(target - matrix @ weights) / np.linalg.norm(target))
    return Fit(weights[: len(branches)], left_over)


def formulas(pos: np.ndarray, neg: np.ndarray, scale: float, guided: np.ndarray) -> Iterator[tuple[str, float, str]]:
    """The formulas, scales and dtypes that give the guided output's bits."""
    candidates = [float(round(scale))] if np.isfinite(scale) else []
    dtypes, scales = dict.fromkeys((pos.dtype.name, "float32")), dict.fromkeys((*candidates, *round_numbers(scale)))
    for dtype, g, (name, formula) in product(dtypes, scales, _FORMULAS.items()):
        with np.errstate(all="ignore"):
            result = formula(cast(pos, "float32"), cast(neg, "float32"), g, partial(_rounded, dtype))
        if same_bits(result, guided):
            yield name, g, short(dtype)


def _rounded(dtype: str, values: np.ndarray) -> np.ndarray:
    return cast(cast(values, dtype), "float32")
