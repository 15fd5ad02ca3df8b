"""The DiT objects of this process, and the optimizers that hold them."""

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from paritycheck.dump.schema import Side
from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import guarded
from paritycheck.hooks.model.sharding import flat_parameters
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.tensors.nested import ancestry

if TYPE_CHECKING:
    from paritycheck.hooks.model.versions import Version

_DEEPSPEED_GROUPS = ("fp16_groups", "bit16_groups", "bf16_groups")


@dataclass(eq=False)
class Instance:
    number: int
    side: Side | None = None
    tree: Tree | None = None
    # The calls that are open, and what their wrappers replaced.
    open_calls: int = 0
    undo: list[Any] = field(default_factory=list)
    # The modules that are watched through a wrapper on a class, by that class and their id.
    routes: dict[tuple[type, int], Node] = field(default_factory=dict)
    # For each other module, the forward that was last wrapped and its wrapper, which most calls use again.
    wrappers: dict[Node, tuple[object, Any]] = field(default_factory=dict)
    # The weights as they were last read.
    version: "Version | None" = None
    optimizers: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)


def register(capture: Capture, model: Any) -> Instance:
    if model not in capture.instances:
        capture.instances[model] = Instance(next(capture.instance_numbers))
    return capture.instances[model]


@guarded
def find_held(capture: Capture, optimizer: Any, parameters: Iterable[Any] | None = None) -> tuple[int, ...]:
    """Match parameters outside any forward: within one, FSDP2 has put gathered copies in their place.

    `parameters` are the ones that the optimizer stands for, where it steps copies of them.
    """
    held = {*map(id, parameters or (parameter for group in optimizer.param_groups for parameter in group["params"]))}
    for model, instance in list(capture.instances.items()):
        if optimizer not in instance.optimizers and not held.isdisjoint(map(id, _masters(model))):
            instance.optimizers.add(optimizer)
    return tuple(instance.number for instance in list(capture.instances.values()) if optimizer in instance.optimizers)


def find_optimizers(capture: Capture) -> None:
    """Those that were made before the capture began."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.optim.Optimizer):
            find_held(capture, candidate)
        elif "DeepSpeedOptimizer" in ancestry(type(candidate)):
            # It has put flat float32 copies in its optimizer's groups.
            own = vars(candidate)
            groups = next((own[name] for name in _DEEPSPEED_GROUPS if name in own), ())
            find_held(capture, own["optimizer"], [parameter for group in groups for parameter in group])


def _masters(model: Any) -> list[torch.Tensor]:
    # A model that is still being built has no parameters yet.
    if "_modules" not in vars(model):
        return []
    return [*model.parameters(), *(flat for module in model.modules() for flat in flat_parameters(module))]
