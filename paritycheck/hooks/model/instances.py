"""The DiT objects of this process, and the optimizers that hold them."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from paritycheck.dump.schema import Side
from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import guarded
from paritycheck.hooks.model.tree import Node, Tree


@dataclass(eq=False)
class Instance:
    number: int
    side: Side | None = None
    tree: Tree | None = None
    # The calls that are open, and what their wrappers replaced.
    open_calls: int = 0
    undo: list[Any] = field(default_factory=list)
    # For each module, the forward that was last wrapped and its wrapper, which most calls can use again.
    wrappers: dict[Node, tuple[object, Any]] = field(default_factory=dict)
    # The weights' id, and the circumstances under which they were read.
    weights: tuple[str, object] | None = None
    optimizers: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)


def register(capture: Capture, model: Any) -> Instance:
    if model not in capture.instances:
        capture.instances[model] = Instance(next(capture.instance_numbers))
    return capture.instances[model]


@guarded
def find_held(capture: Capture, optimizer: Any) -> tuple[int, ...]:
    """Match parameters outside any forward: within one, FSDP2 has put gathered copies in their place."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for model, instance in list(capture.instances.items()):
        if optimizer not in instance.optimizers and not held.isdisjoint(map(id, _masters(model))):
            instance.optimizers.add(optimizer)
    return tuple(instance.number for instance in list(capture.instances.values()) if optimizer in instance.optimizers)


def _masters(model: Any) -> list[torch.Tensor]:
    # A model that is still being built has no parameters yet.
    return list(model.parameters()) if "_modules" in vars(model) else []
