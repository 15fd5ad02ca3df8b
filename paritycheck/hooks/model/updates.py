"""The observer of updates, and the one place that decides what an update is.

An update is all the steps that optimizers take on a DiT between two uses of it, since several optimizers, or
DeepSpeed's groups, may step one after another. A step that GradScaler skips belongs to none.
"""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from paritycheck.hooks.capture.current import current, guarded, guards_updates, note
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import UPDATES, Sink
from paritycheck.hooks.model.registry import Models


@dataclass(frozen=True)
class OptimizerStep:
    # The numbers of the DiTs whose parameters it holds.
    holds: tuple[int, ...]
    # The number of the update that it is a part of, from 1. None for a step that trains no DiT.
    update: int | None
    # The closure computes the gradients, so they are there only afterwards.
    has_closure: bool


class Listener(Protocol):
    """Told of the steps that are a part of an update."""

    def before_step(self, optimizer: Any, step: OptimizerStep) -> None: ...

    def after_step(self, optimizer: Any, step: OptimizerStep) -> None: ...

    def idle_step(self, optimizer: Any) -> None:
        """Of a DiT's optimizer, at a rate of zero and outside any update."""


def _is_idle(optimizer: Any) -> bool:
    """A step at a rate of zero changes no weight. `get_optimizer_state_dict` takes one, and so does a warm-up."""
    return all((rate := group.get("lr")) is not None and float(rate) == 0 for group in optimizer.param_groups)


class Updates:
    """After a fault here, every step counts as an update of every DiT. With none, off-policy rows would be faults."""

    def __init__(self, sink: Sink, models: Models) -> None:
        self._sink, self._models = sink, models
        self.count = 0
        self.listener: Listener | None = None
        # Since the last update: a DiT was called, and a gradient was computed or is about to be.
        self._called = self._differentiated = False
        # A step with a closure has begun, and has not yet called it. It may hand it on to another optimizer's step.
        self._closure_is_due = False
        # The last update that changed the weights.
        self._applied = 0
        # One optimizer's step may call another's, or its own base class's. None stands for a skipped step.
        self._running: weakref.WeakKeyDictionary[Any, list[OptimizerStep | None]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        add_param_group = torch.optim.Optimizer.add_param_group

        @functools.wraps(add_param_group)
        def add_and_match(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            add_param_group(optimizer, *args, **kwargs)
            self._models.find_held(optimizer)

        patches.patch(torch.optim.Optimizer, "add_param_group", add_and_match)
        patches.undo.enter_context(register_optimizer_step_pre_hook(self._pre_hook))
        patches.undo.enter_context(register_optimizer_step_post_hook(self._post_hook))

    def called(self) -> None:
        self._called, self._closure_is_due = True, False

    def differentiated(self) -> None:
        self._differentiated = True

    def _pre_hook(self, optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._before(optimizer, any(callable(given) for given in (*args, *kwargs.values())))

    def _post_hook(self, optimizer: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            # A compiled step must leave its graph to be counted. The optimizer's arithmetic is over by now.
            torch.compiler.disable(self._after)(optimizer, compiled=True)
        else:
            self._after(optimizer, compiled=False)

    def _is_lost(self) -> bool:
        return current() is self._sink and UPDATES in self._sink.lost

    @guarded
    def _after(self, optimizer: Any, compiled: bool) -> None:
        if not self._is_lost():
            (self._close_compiled if compiled else self._close)(optimizer)
        if self._is_lost() and (every := tuple(instance.number for instance in self._models.all())):
            self._write(OptimizerStep(every, self._count(has_gradient=False), has_closure=False))

    def _count(self, has_gradient: bool) -> int:
        self.count += has_gradient or self._differentiated or self._called
        self._called = self._differentiated = False
        return self.count

    def _step_of(self, optimizer: Any, has_closure: bool) -> OptimizerStep | None:
        sink, models = self._sink, self._models
        if current() is not sink or not models.instances:
            return None
        # GradScaler calls a fused optimizer even when it must skip the step. Asking makes the host wait for a GPU.
        skipped = getattr(optimizer, "found_inf", None)
        if isinstance(skipped, Tensor) and sink.recording and skipped.item():
            return None
        holds = models.find_held(optimizer) or ()
        # An optimizer that steps master copies holds no DiT. Beside one that does, it trains something else.
        on_a_dit = bool(holds) or bool(sink.process.device and not models.any_held)
        has_gradient = self._differentiated or has_closure
        # An idle step with no gradient is one that torch takes only to make the optimizer's state.
        if not on_a_dit or (not has_gradient and _is_idle(optimizer)):
            return OptimizerStep(holds, None, has_closure)
        is_handed_on, self._closure_is_due = has_closure and self._closure_is_due, has_closure
        return OptimizerStep(holds, self._count(has_gradient and not is_handed_on), has_closure)

    @guards_updates
    def _before(self, optimizer: Any, has_closure: bool) -> None:
        if self._is_lost():
            return
        step = self._step_of(optimizer, has_closure)
        self._running.setdefault(optimizer, []).append(step)
        if self.listener and step and step.update is not None:
            self.listener.before_step(optimizer, step)
        elif self.listener and step and step.holds:
            self.listener.idle_step(optimizer)

    @guards_updates
    def _close(self, optimizer: Any) -> None:
        steps = self._running.get(optimizer)
        if not steps or (step := steps.pop()) is None:
            return
        if step.update is not None:
            self._called = self._differentiated = self._closure_is_due = False
        self._record(optimizer, step)
        if self.listener and step.update is not None:
            self.listener.after_step(optimizer, step)

    @guards_updates
    def _close_compiled(self, optimizer: Any) -> None:
        steps = self._running.get(optimizer)
        if step := steps.pop() if steps else self._step_of(optimizer, has_closure=False):
            self._record(optimizer, step)
        if self.listener:
            note("The optimizer ran under torch.compile: its gradients were not recorded.")

    def _record(self, optimizer: Any, step: OptimizerStep) -> None:
        if not _is_idle(optimizer):
            self._write(step)

    def _write(self, step: OptimizerStep) -> None:
        sink = self._sink
        if not sink.has_budget():
            return
        sink.write_update(step.holds)
        if sink.windows and step.update is not None and step.update != self._applied:
            self._applied = step.update
            sink.windows.rounds.update()
