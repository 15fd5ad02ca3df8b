"""Keep a tally for each optimizer of a DiT, and tell it of the backward passes and the clips."""

import functools
import weakref
from typing import Any

import torch

from paritycheck.hooks.capture.current import guards_loss
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.loss.accumulation import Reading, Tally
from paritycheck.hooks.loss.optimizers import weights_of
from paritycheck.hooks.loss.parts import named_weights
from paritycheck.hooks.model.registry import Models
from paritycheck.hooks.tensors.memory import unobserved


class Tallies:
    def __init__(self, models: Models) -> None:
        self._models = models
        # By optimizer. Until one is known to hold a DiT, the DiTs' own weights are followed under this object.
        # None stands for an update of which a backward pass was not followed.
        self._open: weakref.WeakKeyDictionary[Any, Tally | None] = weakref.WeakKeyDictionary()
        self._began: list[tuple[Tally, Reading]] = []
        self._has_stepped = False

    def install(self, patches: Patches) -> None:
        module: Any = torch.nn.utils.clip_grad
        clip, rescale = module._clip_grads_with_norm_, torch.amp.GradScaler.update

        # `clip_grad_norm_` looks this one up on every call, under whatever name the program imported it.
        @functools.wraps(clip)
        def clipping(parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
            began = None if torch.compiler.is_compiling() else self._before_clip(parameters)
            result = clip(parameters, max_norm, *args, **kwargs)
            if began:
                self._add_clip(max_norm, began)
            return result

        @functools.wraps(rescale)
        def update(*args: Any, **kwargs: Any) -> None:
            # The backward passes of a step that was skipped are rightly thrown away.
            if args[0].is_enabled():
                self._open.clear()
            return rescale(*args, **kwargs)

        patches.patch(module, "_clip_grads_with_norm_", clipping)
        patches.patch(torch.nn.utils, "clip_grads_with_norm_", clipping)
        patches.patch(torch.amp.GradScaler, "update", update)

    def _whole(self) -> list[Tally]:
        return [tally for tally in self._open.values() if tally and tally.is_whole]

    @guards_loss
    def _before_clip(self, parameters: Any) -> list[tuple[Tally, Reading]]:
        # To look into an iterator would be to use it up.
        copies, unheld = parameters if isinstance(parameters, list | tuple) else (), self._open.get(self)
        with unobserved():
            return [(tally, tally.read_clipped(copies if tally is unheld else ())) for tally in self._whole()]

    @guards_loss
    def _add_clip(self, limit: Any, began: list[tuple[Tally, Reading]]) -> None:
        with unobserved():
            for tally, reading in began:
                tally.add_clip(float(limit), reading)

    def before_backward(self, is_recording: bool) -> None:
        owners: list[Any] = [optimizer for instance in self._models.all() for optimizer in instance.optimizers]
        for owner in owners or [self]:
            if not is_recording:
                self._open[owner] = None
            elif owner not in self._open:
                self._open[owner] = Tally(self._weights(owner), self._has_stepped)
        with unobserved():
            self._began = [(tally, tally.read()) for tally in self._whole()]

    def _weights(self, owner: Any) -> list[torch.Tensor]:
        if owner is self:
            return [w for model in self._models.trained() for _, w in named_weights(model) if w.requires_grad]
        every = weights_of(owner)
        # A program may freeze one adapter while it runs another, and leave it so until the step.
        return [weight for weight in every if weight.requires_grad] or every

    def after_backward(self) -> bool:
        """Returns whether the pass began afresh."""
        began, self._began = self._began, []
        with unobserved():
            return sum(tally.add_pass(reading) for tally, reading in began) > 0

    def take(self, optimizer: Any) -> Tally | None:
        """End the tally that a step uses. A step within a backward pass follows no plain sum."""
        self._has_stepped = True
        own, unheld = self._open.pop(optimizer, None), self._open.pop(self, None)
        return None if torch._C._current_graph_task_id() != -1 else own or unheld
