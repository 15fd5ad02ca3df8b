"""The constant by which a log-prob multiplies its squared residual. For a Gaussian it is 1 / (2 * variance)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paritycheck.hooks.loss.saved import SavedHooks
from paritycheck.hooks.tensors.nested import plain


def _for_each_row(constant: Tensor, rows: int) -> Tensor | None:
    """NaN for a row whose elements differ, as with a learned variance."""
    if constant.numel() == 1:
        # Only without axes can a number on the host multiply a tensor on a GPU.
        return constant.reshape(())
    if len(constant) != rows or not constant.numel():
        return None
    lowest, highest = constant.reshape(rows, -1).aminmax(dim=1)
    return torch.where(lowest == highest, lowest, torch.nan)


def factor_of(square: Any, nodes: Sequence[Any], rows: int, hooks: SavedHooks) -> Tensor | None:
    """One number, or one for each row. `nodes` lie between the log-prob and its squares. None where it is not plain."""
    factor, node = None, square
    while above := [each for each in nodes if any(edge is node for edge, _ in each.next_functions)]:
        if len(above) > 1:
            return None
        below, node = node, above[0]
        if (kind := node.name().partition("Backward")[0]) not in ("Mul", "Div"):
            continue
        edges = [edge for edge, _ in node.next_functions]
        name = "other" if edges[0] is below else "self"
        if sum(edge is not None for edge in edges) > 1 or (kind, name) == ("Div", "self") or hooks.cover(node, name):
            return None
        try:
            constant = getattr(node, f"_saved_{name}")
        except (AttributeError, RuntimeError):
            return None
        constant = plain(constant) if isinstance(constant, Tensor) else None
        if constant is None or (constant := _for_each_row(constant.detach().float(), rows)) is None:
            return None
        constant = constant if kind == "Mul" else 1 / constant
        factor = constant if factor is None else factor * constant
    return factor
