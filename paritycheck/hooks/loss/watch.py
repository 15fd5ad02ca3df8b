"""The observer of the loss: its backward passes, and the gradients that each update is given."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump.loss import Backward, Update, encode_entry
from paritycheck.dump.writer import Writer
from paritycheck.hooks.capture.current import current, guards_loss
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import LOSS, Sink
from paritycheck.hooks.loss.backward import Pass, measure_underflow
from paritycheck.hooks.loss.graph import MARK, Mark
from paritycheck.hooks.loss.parts import Names
from paritycheck.hooks.loss.saved import SavedHooks
from paritycheck.hooks.loss.update import Step
from paritycheck.hooks.model.registry import Models
from paritycheck.hooks.model.updates import OptimizerStep, Updates
from paritycheck.hooks.tensors.memory import unobserved


@dataclass(frozen=True)
class _OpenStep:
    step: Step
    # The step may end a window of the capture, and with it this writer's turn.
    writer: Writer
    seq: int


class LossWatch:
    def __init__(self, sink: Sink, models: Models, updates: Updates) -> None:
        self._sink, self._models, self._updates = sink, models, updates
        # Each is kept alive by its call's graph. With none, a backward pass is not looked at.
        self._marks: weakref.WeakSet[Mark] = weakref.WeakSet()
        # A call was recorded since the last backward pass.
        self._marked = False
        self._checkpointed: dict[int, list[Mark]] = {}
        self._files = itertools.count()
        # The update whose tensors without a name are being numbered.
        self._numbered, self._unnamed = 0, itertools.count()
        self._hooks = SavedHooks()
        self._names: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()
        self._open: _OpenStep | None = None

    def install(self, patches: Patches) -> None:
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
            seen = None if torch.compiler.is_compiling() else self._before_backward(tensors)
            if seen is None:
                return backward(tensors, *args, **kwargs)
            try:
                backward(tensors, *args, **kwargs)
            finally:
                guards_loss(seen.close)()
            self._after_backward(seen)
            return None

        patches.patch(torch.autograd, "backward", watched)
        self._hooks.install(patches)
        self._updates.listener = self

    @guards_loss
    def mark(self, outputs: Sequence[Tensor], rows: int, seq: int) -> None:
        """Leave the number of a call's record on its outputs' graph."""
        mark = Mark(self._sink.writer.path, seq, rows)
        self._marks.add(mark)
        self._marked = True
        self._updates.differentiated()
        if not torch.is_grad_enabled():
            # A reentrant checkpoint has made its node, and no other is made until its function returns.
            self._checkpointed.setdefault(torch._C._autograd._get_sequence_nr() - 1, []).append(mark)
        for index, output in enumerate(outputs):
            if output.grad_fn is not None:
                output.grad_fn.metadata[MARK] = [mark]  # type: ignore[index]
                if index == 0 and output.dtype == torch.float16:
                    output.register_hook(functools.partial(guards_loss(measure_underflow), mark))

    def _is_recording(self, marked: bool = False) -> bool:
        """A loss belongs to a window if one of its calls did, even where a later call was left out."""
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        wanted = current() is self._sink and LOSS not in self._sink.lost and (marked or self._sink.recording)
        return wanted and not capturing and self._sink.has_budget()

    def _write(self, writer: Writer, entry: Backward | Update) -> None:
        with self._sink.lock:
            if not (self._sink.stopped or LOSS in self._sink.lost):
                writer.add_file(*encode_entry(next(self._files), entry))

    @guards_loss
    def _before_backward(self, tensors: Any) -> Pass | None:
        # A reentrant checkpoint runs a backward pass within the loss's.
        if torch._C._current_graph_task_id() != -1:
            return None
        marked, self._marked = self._marked, False
        self._updates.differentiated()
        if not self._marks or not self._is_recording(marked):
            return None
        given = tensors if isinstance(tensors, list | tuple) else [tensors]
        roots = [each.grad_fn for each in given if isinstance(each, Tensor) and each.grad_fn is not None]
        return Pass(roots, self._hooks, self._checkpointed)

    @guards_loss
    def _after_backward(self, seen: Pass) -> None:
        writer = self._sink.writer
        # A graph may outlive the folder that holds its calls.
        if (seen.marks or seen.obstacle) and all(mark.folder == writer.path for mark in seen.marks):
            self._write(writer, seen.record(self._updates.count + 1))

    @guards_loss
    def before_step(self, optimizer: Any, part: OptimizerStep) -> None:
        """Where one optimizer's step calls another's, the inner one is recorded."""
        self._open, sink = None, self._sink
        if part.update != self._numbered:
            self._numbered, self._unnamed = part.update or 0, itertools.count()
            self._checkpointed.clear()
        if not self._is_recording():
            return
        names = Names(self._models.trained())
        if (earlier := self._names.get(optimizer)) is not None:
            # After a forward, FSDP2 may have left gathered copies where the optimizer's weights were.
            names.weights = earlier.weights | names.weights
        self._names[optimizer] = names
        with unobserved(), torch.no_grad():
            step = Step(optimizer, names, sink.process.rank)
            if step.weights and not part.has_closure:
                step.read_gradients()
        self._open = _OpenStep(step, sink.writer, sink.writer.seq) if step.weights else None

    @guards_loss
    def after_step(self, optimizer: Any, part: OptimizerStep) -> None:
        opened = self._open
        if opened is None or opened.step.optimizer is not optimizer:
            return
        self._open = None
        with unobserved(), torch.no_grad():
            if part.has_closure:
                opened.step.read_gradients()
            weights = opened.step.record(self._unnamed)
        if weights:
            self._write(opened.writer, Update(number=self._numbered, seq=opened.seq, weights=weights))
