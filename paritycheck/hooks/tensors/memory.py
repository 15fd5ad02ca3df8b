"""Read a tensor's bytes without disturbing the run."""

import ctypes
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The recorder's own operators must not reach the run's dispatch modes: selective checkpointing counts them.
unobserved = torch._C._DisableTorchDispatch

# Slicing one view of all addresses costs a tenth of making a view for each tensor. Python refuses a view at null,
# so the byte at address n is item n - 1.
ADDRESSES = memoryview((ctypes.c_char * (2**62)).from_address(1)).cast("B").toreadonly()
# No offset into a storage is this large, and most addresses are larger.
BEYOND_OFFSETS = 1 << 42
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


def has_memory(tensor: Tensor) -> bool:
    """Sharding and offloading free a tensor's storage and leave its shape: it then lies at its offset from null."""
    start = tensor.data_ptr()
    return start > BEYOND_OFFSETS or start > tensor.storage_offset() * tensor.itemsize or tensor.numel() == 0


def memory(tensor: Tensor) -> memoryview:
    """The bytes of a dense host tensor, valid while the tensor lives. It runs no operator, and knows every dtype."""
    start = tensor.data_ptr()
    return ADDRESSES[start - 1 : start - 1 + tensor.nbytes] if start else ADDRESSES[:0]


def first_bytes(tensor: Tensor, most: int) -> bytes:
    """Empty unless they lie in the host's memory in C order."""
    if not (tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()):
        return b""
    if (start := tensor.data_ptr()) < BEYOND_OFFSETS:
        return memory(tensor)[:most].tobytes() if has_memory(tensor) else b""
    return ADDRESSES[start - 1 : start - 1 + min(most, tensor.nbytes)].tobytes()


# An array's shape, dtype and strides.
_View = tuple[tuple[int, ...], np.dtype, tuple[int, ...]]


class Strided(NamedTuple):
    """How numpy copies a strided host tensor into C order, in some half of the time that torch takes."""

    view: _View
    # For a transposed tensor, the first copy only cuts it into strips that fit the cache. This view is of that copy.
    strips: _View | None = None

    def gather(self, start: int) -> memoryview:
        shape, item, strides = self.view
        view = np.ndarray(shape, item, ADDRESSES, start - 1, strides)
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
