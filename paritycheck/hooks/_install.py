"""Put every hook in place, once torch is there."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from paritycheck.hooks import _compile, _discovery, _engine_hooks, _instances, _state, _taps
from paritycheck.hooks._config import Capture


@functools.cache
def _hook_torch() -> None:
    add_param_group = torch.optim.Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_match(self: Any, *args: Any, **kwargs: Any) -> None:
        add_param_group(self, *args, **kwargs)
        _instances.find_held(self)

    torch.optim.Optimizer.add_param_group = add_and_match  # type: ignore[method-assign]
    register_optimizer_step_post_hook(_instances.after_step)
    _compile.install()
    _engine_hooks.install()


def start(capture: Capture, discover: bool) -> None:
    """Begin this process's capture. Without `discover`, only the models given to `attach` are recorded."""
    _state.begin(capture)
    _hook_torch()
    _taps.install(capture.taps)
    if discover:
        _discovery.install()
