"""Record each step of an optimizer."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import current, guarded
from paritycheck.hooks.model.instances import find_held


def _is_idle(optimizer: Any) -> bool:
    """A step at a rate of zero changes no weight. `get_optimizer_state_dict` takes one, and so does a warm-up."""
    return all((rate := group.get("lr")) is not None and float(rate) == 0 for group in optimizer.param_groups)


@guarded
def _record_update(optimizer: Any) -> None:
    if (capture := current()) and capture.instances and not _is_idle(optimizer) and capture.has_budget():
        capture.update(find_held(capture, optimizer) or ())


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        # A compiled step must leave its graph to be counted. The optimizer's arithmetic is over by now.
        torch.compiler.disable(_record_update)(optimizer)
    else:
        _record_update(optimizer)


def install(capture: Capture) -> None:
    add_param_group = torch.optim.Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_match(self: Any, *args: Any, **kwargs: Any) -> None:
        add_param_group(self, *args, **kwargs)
        find_held(capture, self)

    capture.patch(torch.optim.Optimizer, "add_param_group", add_and_match)
    capture.undo.enter_context(register_optimizer_step_post_hook(_after_step))
