"""Notice that weights have changed, at a small part of the cost of reading them.

torch counts writes to a tensor, but not those through `.data`, which is how an EMA is swapped in and how updates are
written by hand. So each call also looks at some of every weight's elements.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from paritycheck.hooks.model.sharding import flat_parameters, in_flat_parameter, local_shard
from paritycheck.hooks.tensors import device
from paritycheck.hooks.tensors.memory import extent, has_memory, storage_from, unobserved

# On the host, a model up to this size is looked at whole. Of a larger one, each weight's ends and middle are.
_WHOLE_BYTES = 1 << 20
_SPAN = 128
_ELEMENTS_ON_DEVICE = 256
_VERSION, _SIZE = attrgetter("_version"), attrgetter("nbytes")

# To be called once the queues are collected.
Later = Callable[[], int]


def _spans(tensor: Tensor, whole: bool) -> tuple[memoryview, ...] | None:
    """None for a tensor that must be looked at on its device."""
    if not has_memory(tensor) or not tensor.numel():
        return ()
    if not tensor.is_cpu or device.hashes_on_device(tensor):
        return None
    data = storage_from(tensor)[: min(extent(tensor), tensor.nbytes)]
    if whole or len(data) <= 3 * _SPAN:
        return (data,)
    return data[:_SPAN], data[len(data) // 2 :][:_SPAN], data[-_SPAN:]


def queue_elements(tensors: Iterable[Tensor], queues: device.Queues) -> Later:
    """A digest of evenly spaced elements of each tensor. They are joined on the device, in one operator a dtype."""
    groups: dict[object, list[Tensor]] = defaultdict(list)
    with unobserved(), torch.no_grad():
        for tensor in tensors:
            length = tensor.numel() if tensor.is_contiguous() else extent(tensor) // tensor.itemsize
            count = min(length, _ELEMENTS_ON_DEVICE)
            picked = tensor.as_strided((count,), (max(1, (length - 1) // max(1, count - 1)),))
            picked = picked.view(torch.uint8) if picked.itemsize == 1 else picked
            groups[picked.device, picked.dtype].append(picked)
        parts = [queues.of(joined).small(joined) for joined in map(torch.cat, groups.values())]
    return lambda: xxh3_64_intdigest(b"".join(part().tobytes() for part in parts))


class Probe:
    """It holds the modules' tables and views of memory, and so keeps no replaced weight alive."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._tables = [table for module in modules for table in (module._parameters, module._buffers)]
        self._flat = list({id(each): each for module in modules for each in flat_parameters(module)}.values())
        self._ids: list[int] = []
        self._ordinary = False
        self._places: list[tuple[int, int]] = []
        self._spans: dict[tuple[int, int], tuple[memoryview, ...] | None] = {}
        self._on_host: list[memoryview] = []
        self._on_device: list[int] = []

    def look(self, queues: device.Queues) -> tuple[object, int, Later]:
        """What torch has counted, a digest of elements on the host, and one of those on devices."""
        given: list[Tensor] = [each for each in chain.from_iterable(map(dict.values, self._tables)) if each is not None]
        with torch._C.DisableTorchFunctionSubclass():
            if self._flat:
                given = [each for each in given if not in_flat_parameter(each)] + self._flat
            ids = [*map(id, given)]
            # DeepSpeed shards parameters in place, all at once.
            if ids != self._ids or (given and "ds_tensor" in vars(given[0])):
                self._ids = ids
                self._ordinary = all(not each.is_inference() and local_shard(each) is each for each in given)
            if self._ordinary:
                held, versions = given, [*map(_VERSION, given)]
            else:
                held = [shard for shard in map(local_shard, given) if shard is not None]
                versions = [0 if each.is_inference() else each._version for each in given]
        self._find_memory(held)
        later = queue_elements([held[index] for index in self._on_device], queues)
        return (ids, versions), xxh3_64_intdigest(b"".join(self._on_host)), later

    def _find_memory(self, held: list[Tensor]) -> None:
        """A view is used again only for a tensor that has the same address and size now."""
        places = [*zip(map(Tensor.data_ptr, held), map(_SIZE, held), strict=True)]
        if places == self._places:
            return
        known, whole = self._spans, sum(size for _, size in places) <= _WHOLE_BYTES
        spans = [known[at] if at in known else _spans(each, whole) for at, each in zip(places, held, strict=True)]
        self._places, self._spans = places, dict(zip(places, spans, strict=True))
        self._on_host = [*chain.from_iterable(filter(None, spans))]
        self._on_device = [index for index, found in enumerate(spans) if found is None]
