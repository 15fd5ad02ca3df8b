"""What is recorded of one backward pass."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump.loss import Backward, Crossing, Ratio, Recomputed, Residual, Term, sampled_positions
from paritycheck.hooks.capture.current import guards_loss
from paritycheck.hooks.loss.graph import (
    Exponential,
    Mark,
    Node,
    Square,
    UnreadableError,
    below,
    crossings,
    exponentials,
    kind_of,
    mark_checkpoints,
    marks_among,
)
from paritycheck.hooks.loss.saved import SavedHooks
from paritycheck.hooks.loss.terms import Summand, summands, without_constants
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.nested import dtype_name, plain

_SMALLEST_NORMAL_FP16 = 2.0**-14


def measure_underflow(mark: Mark, gradient: Tensor) -> None:
    """A zero among normal numbers is a mask's. Among subnormal ones it was flushed."""
    if (local := plain(gradient)) is None or local.numel() == 0 or local.dim() == 0:
        return
    with unobserved():
        rows = local.detach().reshape(len(local), -1)
        peaks = rows.abs().amax(1)
        flushed = ((rows == 0).sum(1) * ((peaks > 0) & (peaks < _SMALLEST_NORMAL_FP16))).sum()
        mark.underflow = torch.stack([flushed, (peaks > 0).sum() * rows.shape[1]])


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


class _Square:
    def __init__(self, square: Square) -> None:
        self._calls = tuple(mark.seq for mark in square.marks)
        self._shape, self._unscaled = tuple(square.tensor.shape), square.unscaled
        rows = square.tensor.reshape(len(square.tensor), -1).float()
        self._sampled = rows.index_select(1, torch.from_numpy(sampled_positions(rows.shape[1])).to(rows.device))
        self._mean_squares = rows.square().mean(1)
        self._factors = None if square.factor is None else square.factor.expand(len(rows)).clone()

    def record(self) -> Residual:
        return Residual(
            calls=self._calls,
            shape=self._shape,
            unscaled=self._unscaled,
            sampled=_bytes(self._sampled),
            mean_squares=_bytes(self._mean_squares),
            factors=b"" if self._factors is None else _bytes(self._factors),
        )


