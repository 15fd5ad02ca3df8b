"""What an optimizer is, and whether it makes up for the rounding of half-precision weights."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.loss import Optimizer, Rounding
from paritycheck.hooks.loss.elements import Gathered, flat, sample, spacing

# A step is taken to be at most this many times the learning rate, or the typical change.
_LARGEST_STEP = 16
_FEWEST_JUMPS = 3
_ADAM = re.compile(r"(Fused|Paged|DeepSpeedCPU)?AdamW?(\d+bit)?")


def number(value: object) -> float | None:
    return float(value) if isinstance(value, float | int | Tensor) and math.isfinite(value) else None


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def pending_scale(optimizer: Any) -> float:
    """GradScaler leaves it to a fused optimizer to divide by the scale."""
    scale = getattr(optimizer, "grad_scale", None)
    return float(scale) if isinstance(scale, Tensor) else 1.0


def is_torchs(optimizer: Any) -> bool:
    return str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")


def is_adam(optimizer: Any) -> bool:
    """Plain Adam or AdamW, whoever wrote it. Those that find their own learning rate have longer names."""
    return bool(_ADAM.fullmatch(type(optimizer).__name__))


def describe(optimizer: Any, had_state: bool, rounding: Rounding | None) -> Optimizer:
    """After its step."""
    groups = optimizer.param_groups
    return Optimizer(
        eps=max(number(group.get("eps")) or 0.0 for group in groups) if is_adam(optimizer) else None,
        maximizes=any(group.get("maximize") for group in groups),
        began=has_state(optimizer) and not had_state,
        stateless=not has_state(optimizer),
        rounding=rounding,
    )


def has_state(optimizer: Any) -> bool:
    return any(isinstance(state, Mapping) and len(state) > 0 for state in optimizer.state.values())


def _tensors(value: object, depth: int = 2) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, depth - 1)


def rounding_of(optimizer: Any, stepped: list[tuple[Tensor, float, np.ndarray, np.ndarray]]) -> Rounding | None:
    """`stepped` has some half-precision weights, each with its rate and its sampled elements before and after."""
    if not stepped or is_torchs(optimizer):
        return "plain" if stepped else None
    changes = np.concatenate([np.abs(after - before)[after != before] for _, _, before, after in stepped])
    # The smallest weights follow even a small step, so the smaller changes show its size.
    step = float(np.quantile(changes, 0.1)) if len(changes) else max(rate for _, rate, _, _ in stepped)
    if any(_is_carried(optimizer, weight, after, step) for weight, _, _, after in stepped):
        return "carried"
    jumps = [
        (after != before) & (spacing(before, weight.dtype) > 2 * _LARGEST_STEP * rate)
        for weight, rate, before, after in stepped
    ]
    if sum(each.sum() for each in jumps) >= _FEWEST_JUMPS:
        return "stochastic"
    # It may keep what it carries outside its state, or round by chance and have met no element of the sample.
    elsewhere = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")]
    elsewhere += [value for group in optimizer.param_groups for name, value in group.items() if name != "params"]
    hidden = any(tensor.numel() > 1 for value in elsewhere for tensor in _tensors(value))
    chances = (rate / spacing(before, weight.dtype) for weight, rate, before, _ in stepped)
    expected = sum(each[each < 0.5 / _LARGEST_STEP].sum() for each in chances)
    is_shown = expected > 8 * _FEWEST_JUMPS and len(changes) and step > min(rate for _, rate, _, _ in stepped) / 8
    return "plain" if is_shown and not hidden else None


def _is_carried(optimizer: Any, weight: Tensor, values: np.ndarray, step: float) -> bool:
    """Whether its state has a finer copy of the weight, or what the last rounding left over."""
    found = [flat(each) for each in _tensors(optimizer.state.get(weight))]
    own = flat(weight)
    alike = [each for each in found if each is not None and own is not None and len(each) == len(own)]
    unit = spacing(values, weight.dtype)
    for tensor, kept in zip(alike, Gathered([*map(sample, alike)]).arrays(), strict=True):
        is_copy = tensor.itemsize > weight.itemsize and (np.abs(kept - values) <= unit).all()
        is_rest = (np.abs(kept) <= unit).all() and np.quantile(np.abs(kept), 0.75) >= step / 8 and kept.min() < 0
        # Some keep the lower half of an fp32 weight's bits as an integer.
        if is_copy or is_rest or tensor.dtype in (torch.int16, torch.uint16):
            return True
    return False
