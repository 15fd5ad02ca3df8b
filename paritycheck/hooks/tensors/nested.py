"""Find the tensors and the plain data in arguments and results."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump.schema import Scalar
from paritycheck.dump.sites import item_site, member_site
from paritycheck.hooks.tensors.memory import unobserved

_PLAIN = (Tensor, torch.nn.Parameter)
_MAX_DEPTH = 4
_MAX_TEXT = 200
# A replay needs the DiT's own arguments whole, and some have an entry for each row.
_MAX_ARGUMENT = 1 << 16

_Rows = Callable[[str, list[Any]], list[tuple[str, Any]] | None]


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def qualified(cls: type) -> str:
    """A class's name, without the subclass that FSDP2 makes of it."""
    while cls.__bases__ and cls.__bases__[0].__name__ == "FSDPModule":
        cls = cls.__bases__[-1]
    return f"{cls.__module__}.{cls.__qualname__}"


def _ancestry(cls: type) -> frozenset[str]:
    """The names of a class and its bases, so that a library's classes are known without importing it."""
    return frozenset(base.__name__ for base in cls.__mro__)


ancestry: Callable[[type], frozenset[str]] = lru_cache(maxsize=4096)(_ancestry)


def plain(tensor: Any) -> Tensor | None:
    """The dense tensor that holds this process's elements, or None if there is none."""
    while type(tensor) not in _PLAIN:
        names = ancestry(type(tensor))
        if "DTensor" in names:
            tensor = tensor._local_tensor
        elif "AsyncCollectiveTensor" in names:
            tensor = tensor.trigger_wait()
        elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            with unobserved():
                tensor = tensor.as_subclass(Tensor)
        else:
            return None
    return None if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided else tensor


def _members(value: object) -> Mapping[Any, object] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def named_tensors(name: str, value: object, depth: int = 0, rows: _Rows | None = None) -> list[tuple[str, Any]]:
    """Each tensor in a value, under its site's name. A sequence with one tensor adds no index.

    `rows` is asked about each list. For one that has an item for each sample, it gives the tensors itself.
    """
    if isinstance(value, Tensor):
        return [(name, value)]
    if value is None or depth == _MAX_DEPTH:
        return []
    if rows and type(value) is list and (found := rows(name, value)) is not None:
        return found
    if isinstance(value, tuple | list):
        named = [(item_site(name, index), item) for index, item in enumerate(value)]
        found = [pair for site, item in named for pair in named_tensors(site, item, depth + 1, rows)]
        return [(name, found[0][1])] if len(found) == 1 else found
    named = [(member_site(name, key), item) for key, item in (_members(value) or {}).items()]
    return [pair for site, item in named for pair in named_tensors(site, item, depth + 1, rows)]


def _is_data(value: object, most: int) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= most and all(_is_data(item, most) for item in value)
    return value is None or isinstance(value, bool | int | float | str)


def scalar(value: object, most: int = _MAX_TEXT) -> Scalar:
    """A setting as JSON can hold it, or None if it is not plain data."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else str(value)
    if isinstance(value, float):
        return float(value) if value - value == 0 else str(value)
    if isinstance(value, str):
        return value[:_MAX_TEXT].encode(errors="replace").decode()
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, tuple | list) and _is_data(value, most):
        return repr(list(value))[:most]
    return None


def named_scalars(values: Mapping[Any, object], prefix: str = "") -> dict[str, Scalar]:
    found: dict[str, Scalar] = {}
    for name, value in values.items():
        if (setting := scalar(value, _MAX_ARGUMENT)) is not None:
            found[f"{prefix}{name}"] = setting
        elif isinstance(value, dict) and not prefix:
            found |= named_scalars(value, f"{name}.")
    return found
