"""Read a tensor's bytes without disturbing the run."""

import functools
import math
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The recorder's own operators must not reach the run's dispatch modes: selective checkpointing counts them.
unobserved = torch._C._DisableTorchDispatch

# The largest item that numpy allows.
_LONGEST_RUN = 2**31 - 1
_CACHE_LINE = 64


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def dense(tensor: Tensor) -> Tensor:
    """The same elements, laid out in C order."""
    if is_dense(tensor):
        return tensor
    with unobserved():
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def on_host(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    with unobserved():
        return tensor.detach().cpu()


@functools.lru_cache(maxsize=4096)
def _view(address: int, size: int) -> memoryview:
    """A storage's bytes. Allocators reuse addresses, so most views are made once; a view keeps nothing alive.

    `Tensor.numpy` would forbid resizing the storage for good, which breaks FSDP, and DLPack costs ten times as much.
    """
    if not address:
        return memoryview(b"")
    interface = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).data


def storage_from(tensor: Tensor) -> memoryview:
    """A host tensor's storage from its first element on, valid while the tensor lives. It runs no operator."""
    storage = tensor.untyped_storage()
    view, offset = _view(storage.data_ptr(), storage.nbytes()), tensor.storage_offset()
    return view[offset * tensor.itemsize :] if offset else view


def extent(tensor: Tensor) -> int:
    """The bytes from the start of a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def has_memory(tensor: Tensor) -> bool:
    """Sharding and offloading free a tensor's storage, and leave its shape."""
    storage, needed = tensor.untyped_storage(), extent(tensor)
    room = storage.nbytes() - tensor.storage_offset() * tensor.itemsize
    return not needed or bool(room >= needed and storage.data_ptr())


def memory(tensor: Tensor) -> memoryview:
    """The bytes of a dense host tensor, of any dtype."""
    return storage_from(tensor)[: tensor.nbytes]


def copy_of(tensor: Tensor) -> np.ndarray:
    """The bytes of a dense tensor, wherever it is."""
    host = on_host(tensor)
    return np.array(memory(host), np.uint8)


# An array's shape, dtype and strides.
_View = tuple[tuple[int, ...], np.dtype, tuple[int, ...]]


class Strided(NamedTuple):
    """How numpy copies a strided host tensor into C order, in some half of the time that torch takes."""

    view: _View
    # For a transposed tensor, the first copy only cuts it into strips that fit the cache. This view is of that copy.
    strips: _View | None = None

    def gather(self, storage: memoryview) -> memoryview:
        shape, item, strides = self.view
        view = np.ndarray(shape, item, storage, 0, strides)
        if self.strips:
            shape, item, strides = self.strips
            view = np.ndarray(shape, item, view.tobytes(), 0, strides)
        return memoryview(view.tobytes())


def _item(size: int) -> np.dtype:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def strided(tensor: Tensor) -> Strided:
    run = tensor.itemsize
    outer = [(size, stride * run) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    while outer[1:] and outer[-1][1] == run and run * outer[-1][0] <= _LONGEST_RUN:
        run *= outer.pop()[0]
    shape, strides = zip(*outer, strict=True)
    height = 2 * _CACHE_LINE // run
    if len(shape) < 2 or strides[-2] != run or height < 2 or shape[-2] % height:
        return Strided((shape, _item(run), strides))
    strip, count, width = height * run, shape[-2] // height, shape[-1]
    return Strided(
        ((*shape[:-2], count, width), _item(strip), (*strides[:-2], strip, strides[-1])),
        ((math.prod(shape[:-2]) * count, height, width), _item(run), (width * strip, run, strip)),
    )
