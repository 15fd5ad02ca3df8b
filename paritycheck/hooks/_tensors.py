"""Find the tensors in arguments and results, and read their bytes without disturbing the run."""

import ctypes
import dataclasses
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump._schema import Scalar

# The recorder's own operators must not reach the run's dispatch modes: selective checkpointing counts them.
unobserved = torch._C._DisableTorchDispatch

_PLAIN = (Tensor, torch.nn.Parameter)
# Slicing one view of all addresses costs a tenth of making a view for each tensor. Python refuses a view at null.
_ADDRESSES = memoryview((ctypes.c_char * (2**62)).from_address(1)).cast("B").toreadonly()
_BEYOND_OFFSETS = 1 << 42
_MAX_DEPTH = 4
_MAX_TEXT = 200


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


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def dense(tensor: Tensor) -> Tensor:
    """The same elements, laid out in C order."""
    if is_dense(tensor):
        return tensor
    with unobserved():
        tensor = tensor.detach()
        if tensor.dim() == 3 and len(tensor) == 1:
            # On a CPU, torch transposes in blocks only what has two dimensions.
            return tensor[0].clone(memory_format=torch.contiguous_format)[None]
        return tensor.clone(memory_format=torch.contiguous_format)


def on_host(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    with unobserved():
        return tensor.detach().cpu()


def has_memory(tensor: Tensor) -> bool:
    """Sharding and offloading free a tensor's storage and leave its shape: it then lies at its offset from null."""
    start = tensor.data_ptr()
    return start > _BEYOND_OFFSETS or start > tensor.storage_offset() * tensor.itemsize or tensor.numel() == 0


def memory(tensor: Tensor) -> memoryview:
    """The bytes of a dense host tensor, valid while the tensor lives. It runs no operator, and knows every dtype."""
    start = tensor.data_ptr()
    return _ADDRESSES[start - 1 : start - 1 + tensor.nbytes] if start else _ADDRESSES[:0]


def _members(value: object) -> Mapping[Any, object] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def named_tensors(name: str, value: object, depth: int = 0) -> list[tuple[str, Tensor]]:
    """Each tensor in a value, under its site's name. A sequence with one tensor adds no index."""
    if isinstance(value, Tensor):
        return [(name, value)]
    if value is None or depth == _MAX_DEPTH:
        return []
    if isinstance(value, tuple | list):
        found = [
            pair for index, item in enumerate(value) for pair in named_tensors(f"{name}[{index}]", item, depth + 1)
        ]
        return [(name, found[0][1])] if len(found) == 1 else found
    members = _members(value) or {}
    return [pair for key, item in members.items() for pair in named_tensors(f"{name}.{key}", item, depth + 1)]


def _is_data(value: object) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= _MAX_TEXT and all(map(_is_data, value))
    return value is None or isinstance(value, bool | int | float | str)


def scalar(value: object) -> Scalar:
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
    if isinstance(value, tuple | list) and _is_data(value):
        return repr(list(value))[:_MAX_TEXT]
    return None


def named_scalars(values: Mapping[Any, object], prefix: str = "") -> dict[str, Scalar]:
    found: dict[str, Scalar] = {}
    for name, value in values.items():
        if (setting := scalar(value)) is not None:
            found[f"{prefix}{name}"] = setting
        elif isinstance(value, dict) and not prefix:
            found |= named_scalars(value, f"{name}.")
    return found
