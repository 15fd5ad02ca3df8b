"""The formulas of a stochastic denoising step, in fp64."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

HALF_LOG_2PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Density:
    """A way to score a next latent: -(weight * squared residual + constant), for each element."""

    std: float
    weight: float
    constant: float = 0.0
    summed: bool = False

    def __call__(self, latent: np.ndarray, mean: np.ndarray) -> float:
        each = -self.weight * float(np.mean(np.square(latent - mean))) - self.constant
        return each * latent.size if self.summed else each


def densities(stds: Iterable[float]) -> list[Density]:
    """A Gaussian with and without its constants, and the bare squared residual of CPS; as a mean, and then as a sum."""
    forms = [
        (std, weight, constant)
        for std in stds
        if 1e-100 < std < 1e100
        for weight, constant in ((0.5 / std**2, math.log(std) + HALF_LOG_2PI), (0.5 / std**2, 0.0), (1.0, 0.0))
    ]
    return [Density(*form, summed) for summed in (False, True) for form in forms]


def std_formulas(std: float, level: float, sigma: float, following: float) -> dict[str, str]:
    """By name, the known formulas that give a step's noise std, with or without sqrt(-dt), to fp32's precision."""
    if not 0 <= following < sigma <= 1 or not std > 0 < level:
        return {}
    root = math.sqrt(sigma - following)

    def gives(value: float, tolerance: float = 1e-6) -> bool:
        return any(math.isclose(std, one, rel_tol=tolerance) for one in (value, value * root))

    def sde(top: float) -> bool:
        # Taking sigma from 1 magnifies its own rounding.
        return top < 1 and gives(level * math.sqrt(sigma / (1 - top)), 1e-6 + 1e-7 / (1 - top))

    found = {}
    if math.isclose(std, following * math.sin(level * math.pi / 2), rel_tol=1e-6):
        found["CPS"] = "next_sigma * sin(noise_level * pi / 2)"
    if gives(level):
        found["Dance-SDE"] = "which is the noise level itself"
    tops = {"sigma": sigma, "the next sigma": following}
    for bare in (std, std / root):
        top = round(1 - sigma * (level / bare) ** 2, 4)
        tops[f"{top:g}"] = top
    if named := next((name for name, top in tops.items() if sde(top)), None):
        found["Flow-SDE"] = f"noise_level * sqrt(sigma / (1 - {named}))"
    return found