class _Arriving:
    """Keeps a summary of the gradient that the backward pass brings to a node."""

    def __init__(self, node: Node, summary: Callable[[Tensor], Tensor]) -> None:
        self.kept: Tensor | None = None
        self._summary, self.hook = summary, node.register_prehook(self._see)

    @guards_loss
    def _see(self, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None and (local := plain(gradients[0])) is not None:
            with unobserved():
                self.kept = self._summary(local.detach())


def _takes(is_maximum: bool, gradient: Tensor) -> Tensor:
    """A minimum with a negative weight is a maximum of the loss."""
    signs = torch.stack([(gradient > 0).any(), (gradient < 0).any()])
    return signs if is_maximum else signs.flip(0)


class _Ratio:
    def __init__(self, found: Exponential) -> None:
        self._fields: dict[str, Any] = {
            "calls": tuple(mark.seq for mark in found.marks),
            "dtype": dtype_name(found.tensor.dtype),
            "plain": found.plain,
            "averaged": found.averaged,
            "clip": found.clip,
            "weighted": found.weighted,
        }
        self._values = found.tensor.clone()
        self._squares = [_Square(square) for square in found.squares]
        self.gradient = _Arriving(found.node, torch.clone)
        self.choices = [_Arriving(node, partial(_takes, kind_of(node) == "Maximum")) for node in found.choices]

    def record(self) -> Ratio:
        gradient = torch.zeros_like(self._values) if self.gradient.kept is None else self.gradient.kept
        takes = [each.kept.tolist() for each in self.choices if each.kept is not None]
        return Ratio(
            takes=(any(each[0] for each in takes), any(each[1] for each in takes)),
            values=_bytes(self._values.cpu().double()),
            pulled=_bytes(gradient != 0),
            gradients=_bytes(gradient.cpu().double()),
            residuals=tuple(square.record() for square in self._squares),
            **self._fields,
        )


class _Term:
    def __init__(self, found: Summand) -> None:
        self._square, self._size = found.square, found.size
        self.gradient = _Arriving(found.node, lambda gradient: gradient.amax().sign() + gradient.amin().sign())

    def record(self) -> Term:
        signs = 0.0 if self.gradient.kept is None else float(self.gradient.kept.nan_to_num())
        size = None if self._size is None else float(self._size)
        return Term(square=self._square, size=size, sign=(signs > 0) - (signs < 0))


class Pass:
    """Made before the backward pass, while the graph has its tensors. A GPU is not waited for until it is over."""

    def __init__(self, losses: list[Tensor], hooks: SavedHooks, checkpointed: dict[int, list[Mark]]) -> None:
        self.marks: list[Mark] = []
        self.obstacle: str | None = None
        self._ratios: list[_Ratio] = []
        self._terms: list[_Term] | None = None
        self._crossings: list[tuple[Crossing, Tensor | None]] = []
        # The loss, and what it would be without the constants that it adds.
        self._values: tuple[Tensor, Tensor] | None = None
        roots: list[Node] = [loss.grad_fn for loss in losses]
        try:
            if checkpointed:
                mark_checkpoints(roots, checkpointed)
            nodes = below(roots)
            self.marks = marks_among(nodes)
            with unobserved(), torch.no_grad():
                found = list(exponentials(nodes, hooks))
                self._ratios = [*map(_Ratio, found)]
                if any("CompiledFunction" in node.name() for node in nodes if not marks_among([node])):
                    self.obstacle = None if found else "part of it ran under torch.compile"
                elif self.marks:
                    self._read_terms(losses, nodes, found, hooks)
        except UnreadableError as error:
            self.obstacle = None if self._ratios else str(error)

    def _read_terms(self, losses: list[Tensor], nodes: list[Node], found: list[Exponential], hooks: SavedHooks) -> None:
        # A KL term may have an exponential of the ratio's form. The ratio is the one that is clipped.
        ratios = [each.node for each in found if each.clip] or [each.node for each in found if each.plain]
        ratios = ratios or [each.node for each in found]
        self._terms = [*map(_Term, list(summands([loss.grad_fn for loss in losses], ratios, hooks)))]
        exponents = below(node for node in nodes if kind_of(node) == "Exp" and not marks_among([node]))
        for node, constants in crossings(nodes, sum(mark.rows for mark in self.marks), hooks):
            if constants is None and node in exponents:
                self._crossings.append(("old", None))
            elif constants is not None and (not ratios or any(ratio in below([node]) for ratio in ratios)):
                self._crossings.append(("advantage", constants.amax() > constants.amin()))
        if len(losses) == 1 and type(loss := losses[0]) is Tensor and loss.numel() == 1:
            rest = without_constants(loss.grad_fn, hooks)
            self._values = None if rest is None else (loss.detach().clone(), rest)

    def close(self) -> None:
        of_ratios = (each for ratio in self._ratios for each in (ratio.gradient, *ratio.choices))
        for gradient in (*of_ratios, *(term.gradient for term in self._terms or ())):
            gradient.hook.remove()

    def _constant(self) -> float | None:
        if self._values is None:
            return None
        loss, rest = map(float, self._values)
        rounding = 4 * torch.finfo(self._values[0].dtype).eps * max(abs(loss), abs(rest))
        return (loss - rest) * (abs(loss - rest) > rounding) if math.isfinite(loss - rest) else None

    def record(self, update: int, seq: int, recomputed: Recomputed | None, afresh: bool) -> Backward:
        with unobserved():
            counts = [mark.underflow.tolist() for mark in self.marks if mark.underflow is not None]
            return Backward(
                update=update,
                seq=seq,
                calls=tuple(mark.seq for mark in self.marks),
                ratios=tuple(ratio.record() for ratio in self._ratios),
                obstacle=self.obstacle,
                underflow=(sum(count[0] for count in counts), sum(count[1] for count in counts)),
                terms=None if self._terms is None else tuple(term.record() for term in self._terms),
                constant=self._constant(),
                crossed=next((what for what, differ in self._crossings if differ is None or differ), None),
                recomputed=recomputed,
                afresh=afresh,
            )
