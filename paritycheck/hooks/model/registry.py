"""The DiT objects of this process, and the optimizers that hold them."""

import gc
import itertools
import weakref
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from paritycheck.dump.schema import Side
from paritycheck.hooks.capture.current import guards_updates
from paritycheck.hooks.engines.protocol import Engine
from paritycheck.hooks.model.sharding import flat_parameters
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.model.versions import Weighed
from paritycheck.hooks.model.weights import KnownFacts
from paritycheck.hooks.tensors.nested import ancestry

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
    weighed: Weighed = field(default_factory=Weighed)
    optimizers: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)


class Models:
    """It holds models and optimizers weakly, so that capture keeps none alive."""

    def __init__(self, engines: tuple[Engine, ...]) -> None:
        self.engines = engines
        self.instances: MutableMapping[Any, Instance] = weakref.WeakKeyDictionary()
        self.weight_facts: KnownFacts = {}
        self._numbers = itertools.count()

    def register(self, model: Any) -> Instance:
        if model not in self.instances:
            self.instances[model] = Instance(next(self._numbers))
        return self.instances[model]

    def all(self) -> list[Instance]:
        return list(self.instances.values())

    @property
    def any_held(self) -> bool:
        return any(instance.optimizers for instance in self.all())

    def trained(self) -> list[Any]:
        """The models that an optimizer holds. Where none is held, an optimizer may step copies of any."""
        every = list(self.instances.items())
        return [model for model, instance in every if instance.optimizers] or [model for model, _ in every]

    @guards_updates
    def find_held(self, optimizer: Any, parameters: Iterable[Any] | None = None) -> tuple[int, ...]:
        """Match parameters outside any forward: within one, FSDP2 has put gathered copies in their place.

        `parameters` are the ones that the optimizer stands for, where it steps copies of them.
        """
        held = {*map(id, parameters or (each for group in optimizer.param_groups for each in group["params"]))}
        for model, instance in list(self.instances.items()):
            if optimizer not in instance.optimizers and not held.isdisjoint(map(id, _masters(model))):
                instance.optimizers.add(optimizer)
        return tuple(instance.number for instance in self.all() if optimizer in instance.optimizers)

    def find_optimizers(self) -> None:
        """Those that were made before the capture began."""
        for candidate in gc.get_objects():
            if issubclass(type(candidate), torch.optim.Optimizer):
                self.find_held(candidate)
            elif "DeepSpeedOptimizer" in ancestry(type(candidate)):
                # It has put flat float32 copies in its optimizer's groups.
                own = vars(candidate)
                groups = next((own[name] for name in _DEEPSPEED_GROUPS if name in own), ())
                self.find_held(own["optimizer"], [parameter for group in groups for parameter in group])


def _masters(model: Any) -> list[torch.Tensor]:
    # A model that is still being built has no parameters yet.
    if "_modules" not in vars(model):
        return []
    return [*model.parameters(), *(flat for module in model.modules() for flat in flat_parameters(module))]
