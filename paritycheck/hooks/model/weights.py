"""Read weights and buffers as a forward sees them: gathered, and in the dtype that it computes with."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.schema import Weight
from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import note
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.tensors import device
from paritycheck.hooks.tensors.kept import Kept
from paritycheck.hooks.tensors.memory import dense, first_bytes, has_memory, memory, on_host, unobserved
from paritycheck.hooks.tensors.nested import ancestry, dtype_name, plain

_HALVES = (torch.bfloat16, torch.float16)
_PROBE = 64
_MAX_FACTS = 1 << 15
# A weight's casts, its round trips and whether it is zero.
Facts = tuple[dict[str, str], dict[str, str], bool]


def versions(tree: Tree) -> list[object]:
    """Changes when a weight is replaced or written. torch does not count a write through `.data`, so on the host,
    where a look is free, each weight's first bytes are in it too."""
    found: list[object] = []
    with torch._C.DisableTorchFunctionSubclass():
        for table in filter(None, tree.tables):
            for given in table.values():
                tensor = given if given is None or type(given) is Parameter else plain(given)
                if tensor is not None:
                    found += (id(given), 0 if given.is_inference() else given._version, first_bytes(tensor, _PROBE))
    return found


def _digest(tensor: Tensor) -> str:
    if device.hashes_on_device(tensor):
        queue = device.Queue(tensor.device)
        digests = queue.digests(tensor, 1)
        queue.collect()
        return f"{digests()[0]:016x}"
    host = on_host(tensor)
    return f"{digest(memory(host)):016x}"


def _find_facts(tensor: Tensor) -> Facts:
    if not tensor.is_floating_point() or tensor.dtype.itemsize == 1:
        return {}, {}, False
    casts, round_trips = {"float32": _digest(tensor.float())}, {}
    for dtype in _HALVES:
        half = tensor.to(dtype)
        casts[dtype_name(dtype)], round_trips[dtype_name(dtype)] = _digest(half), _digest(half.float())
    return casts, round_trips, not bool(tensor.any())


def _parts(node: Node, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A fused projection's tensor, divided as the checkpoint had it."""
    count = len(node.paths)
    if count > 1 and name.startswith("lora_") and tensor.dim() == 3 and len(tensor) == count:
        return zip(node.paths, tensor.unbind(), strict=True)
    if count == 1 or name == "lora_A" or tensor.dim() == 0 or sum(node.widths(len(tensor))) != len(tensor):
        return ((path, tensor) for path in node.paths)
    return zip(node.paths, tensor.split(node.widths(len(tensor))), strict=True)


class Reading:
    """One pass over the weights, made while a call runs."""

    def __init__(self, capture: Capture, tree: Tree) -> None:
        self._capture = capture
        self._tree = tree
        self._found: dict[Node, dict[tuple[str, str], Weight]] = {}
        self._entered: set[Node] = set()
        self._kept = Kept(capture)
        self._room = capture.budget.room_for_values // 2

    def enter(self, node: Node) -> None:
        if node.owner is not None:
            self._read(node.owner, running=False)
        elif node not in self._entered:
            self._entered.add(node)
            self._read(node, running=not node.compiled)

    def leave(self, node: Node) -> None:
        """Children that were never called may still have lent their weights to a fused kernel."""
        for child in node.children:
            if child not in self._found:
                self._read(child, running=False)
                self.leave(child)

    def finish(self) -> None:
        if self._tree.root not in self._found:
            self._read(self._tree.root, running=False)
        self.leave(self._tree.root)

    def _read(self, node: Node, running: bool) -> None:
        found = self._found.setdefault(node, {})
        tensors = {**node.base._parameters, **node.base._buffers}
        with unobserved():
            if node.adapter:
                tensors |= node.adapter.factors()
            for name, given in tensors.items():
                # Outside its own forward a DTensor is a shard of the master weight, and hooks gather nothing.
                if given is None or (not running and "DTensor" in ancestry(type(given))):
                    continue
                tensor = plain(given)
                if tensor is None or not has_memory(tensor):
                    continue
                known_as = self._tree.names.weights.get(f"{node.native}.{name}".removeprefix("."), name)
                for held_at, part in _parts(node, name, tensor.detach()):
                    path = self._tree.names.owners.get(node.native, held_at)
                    found[path, known_as] = self._weight(path, known_as, dense(part), name in node.base._buffers)

    def _weight(self, module: str, name: str, tensor: Tensor, buffer: bool) -> Weight:
        raw, facts = _digest(tensor), self._capture.weight_facts
        if (raw, tensor.dtype) not in facts:
            if len(facts) >= _MAX_FACTS:
                facts.clear()
            facts[raw, tensor.dtype] = _find_facts(tensor)
        casts, round_trips, zero = facts[raw, tensor.dtype]
        if self._capture.settings.values == "all" and self._kept.lacks(int(raw, 16)):
            self._keep(int(raw, 16), tensor)
        return Weight(
            module=module,
            name=name,
            dtype=dtype_name(tensor.dtype),
            shape=tuple(tensor.shape),
            digest=raw,
            casts=casts,
            round_trips=round_trips,
            zero=zero,
            buffer=buffer,
        )

    def _keep(self, key: int, tensor: Tensor) -> None:
        if tensor.nbytes > self._room:
            note("The byte budget left out some weights' values; their digests are kept. Raise it with --budget.")
            return
        self._room -= tensor.nbytes
        host = on_host(tensor)
        self._kept.add(key, np.array(memory(host), np.uint8))

    def write(self) -> str:
        weights = tuple(weight for node in self._tree.nodes for weight in self._found.get(node, {}).values())
        with self._capture.lock:
            return self._capture.writer.weights(weights, self._kept.values)
