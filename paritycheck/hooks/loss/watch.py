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
from paritycheck.hooks.loss.averages import Averages
from paritycheck.hooks.loss.backward import Pass, measure_underflow
from paritycheck.hooks.loss.graph import MARK, Mark
from paritycheck.hooks.loss.optimizers import is_adam, weights_of
from paritycheck.hooks.loss.parts import Names
from paritycheck.hooks.loss.recompute import Recomputes
from paritycheck.hooks.loss.saved import SavedHooks
from paritycheck.hooks.loss.tallies import Tallies
from paritycheck.hooks.loss.update import Step, Taken
from paritycheck.hooks.model.registry import Models
from paritycheck.hooks.model.updates import OptimizerStep, Updates
from paritycheck.hooks.tensors.memory import unobserved


@dataclass
class _OpenStep:
    step: Step
    # The step may end a window of the capture, and with it this writer's turn.
    writer: Writer
    seq: int
    # The fields of its entry that had to be read before it.
    earlier: dict[str, Any]
    # It has called another step, which is recorded in its place.
    is_outer: bool = False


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
        self._open: list[_OpenStep] = []
        self._recomputes = Recomputes(self._is_recording)
        self._tallies = Tallies(models)
        self._averages = Averages()
        # The steps of this update and of the one before, by their weights, each with its update's number.
        self._taken: dict[int, tuple[int, Taken]] = {}

    def install(self, patches: Patches) -> None:
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
            # A reentrant checkpoint runs a backward pass within the loss's.
            if torch.compiler.is_compiling() or torch._C._current_graph_task_id() != -1:
                return backward(tensors, *args, **kwargs)
            seen = self._before_backward(tensors)
            try:
                backward(tensors, *args, **kwargs)
            finally:
                if seen is not None:
                    guards_loss(seen.close)()
            self._after_backward(seen)
            return None

        patches.patch(torch.autograd, "backward", watched)
        for part in (self._hooks, self._recomputes, self._tallies):
            guards_loss(part.install)(patches)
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
        marked, self._marked = self._marked, False
        self._updates.differentiated()
        self._recomputes.forget()
        is_recording = self._is_recording(marked)
        self._tallies.before_backward(is_recording)
        if not (self._marks and is_recording):
            return None
        given = tensors if isinstance(tensors, list | tuple) else [tensors]
        losses = [each for each in given if isinstance(each, Tensor) and each.grad_fn is not None]
        return Pass(losses, self._hooks, self._checkpointed)

    @guards_loss
    def _after_backward(self, seen: Pass | None) -> None:
        writer = self._sink.writer
        afresh = self._tallies.after_backward()
        # A graph may outlive the folder that holds its calls.
        if seen and (seen.marks or seen.obstacle) and all(mark.folder == writer.path for mark in seen.marks):
            with unobserved():
                recomputed = self._recomputes.record()
            # Within a closure, the update has already been counted.
            self._write(writer, seen.record(self._updates.count + (not self._open), writer.seq, recomputed, afresh))

    @guards_loss
    def before_step(self, optimizer: Any, part: OptimizerStep) -> None:
        sink = self._sink
        if is_new := part.update != self._numbered:
            self._numbered, self._unnamed = part.update or 0, itertools.count()
            self._open.clear()
            self._checkpointed.clear()
            self._recomputes.restart()
            self._taken = {key: last for key, last in self._taken.items() if last[0] == self._numbered - 1}
        tally = None if part.has_closure else self._tallies.take(optimizer)
        if not self._is_recording():
            self._averages = Averages()
            return
        names = Names(self._models.trained())
        if (known := self._names.get(optimizer)) is not None:
            # After a forward, FSDP2 may have left gathered copies where the optimizer's weights were.
            names.weights = known.weights | names.weights
        self._names[optimizer] = names
        with unobserved(), torch.no_grad():
            step = Step(optimizer, names, sink.process.rank)
            if step.weights and not part.has_closure:
                step.read_gradients()
            earlier = tally.record(optimizer, holds=bool(part.holds)) if tally else {}
            if is_new:
                models = [(instance.number, model) for model, instance in list(self._models.instances.items())]
                trained = {id(each.tensor) for each in step.weights} if part.holds else {*names.weights}
                earlier["averages"] = tuple(self._averages.record(models, trained))
                earlier |= self._left_out(optimizer, names) if part.holds else {}
        if step.weights:
            for outer in self._open:
                earlier, outer.earlier, outer.is_outer = outer.earlier | earlier, {}, True
            self._open.append(_OpenStep(step, sink.writer, sink.writer.seq, earlier))

    @guards_loss
    def idle_step(self, optimizer: Any) -> None:
        self._tallies.take(optimizer)

    def _left_out(self, optimizer: Any, names: Names) -> dict[str, tuple[str, ...]]:
        own = {*map(id, weights_of(optimizer))}
        rest = {key: name for key, name in names.with_gradient.items() if key not in own}
        others = {other for instance in self._models.all() for other in instance.optimizers} if rest else ()
        held = {id(weight) for other in others for weight in weights_of(other)}
        return {
            "unheld": tuple(name for key, name in rest.items() if key not in held),
            "waiting": tuple(name for key, name in rest.items() if key in held),
        }

    @guards_loss
    def after_step(self, optimizer: Any, part: OptimizerStep) -> None:
        tally = self._tallies.take(optimizer) if part.has_closure else None
        if not self._open or self._open[-1].step.optimizer is not optimizer:
            return
        step = (opened := self._open.pop()).step
        with unobserved(), torch.no_grad():
            if not step.read_weights():
                return
            last, self._taken[step.key] = self._taken.get(step.key), (self._numbered, step.taken)
            if opened.is_outer:
                return
            if part.has_closure:
                step.read_gradients()
            # Adam calls its closure once, and leaves the gradient as it was given.
            if tally and is_adam(optimizer):
                opened.earlier["accumulation"] = tally.record(optimizer, holds=bool(part.holds))["accumulation"]
            entry = Update(
                number=self._numbered,
                seq=opened.seq,
                weights=step.record(self._unnamed),
                optimizer=step.describe(),
                # A closure may be called several times, and leaves the gradient of the last.
                slope=None if part.has_closure else step.slope(),
                shrunk=step.shrunk(),
                drift=step.drift_since(last[1]) if last else None,
                **opened.earlier,
            )
        self._write(opened.writer, entry)
