"""GRPO's arithmetic: advantages, the clipped loss, and the metrics of an update."""

import torch
from torch import Tensor

_STD_FLOOR = 1e-8


def advantages(rewards: Tensor, group_size: int) -> Tensor:
    """Each reward against its prompt's group; the groups are consecutive."""
    groups = rewards.view(-1, group_size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + _STD_FLOOR)).flatten()


def clipped_loss(new: Tensor, old: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    ratio = torch.exp(new - old)
    return torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip_range, 1 + clip_range))


def row_metrics(
    new: Tensor, old: Tensor, output: Tensor, engine_output: Tensor, clip_range: float
) -> dict[str, Tensor]:
    """One value a row, under miles_diffusion's names."""
    gap = new.double() - old.double()
    error = (output.float() - engine_output.float()).abs().flatten(1)
    largest = engine_output.float().abs().flatten(1).amax(1).clamp_min(torch.finfo(torch.float32).tiny)
    return {
        "log_prob_mean_abs_diff": gap.abs(),
        "approx_kl": gap.square() / 2,
        "ratio_abs_minus_1": gap.expm1().abs(),
        "clipfrac": (gap.expm1().abs() > clip_range).double(),
        "model_output_mean_abs_diff": error.mean(1),
        "model_output_max_abs_diff": error.amax(1),
        "model_output_rel_max": error.amax(1) / largest,
    }


def reduce_metrics(rows: dict[str, list[float]]) -> dict[str, float]:
    return {name: max(values) if "_max" in name else sum(values) / len(values) for name, values in rows.items()}
