"""The hooks on backward passes and optimizers."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from paritycheck.dump.loss import Backward, Update, encode_entry
from paritycheck.dump.writer import Writer
from paritycheck.hooks.capture.capture import LOSS, Capture
from paritycheck.hooks.capture.current import current, guards_loss, note
from paritycheck.hooks.loss.backward import Pass, measure_underflow
from paritycheck.hooks.loss.graph import MARK, Mark
from paritycheck.hooks.loss.parts import Names
from paritycheck.hooks.loss.saved import SavedHooks
from paritycheck.hooks.loss.update import Step
from paritycheck.hooks.tensors.memory import unobserved


@dataclass(frozen=True)
class _OpenStep:
    step: Step
    # The step may end a window of the capture, and with it this writer's turn.
    writer: Writer
    seq: int
    # The closure computes the gradients, so they are there only afterwards.
    has_closure: bool


class LossWatch:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        # Each is kept alive by its call's graph. With none, a backward pass is not looked at.
        self._marks: weakref.WeakSet[Mark] = weakref.WeakSet()
        # A call was recorded since the last backward pass.
        self._marked = False
        self._checkpointed: dict[int, list[Mark]] = {}
        self._files = itertools.count()
        self._updates = 0
        self._unnamed = itertools.count()
        # A gradient has been computed since the last update.
        self._fresh = False
        self._hooks = SavedHooks()
        self._names: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()
        self._open: _OpenStep | None = None

    def install(self) -> None:
        capture, backward = self._capture, torch.autograd.backward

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

        capture.patch(torch.autograd, "backward", watched)
        self._hooks.install(capture)
        capture.undo.enter_context(register_optimizer_step_pre_hook(self._pre_hook))
        capture.undo.enter_context(register_optimizer_step_post_hook(self._post_hook))

    @guards_loss
    def mark(self, outputs: Sequence[Tensor], rows: int, seq: int) -> None:
        """Leave the number of a call's record on its outputs' graph."""
        mark = Mark(self._capture.writer.path, seq, rows)
        self._marks.add(mark)
        self._marked = self._fresh = True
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
        wanted = current() is self._capture and LOSS not in self._capture.lost and (marked or self._capture.recording)
        return wanted and not capturing and self._capture.has_budget()

    def _write(self, writer: Writer, entry: Backward | Update) -> None:
        with self._capture.lock:
            if not (self._capture.stopped or LOSS in self._capture.lost):
                writer.add_file(*encode_entry(next(self._files), entry))

    @guards_loss
    def _before_backward(self, tensors: Any) -> Pass | None:
        # A reentrant checkpoint runs a backward pass within the loss's.
        if torch._C._current_graph_task_id() != -1:
            return None
        marked, self._marked, self._fresh = self._marked, False, True
        if not self._marks or not self._is_recording(marked):
            return None
        given = tensors if isinstance(tensors, list | tuple) else [tensors]
        roots = [each.grad_fn for each in given if isinstance(each, Tensor) and each.grad_fn is not None]
        return Pass(roots, self._hooks, self._checkpointed)

    @guards_loss
    def _after_backward(self, seen: Pass) -> None:
        writer = self._capture.writer
        # A graph may outlive the folder that holds its calls.
        if (seen.marks or seen.obstacle) and all(mark.folder == writer.path for mark in seen.marks):
            self._write(writer, seen.record(self._updates + 1))

    def _pre_hook(self, optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._before_step(optimizer, any(callable(given) for given in (*args, *kwargs.values())))

    def _post_hook(self, optimizer: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(note)("The optimizer ran under torch.compile: its gradients were not recorded.")
        else:
            self._after_step(optimizer)

    @guards_loss
    def _before_step(self, optimizer: Any, has_closure: bool) -> None:
        """Where one optimizer's step calls another's, the inner one is recorded."""
        self._open = None
        capture = self._capture
        # GradScaler calls a fused optimizer even when it must skip the step. Asking makes the host wait for a GPU.
        skipped = getattr(optimizer, "found_inf", None)
        if not capture.instances or (isinstance(skipped, Tensor) and capture.recording and skipped.item()):
            return
        if not (self._fresh or has_closure) and not any(group.get("lr", 1) for group in optimizer.param_groups):
            # torch takes such a step only to make the optimizer's state.
            return
        models = {model: bool(instance.optimizers) for model, instance in list(capture.instances.items())}
        holds = any(optimizer in instance.optimizers for instance in list(capture.instances.values()))
        # An optimizer that steps master copies holds no DiT. Beside one that does, it trains something else.
        if not holds and (any(models.values()) or not capture.process.device):
            return
        if self._fresh or has_closure:
            self._updates, self._unnamed, self._fresh = self._updates + 1, itertools.count(), False
            self._checkpointed.clear()
        if not self._is_recording():
            return
        names = Names([model for model, held in models.items() if held] or list(models))
        if (earlier := self._names.get(optimizer)) is not None:
            # After a forward, FSDP2 may have left gathered copies where the optimizer's weights were.
            names.weights = earlier.weights | names.weights
        self._names[optimizer] = names
        with unobserved(), torch.no_grad():
            step = Step(optimizer, names, capture.process.rank)
            if step.weights and not has_closure:
                step.read_gradients()
        self._open = _OpenStep(step, capture.writer, capture.writer.seq, has_closure) if step.weights else None

    @guards_loss
    def _after_step(self, optimizer: Any) -> None:
        opened = self._open
        if opened is None or opened.step.optimizer is not optimizer:
            return
        self._open = None
        with unobserved(), torch.no_grad():
            if opened.has_closure:
                opened.step.read_gradients()
                self._fresh = False
            weights = opened.step.record(self._unnamed)
        if weights:
            self._write(opened.writer, Update(number=self._updates, seq=opened.seq, weights=weights))
