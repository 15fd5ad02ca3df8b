"""What is recorded of one backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump.loss import Backward, Ratio, Residual, sampled_positions
from paritycheck.hooks.capture.current import guards_loss
from paritycheck.hooks.loss.graph import (
    Exponential,
    Mark,
    Node,
    Square,
    UnreadableError,
    below,
    exponentials,
    mark_checkpoints,
    marks_among,
)
from paritycheck.hooks.loss.saved import SavedHooks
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

    def record(self) -> Residual:
        return Residual(
            calls=self._calls,
            shape=self._shape,
            unscaled=self._unscaled,
            sampled=_bytes(self._sampled),
            mean_squares=_bytes(self._mean_squares),
        )


class _Ratio:
    def __init__(self, found: Exponential) -> None:
        self._fields: dict[str, Any] = {
            "calls": tuple(mark.seq for mark in found.marks),
            "dtype": dtype_name(found.tensor.dtype),
            "plain": found.plain,
            "averaged": found.averaged,
            "clip": found.clip,
        }
        self._values = found.tensor.clone()
        self._squares = [_Square(square) for square in found.squares]
        self._pulled = torch.zeros_like(self._values, dtype=torch.bool)
        self.hook = found.node.register_prehook(self._see_gradient)

    @guards_loss
    def _see_gradient(self, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None and (local := plain(gradients[0])) is not None:
            with unobserved():
                self._pulled = local.detach() != 0

    def record(self) -> Ratio:
        return Ratio(
            values=_bytes(self._values.cpu().double()),
            pulled=_bytes(self._pulled),
            residuals=tuple(square.record() for square in self._squares),
            **self._fields,
        )


class Pass:
    """Made before the backward pass, while the graph has its tensors. A GPU is not waited for until it is over."""

    def __init__(self, roots: list[Node], hooks: SavedHooks, checkpointed: dict[int, list[Mark]]) -> None:
        self.marks: list[Mark] = []
        self.obstacle: str | None = None
        self._ratios: list[_Ratio] = []
        try:
            if checkpointed:
                mark_checkpoints(roots, checkpointed)
            nodes = below(roots)
            self.marks = marks_among(nodes)
            with unobserved(), torch.no_grad():
                self._ratios = [_Ratio(found) for found in list(exponentials(nodes, hooks))]
            if not self._ratios and any("CompiledFunction" in node.name() for node in nodes if not marks_among([node])):
                self.obstacle = "part of it ran under torch.compile"
        except UnreadableError as error:
            self.obstacle = str(error)

    def close(self) -> None:
        for ratio in self._ratios:
            ratio.hook.remove()

    def record(self, update: int) -> Backward:
        with unobserved():
            counts = [mark.underflow.tolist() for mark in self.marks if mark.underflow is not None]
            return Backward(
                update=update,
                calls=tuple(mark.seq for mark in self.marks),
                ratios=tuple(ratio.record() for ratio in self._ratios),
                obstacle=self.obstacle,
                underflow=(sum(count[0] for count in counts), sum(count[1] for count in counts)),
            )
