"""Name a call's arguments, at a fraction of what `inspect` would cost for each module of each call."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    order: dict[str, int]
    # For each way of calling, the place and name of each argument.
    _orders: dict[tuple, list[tuple[int, str]]] = field(default_factory=dict)

    @staticmethod
    def of(function: Callable[..., Any], skip: int = 0) -> "Signature":
        try:
            parameters = list(inspect.signature(function).parameters.values())[skip:]
        except (TypeError, ValueError):
            parameters = []
        positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        return Signature(positional, {parameter.name: index for index, parameter in enumerate(parameters)})

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The given arguments by name, in the signature's order."""
        values = (*args, *kwargs.values())
        if (pattern := (len(args), *kwargs)) not in self._orders:
            names = [*self.positional[: len(args)], *map(str, range(len(self.positional), len(args)))]
            keywords = sorted(enumerate(kwargs, len(args)), key=lambda item: self.order.get(item[1], len(self.order)))
            self._orders[pattern] = [*enumerate(names), *keywords]
        return {name: values[place] for place, name in self._orders[pattern]}


@functools.lru_cache(maxsize=1024)
def forward_signature(forward: Callable[..., Any]) -> Signature:
    """That of a class's `forward`, without `self`."""
    return Signature.of(forward, skip=1)
