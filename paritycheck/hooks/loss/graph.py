"""Find GRPO's ratio, and the residual below it, in autograd's graph between a loss and the DiT's outputs.

Autograd has saved both for the backward pass, so reading them computes nothing. The residual is what the log-prob's
gradient is a multiple of; read here, it is free of the advantage, the clipping, a KL term and the loss's scale.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from paritycheck.hooks.loss.factors import factor_of
from paritycheck.hooks.loss.saved import SavedHooks
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.nested import plain

# The key in a node's metadata under which a recorded call leaves its mark. A checkpoint's node may have several.
MARK = "paritycheck"
# A loss has some tens of nodes. Past this many, the walk is inside a model that was not recorded.
MOST_NODES = 20_000

Node = Any

RESHAPES = frozenset(
    {"Alias", "Cat", "Clone", "Expand", "ReshapeAlias", "Squeeze", "Stack", "T", "ToCopy", "Transpose", "Unsqueeze"}
    | {"UnsafeView", "View", "Permute"}
)
_CLAMPS = frozenset({"Clamp", "ClampMax", "ClampMin", "NanToNum"})
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Neg"})


class UnreadableError(Exception):
    """The graph cannot be read without disturbing the run. The message ends the sentence that says so."""


@dataclass(eq=False)
class Mark:
    """A recorded call whose output has a graph."""

    folder: Path
    seq: int
    rows: int
    # In fp16: the gradient's elements that were flushed to zero, and the elements of the rows that had any.
    underflow: Tensor | None = None


@dataclass(frozen=True)
class Square:
    tensor: Tensor
    marks: list[Mark]
    unscaled: bool
    factor: Tensor | None


@dataclass(frozen=True)
class Exponential:
    node: Node
    tensor: Tensor
    marks: list[Mark]
    plain: bool
    averaged: bool
    clip: tuple[float, float] | None
    weighted: bool
    # Each maximum or minimum of its clipped and its unclipped form.
    choices: list[Node]
    squares: list[Square]


def kind_of(node: Node) -> str:
    return str(node.name()).partition("Backward")[0]


def _inputs(node: Node) -> list[Node]:
    return [below for below, _ in node.next_functions if below is not None]


def below(roots: Iterable[Node], through: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """The nodes that the roots reach. The walk ends at a DiT's output, and at a node that it may not pass."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for node in found:
        if MARK not in node.metadata and through(node):
            found += (new := [each for each in dict.fromkeys(_inputs(node)) if each not in seen])
            seen.update(new)
        if len(found) > MOST_NODES:
            raise UnreadableError(f"its graph has more than {MOST_NODES} operators outside the DiT")
    return found


def marks_among(nodes: Iterable[Node]) -> list[Mark]:
    return sorted({mark for node in nodes for mark in node.metadata.get(MARK, ())}, key=lambda mark: mark.seq)


def mark_checkpoints(roots: list[Node], waiting: dict[int, list[Mark]]) -> None:
    """Calls within a reentrant checkpoint have no graph yet. `waiting` has their marks by the checkpoint's node."""

    def is_other(node: Node) -> bool:
        if "Checkpoint" in node.name() and node._sequence_nr() in waiting:
            node.metadata[MARK] = waiting.pop(node._sequence_nr())
        return MARK not in node.metadata

    below(roots, is_other)


def saved_tensor(node: Node, name: str, hooks: SavedHooks) -> Tensor:
    if hooks.cover(node, name):
        raise UnreadableError("its tensors are saved through hooks, as under checkpointing or offloading")
    try:
        tensor = plain(getattr(node, f"_saved_{name}"))
    except RuntimeError:
        # The backward pass is about to raise the same.
        raise UnreadableError("its saved tensors were freed or overwritten") from None
    if tensor is None:
        raise UnreadableError("its tensors are not dense")
    return tensor.detach()


def exponentials(nodes: list[Node], hooks: SavedHooks) -> Iterator[Exponential]:
    """Each exp(new - old), where only `new` has a gradient. exp(reference - new), of a KL term, is not one."""
    for node in nodes:
        if kind_of(node) != "Exp" or MARK in node.metadata:
            continue
        between = below(_inputs(node), lambda each: kind_of(each) in RESHAPES | _CLAMPS | _ARITHMETIC)
        differences = [each for each in between if _is_less_a_constant(each)]
        under = below(differences)
        if not (marks := marks_among(under)):
            continue
        tensor = saved_tensor(node, "result", hooks)
        rows = sum(mark.rows for mark in marks)
        if 0 < tensor.numel() <= rows:
            yield Exponential(
                node,
                tensor,
                marks,
                plain=all(kind_of(each) in RESHAPES | _CLAMPS or each in differences for each in between),
                averaged=any(_is_mean_of_a_sample(each, rows) for each in under),
                clip=_clip(node, nodes, hooks),
                weighted=any(_is_weighting(each, hooks) and node in below([each]) for each in nodes),
                choices=[each for each in nodes if _is_choice(each, node)],
                squares=list(_squares(differences, hooks)),
            )


