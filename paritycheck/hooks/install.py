"""Put every hook in place, once torch is there."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from paritycheck.hooks.boot.settings import Capture
from paritycheck.hooks.capture import state
from paritycheck.hooks.engines.sglang import steps
from paritycheck.hooks.frameworks import taps
from paritycheck.hooks.model import instances
from paritycheck.hooks.recorder import compiled, discovery


@functools.cache
def _hook_torch() -> None:
    add_param_group = torch.optim.Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_match(self: Any, *args: Any, **kwargs: Any) -> None:
        add_param_group(self, *args, **kwargs)
        instances.find_held(self)

    torch.optim.Optimizer.add_param_group = add_and_match  # type: ignore[method-assign]
    register_optimizer_step_post_hook(instances.after_step)
    compiled.install()
    steps.install()


def start(capture: Capture, discover: bool) -> None:
    """Begin this process's capture. Without `discover`, only the models given to `attach` are recorded."""
    state.begin(capture)
    _hook_torch()
    taps.install(capture.taps)
    if discover:
        discovery.install()
