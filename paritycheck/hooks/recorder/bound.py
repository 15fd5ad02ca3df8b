"""Reach a DiT's forward where a library has bound it before the capture began.

accelerate's `prepare`, and the hooks of accelerate and diffusers, put a wrapper of the class's forward on the model
itself. Wrapping that from outside would miss the autocast within it, so the reference inside is replaced.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_DEPTH = 8
_Place = tuple[Any, Callable[[Any], None]]


def reach_bound_forward(model: Any) -> None:
    ours, own = type(model).forward, vars(model)
    if "forward" not in own:
        return
    original, seen = ours.__wrapped__, set()
    names = [name for name in own if name.endswith("forward")]
    places: list[_Place] = [(own[name], functools.partial(own.__setitem__, name)) for name in names]
    for _ in range(_DEPTH):
        deeper: list[_Place] = []
        for value, put in places:
            if value is original:
                put(ours)
            elif type(value) is MethodType and value.__func__ is original:
                put(MethodType(ours, value.__self__))
            elif id(value) not in seen and not _is_ours(value):
                seen.add(id(value))
                deeper += _places_in(value)
        places = deeper


def _is_ours(value: Any) -> bool:
    """A wrapper of an earlier capture serves this one too."""
    return type(value) is FunctionType and vars(value).get("_paritycheck") is value


def _places_in(value: Any) -> Iterator[_Place]:
    if type(value) is MethodType:
        yield from _places_in(value.__func__)
    elif type(value) is functools.partial:
        yield from (place for part in (value.func, *value.args) for place in _places_in(part))
    elif type(value) is FunctionType:
        if not _is_ours(value) and not hasattr(value, "_torchdynamo_orig_callable"):
            filled = [cell for cell in value.__closure__ or () if cell != CellType()]
            yield from ((cell.cell_contents, functools.partial(setattr, cell, "cell_contents")) for cell in filled)
    elif not issubclass(type(value), nn.Module | ModuleType | type):
        table = getattr(value, "__dict__", {}) if inspect.getattr_static(value, "__dict__", None) else {}
        yield from ((table[name], functools.partial(table.__setitem__, name)) for name in table if "forward" in name)
