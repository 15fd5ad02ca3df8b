"""Split a loss into the terms that it adds up, and measure the part of it that has no graph.

Autograd keeps nothing of a constant that is added. But it keeps enough of the other terms to compute them again, and
what the loss has beyond their sum is that constant.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paritycheck.hooks.loss.graph import (
    MARK,
    RESHAPES,
    Node,
    UnreadableError,
    below,
    is_square,
    kind_of,
    marks_among,
    saved_tensor,
)
from paritycheck.hooks.loss.saved import SavedHooks

_SUMS = {"Add": 1, "Sub": -1}
_LINEAR = RESHAPES | {"Add", "Sub", "Rsub", "Neg", "Mean", "Sum", "Div"}
_KEEPS_ORDER = frozenset({"Alias", "Clone", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"})
_CLIPPED = frozenset({"Maximum", "Minimum", "Where"})
_HINGES = _CLIPPED | {"ClampMax", "ClampMin", "Relu"}
# A loss that is joined from more nodes than this is not computed again.
_MOST_NODES = 400


@dataclass(frozen=True)
class Summand:
    node: Node
    # It is a square, as a KL of Gaussians is.
    square: bool
    # A tensor with no dimension: the RMS of the difference that it measures. None where it measures none.
    size: Tensor | None


def _edges(node: Node) -> list[Node | None]:
    return [each for each, _ in node.next_functions]


def _is_linear(node: Node) -> bool:
    kind, edges = kind_of(node), _edges(node)
    if kind in ("Mul", "Div"):
        return all(each is None for each in edges[1:]) or (kind == "Mul" and edges[0] is None)
    return kind in _LINEAR


def summands(roots: list[Node], ratios: list[Node], hooks: SavedHooks) -> Iterator[Summand]:
    """The terms that depend on a recorded call, other than those made of the given ratios."""
    # A log-prob that is added as an entropy is a square too, and is no distance between two passes.
    in_log_probs = below(ratios)
    for node in below(roots, _is_linear):
        if MARK in node.metadata or _is_linear(node):
            continue
        under = below([node])
        if marks_among(under) and not any(ratio in under for ratio in ratios):
            gap = None if node in in_log_probs else _difference(node, hooks)
            yield Summand(node, is_square(node), None if gap is None else gap.float().square().mean().sqrt())


def _difference(node: Node, hooks: SavedHooks) -> Tensor | None:
    # A penalty beyond a threshold is rightly zero for as long as nothing passes that.
    if any(_is_hinge(each) for each in below(filter(None, _edges(node)), _is_linear)):
        return None
    try:
        if kind_of(node) == "Exp":
            return saved_tensor(node, "result", hooks) - 1
        if kind_of(node) == "MseLoss":
            return saved_tensor(node, "self", hooks) - saved_tensor(node, "target", hooks)
        if is_square(node) or kind_of(node) in ("Abs", "Clamp", "LinalgVectorNorm"):
            return saved_tensor(node, "self", hooks)
    except UnreadableError:
        pass
    return None


def _is_hinge(node: Node) -> bool:
    is_one_sided = node.name() == "ClampBackward1" and None in (node._saved_min, node._saved_max)
    return is_one_sided or kind_of(node) in _HINGES


def without_constants(root: Node, hooks: SavedHooks) -> Tensor | None:
    """What the loss would be without the constants that it adds. None if it adds none, or cannot be computed again."""
    linear = [node for node in below([root], _is_linear) if _is_linear(node) and MARK not in node.metadata]
    if len(linear) > _MOST_NODES or not any(kind_of(node) in _SUMS and None in _edges(node) for node in linear):
        return None
    try:
        return _Again(hooks).value(root, weighted=False)
    except (UnreadableError, RecursionError):
        return None


class _Again:
    """Computes nodes from what autograd saved, with the operators that made them, and so to the same bits."""

    def __init__(self, hooks: SavedHooks) -> None:
        self._hooks = hooks

    def value(self, node: Node | None, weighted: bool) -> Tensor:
        """`weighted`: a factor for each sample lies above. A constant below that may be a log-prob's own."""
        if node is None or MARK in node.metadata:
            raise UnreadableError
        made = node._input_metadata[0]
        if kind_of(node) == "Where":
            first, second = (self.value(edge, weighted=True) for edge in _edges(node))
            value = torch.where(self._saved(node, "condition"), first, second)
        else:
            value = self._linear(node, weighted) if _is_linear(node) else self._term(node)
        if kind_of(node) in _KEEPS_ORDER:
            value = value.reshape(made.shape)
        # A constant with more elements than the term has broadcast it.
        return value.to(made.dtype).expand(made.shape)

    def _saved(self, node: Node, name: str) -> Any:
        is_tensor = hasattr(node, f"_raw_saved_{name}")
        return saved_tensor(node, name, self._hooks) if is_tensor else getattr(node, f"_saved_{name}")

    def _linear(self, node: Node, weighted: bool) -> Tensor:
        kind, edges = kind_of(node), _edges(node)
        if kind in _SUMS:
            if None in edges and weighted and not any(kind_of(each) in _CLIPPED for each in below([node], _is_linear)):
                raise UnreadableError
            factors = zip(edges, (1, _SUMS[kind] * getattr(node, "_saved_alpha", 1)), strict=False)
            first, *rest = (self.value(edge, weighted) * factor for edge, factor in factors if edge is not None)
            return sum(rest, first)
        if kind in ("Mul", "Div"):
            factor = self._saved(node, "self" if edges[0] is None else "other")
            is_tensor = isinstance(factor, Tensor)
            value = self.value(edges[0] or edges[1], weighted or (is_tensor and factor.dim() > 0))
            factor = factor.to(value.dtype) if is_tensor and factor.dtype == torch.float64 else factor
            return value * factor if kind == "Mul" else value / factor
        values = [self.value(edge, weighted) for edge in edges]
        if kind in ("Stack", "Cat"):
            return (torch.stack if kind == "Stack" else torch.cat)(values, _signed(node._saved_dim))
        if kind in ("Mean", "Sum"):
            dims = [*map(_signed, getattr(node, "_saved_dim", None) or ())] or None
            reduce: Any = torch.mean if kind == "Mean" else torch.sum
            return reduce(values[0], dims, getattr(node, "_saved_keepdim", False))
        if kind == "Neg":
            return -values[0]
        if kind in _KEEPS_ORDER or kind == "Expand":
            return values[0]
        raise UnreadableError

    def _term(self, node: Node) -> Tensor:
        if kind_of(node) not in _TERMS or node.name() in ("PowBackward1", "PowBackward2"):
            raise UnreadableError
        compute, names = _TERMS[kind_of(node)]
        return compute(*(self._saved(node, name) for name in names))


def _signed(dim: int) -> int:
    """Autograd reports a negative dimension as an unsigned number."""
    return dim - 2**64 if dim >= 2**63 else dim


def _squared_error(given: Tensor, target: Tensor, reduction: int) -> Tensor:
    return torch.nn.functional.mse_loss(given, target, reduction=("none", "mean", "sum")[reduction])


_TERMS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "Maximum": (torch.maximum, ("self", "other")),
    "Minimum": (torch.minimum, ("self", "other")),
    "Mul": (torch.mul, ("self", "other")),
    "Exp": (torch.clone, ("result",)),
    "Abs": (torch.abs, ("self",)),
    "Pow": (torch.pow, ("self", "exponent")),
    "Clamp": (torch.clamp, ("self", "min", "max")),
    "MseLoss": (_squared_error, ("self", "target", "reduction")),
}
