"""The DiT objects of this process, and the optimizers that hold them."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from paritycheck.dump.schema import Side
from paritycheck.hooks.capture.state import current, guarded
from paritycheck.hooks.model.tree import Node, Tree

_numbers = itertools.count()


@dataclass(eq=False)
class Instance:
    number: int = field(default_factory=lambda: next(_numbers))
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
    # Cond that the engine gave the DiT before the call, by the key that the call passes in its place.
    prepared: dict[object, dict[str, Any]] = field(default_factory=dict)


instances: "weakref.WeakKeyDictionary[Any, Instance]" = weakref.WeakKeyDictionary()


def register(model: Any) -> Instance:
    if model not in instances:
        instances[model] = Instance()
    return instances[model]


@guarded
def find_held(optimizer: Any) -> tuple[int, ...]:
    """Match parameters outside any forward: within one, FSDP2 has put gathered copies in their place."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for model, instance in list(instances.items()):
        if optimizer not in instance.optimizers and not held.isdisjoint(map(id, _masters(model))):
            instance.optimizers.add(optimizer)
    return tuple(instance.number for instance in list(instances.values()) if optimizer in instance.optimizers)


def _masters(model: Any) -> list[torch.Tensor]:
    # A model that is still being built has no parameters yet.
    return list(model.parameters()) if "_modules" in vars(model) else []


@guarded
def _record_update(optimizer: Any) -> None:
    if instances and (state := current()) and state.has_room():
        state.optimizer_steps += 1
        state.write(kind="update", side=state.capture.side, holds=find_held(optimizer) or ())


def after_step(optimizer: Any, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        # A compiled step must leave its graph to be counted. The optimizer's arithmetic is over by now.
        torch.compiler.disable(_record_update)(optimizer)
    else:
        _record_update(optimizer)