def _is_mean_of_a_sample(node: Node, rows: int) -> bool:
    """A mean over the channels alone is not, nor is a squared error that is not reduced."""
    return kind_of(node) in ("Mean", "MseLoss") and math.prod(node._input_metadata[0].shape) <= rows


def _is_less_a_constant(node: Node) -> bool:
    return kind_of(node) == "Sub" and [each is not None for each, _ in node.next_functions][:2] in (
        [True, False],
        [True],
    )


def _is_weighting(node: Node, hooks: SavedHooks) -> bool:
    if node.name() != "MulBackward0" or MARK in node.metadata:
        return False
    names = [name for name, (edge, _) in zip(("self", "other"), node.next_functions, strict=True) if edge is None]
    return any(hooks.cover(node, name) or saved_tensor(node, name, hooks).dim() > 0 for name in names)


def _is_choice(node: Node, ratio: Node) -> bool:
    if kind_of(node) not in ("Maximum", "Minimum"):
        return False
    sides = [below([each], lambda one: kind_of(one) in RESHAPES | _CLAMPS | _ARITHMETIC) for each in _inputs(node)]
    clamps = [sum(kind_of(each) == "Clamp" for each in side) for side in sides if ratio in side]
    return len(set(clamps)) == 2


def _made_of(node: Node, ratio: Node) -> bool:
    return ratio in below(_inputs(node), lambda each: kind_of(each) in RESHAPES | _CLAMPS)


def _clip(ratio: Node, nodes: list[Node], hooks: SavedHooks) -> tuple[float, float] | None:
    """The narrowest of the ranges that the ratio is clamped to. A wider one only guards against overflow."""
    ranges = []
    for node in (node for node in nodes if kind_of(node) == "Clamp" and _made_of(node, ratio)):
        if hasattr(node, "_raw_saved_min"):
            # Reading bounds that lie on a GPU would make the host wait for it.
            bounds = [] if hooks.cover(node, "min") else [node._saved_min, node._saved_max]
            bounds = [each for each in bounds if each is not None and each.numel() == 1 and each.is_cpu]
        else:
            bounds = [each for each in (node._saved_min, node._saved_max) if each is not None]
        if len(bounds) == 2 and all(abs(float(bound)) < 1e30 for bound in bounds):
            ranges.append((float(bounds[0]), float(bounds[1])))
    return min(ranges, key=lambda both: both[1] - both[0], default=None)


def crossings(nodes: list[Node], rows: int, hooks: SavedHooks) -> Iterator[tuple[Node, Tensor | None]]:
    """Where a value for each of n samples meets n constants and gives n by n, as shapes (n,) and (n, 1) do.

    Each is a product, with its constants, or a difference, of which autograd keeps none.
    """
    for node in nodes:
        live = [(at, edge) for at, edge in enumerate(node.next_functions) if edge[0] is not None]
        if kind_of(node) not in ("Mul", "Sub") or len(live) != 1 or MARK in node.metadata:
            continue
        ((at, (source, output)),) = live
        count, shape = math.prod(source._input_metadata[output].shape), node._input_metadata[0].shape
        if not (1 < count <= rows and [size for size in shape if size != 1] == [count, count]):
            continue
        if kind_of(node) == "Sub":
            yield node, None
        elif (constants := saved_tensor(node, "self" if at else "other", hooks)).numel() == count:
            yield node, constants


def is_square(node: Node) -> bool:
    if node.name() == "PowBackward0":
        return bool(node._saved_exponent == 2)
    edges = node.next_functions
    return kind_of(node) == "MseLoss" or (kind_of(node) == "Mul" and len(edges) == 2 and edges[0] == edges[1])


def _squares(differences: list[Node], hooks: SavedHooks) -> Iterator[Square]:
    """The squares nearest to the log-prob. Any below them belong to the guidance, such as a rescaling by norms."""
    above = below(differences, lambda each: not is_square(each))
    for node in above:
        if MARK in node.metadata or not is_square(node) or not (marks := marks_among(below([node]))):
            continue
        tensor = saved_tensor(node, "self", hooks)
        if kind_of(node) == "MseLoss":
            with unobserved():
                tensor, unscaled = tensor - saved_tensor(node, "target", hooks), True
        else:
            made = below(_inputs(node), lambda each: kind_of(each) in RESHAPES)
            unscaled = all(kind_of(each) in RESHAPES or kind_of(each) in ("Sub", "Rsub") for each in made)
        if tensor.dim() > 1 and 0 < len(tensor) <= sum(mark.rows for mark in marks) and tensor[0].numel() > 1:
            yield Square(tensor, marks, unscaled, factor_of(node, above, len(tensor), hooks))
