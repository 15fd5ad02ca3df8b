"""Read weights and buffers as a forward sees them: gathered, and in the dtype that it computes with."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.schema import Weight
from paritycheck.hooks.capture.current import note
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.model.saving import Saving
from paritycheck.hooks.model.sharding import as_seen, parameters_of
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.tensors import device
from paritycheck.hooks.tensors.kept import Kept
from paritycheck.hooks.tensors.memory import copy_of, dense, memory, on_host, unobserved
from paritycheck.hooks.tensors.nested import ancestry, dtype_name

_HALVES = (torch.bfloat16, torch.float16)
_MAX_FACTS = 1 << 15
_NO_ROOM = "The byte budget left out some weights' values; their digests are kept. Raise it with --budget."
# A weight's casts, its round trips, whether it is zero, and its unordered sum.
Facts = tuple[dict[str, str], dict[str, str], bool, int | None]
# Facts by digest and dtype, so that they are worked out once for each weight.
KnownFacts = dict[tuple[str, torch.dtype], Facts]
_NO_FACTS: Facts = ({}, {}, False, None)
# A module's weights by path and name. None stands for one that could not be read.
Found = dict[tuple[str, str], Weight | None]


def _parts(node: Node, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A fused projection's tensor, divided as the checkpoint had it."""
    count = len(node.paths)
    if count > 1 and name.startswith("lora_") and tensor.dim() == 3 and len(tensor) == count:
        return zip(node.paths, tensor.unbind(), strict=True)
    if count == 1 or name == "lora_A" or tensor.dim() == 0 or sum(node.widths(len(tensor))) != len(tensor):
        return ((path, tensor) for path in node.paths)
    return zip(node.paths, tensor.split(node.widths(len(tensor))), strict=True)


class Reading:
    """One pass over the weights, made while a call runs. On a device it only queues work, and never waits.

    A weight's casts and values are wanted only if its digest is new, which on a device is known too late. A `thorough`
    reading queues them in any case. Given `base`, the weights of an earlier reading, it reads adapters' factors alone.
    """

    def __init__(
        self,
        sink: Sink,
        known: KnownFacts,
        tree: Tree,
        queues: device.Queues,
        keep: bool,
        thorough: bool = True,
        base: dict[Node, Found] | None = None,
    ) -> None:
        self._known, self._tree, self._queues = known, tree, queues
        self._keep, self._thorough, self._reads_base = keep, thorough, base is None
        self.base: dict[Node, Found] = {} if base is None else base
        self.factors: dict[Node, Found] = {}
        self.kept = Kept(sink)
        # Under `--values all` a folder has every value itself. Otherwise a weight is stored once a run, if at all.
        self._saving = Saving(sink, tree.checkpoint, self.kept) if keep and sink.settings.values != "all" else None
        self._keep &= self._saving is None
        # It was not thorough, and met a new weight.
        self.lacking = False
        self._is_placeholder = tree.placeholders()
        self._entered: set[Node] = set()
        self._done: set[tuple[Node, str]] = set()
        self._pending: list[Callable[[], None]] = []
        self._room = self._room_to_stage = sink.budget.room_for_values // 2

    def enter(self, node: Node) -> None:
        if node.owner is not None:
            self._read(node.owner, running=False)
        elif node not in self._entered:
            self._entered.add(node)
            self._read(node, running=not node.compiled)

    def leave(self, node: Node) -> None:
        """Children that were never called may still have lent their weights to a fused kernel."""
        for child in node.children:
            if child not in self.factors:
                self._read(child, running=False)
                self.leave(child)

    def finish(self) -> None:
        if self._tree.root not in self.factors:
            self._read(self._tree.root, running=False)
        self.leave(self._tree.root)

    def resolve(self) -> None:
        """Take in the device's results, once its queues are collected."""
        for fill in self._pending:
            fill()
        self._pending.clear()

    def _read(self, node: Node, running: bool) -> None:
        factors = self.factors.setdefault(node, {})
        with unobserved():
            if self._reads_base:
                buffers = {name: each for name, each in node.base._buffers.items() if each is not None}
                self._read_into(self.base.setdefault(node, {}), node, parameters_of(node.base) | buffers, running)
            if node.adapter:
                self._read_into(factors, node, node.adapter.factors(), running)

    def _read_into(self, found: Found, node: Node, tensors: dict[str, Tensor], running: bool) -> None:
        names = self._tree.names
        for name, given in tensors.items():
            if (node, name) in self._done:
                continue
            known_as = names.weights.get(f"{node.native}.{name}".removeprefix("."), name)
            tensor = as_seen(given, running)
            if tensor is None or (self._is_placeholder and self._is_placeholder(tensor)):
                for path in node.paths:
                    found.setdefault((names.owners.get(node.native, path), known_as), None)
                continue
            # A unit within a LoRA wrapper may yet gather this one.
            if "DTensor" not in ancestry(type(given)):
                self._done.add((node, name))
            for path, part in _parts(node, name, tensor.detach()):
                place = names.owners.get(node.native, path), known_as
                found.setdefault(place, None)
                raw = self._weigh(found, place, whole := dense(part), name in node.base._buffers)
                queued = device.hashes_on_device(whole)
                if self._saving and (self._thorough or not queued):
                    unsaved = known_as.startswith("lora_") or name in node.base._non_persistent_buffers_set
                    key = None if queued else int(raw(), 16)
                    if not self._saving.offer(".".join(filter(None, place)), whole, key, given.requires_grad, unsaved):
                        note(_NO_ROOM)

    def _weigh(self, found: Found, place: tuple[str, str], tensor: Tensor, buffer: bool) -> Callable[[], str]:
        """Returns what gives its digest: at once on the host, and on a device once the queues are collected."""
        dtype, shape, size = tensor.dtype, tuple(tensor.shape), tensor.nbytes
        raw, known = self._digest(tensor), self._known
        facts: Callable[[], Facts] | None = None
        value: Callable[[], np.ndarray] | None = None
        queued = device.hashes_on_device(tensor)
        if not queued or self._thorough:
            facts = (
                self._facts(tensor, raw, place[1].startswith("lora_"))
                if queued or (raw(), dtype) not in known
                else None
            )
            if self._keep and not queued:
                value = functools.partial(copy_of, tensor)
            elif self._keep and size <= self._room_to_stage:
                self._room_to_stage -= size
                value = self._queues.of(tensor).values(tensor, 0, size)

        def fill() -> None:
            key = raw()
            if facts is not None:
                if len(known) >= _MAX_FACTS:
                    known.clear()
                known[key, dtype] = facts()
            if self._keep and self.kept.lacks(int(key, 16)):
                self._keep_value(int(key, 16), size, value)
            self.lacking |= (key, dtype) not in known
            casts, round_trips, zero, unordered = known.get((key, dtype), _NO_FACTS)
            found[place] = Weight(
                module=place[0],
                name=place[1],
                dtype=dtype_name(dtype),
                shape=shape,
                digest=key,
                casts=casts,
                round_trips=round_trips,
                zero=zero,
                unordered=unordered,
                buffer=buffer,
            )

        if queued:
            self._pending.append(fill)
        else:
            fill()
        return raw

    def _digest(self, tensor: Tensor) -> Callable[[], str]:
        if device.hashes_on_device(tensor):
            digests = self._queues.of(tensor).digests(tensor, 1)
            return lambda: f"{digests()[0]:016x}"
        host = on_host(tensor)
        text = f"{digest(memory(host)):016x}"
        return lambda: text

    def _facts(self, tensor: Tensor, raw: Callable[[], str], is_factor: bool) -> Callable[[], Facts]:
        if not tensor.is_floating_point() or tensor.dtype.itemsize == 1:
            return lambda: _NO_FACTS
        wide = raw if tensor.dtype is torch.float32 else self._digest(tensor.float())
        casts, round_trips = {"float32": wide}, {}
        for dtype in _HALVES:
            name = dtype_name(dtype)
            if dtype is tensor.dtype:
                casts[name], round_trips[name] = raw, wide
            else:
                half = tensor.to(dtype)
                casts[name], round_trips[name] = self._digest(half), self._digest(half.float())
        zero = self._is_zero(tensor)
        unordered = self._unordered(tensor.bfloat16()) if is_factor else lambda: None
        return lambda: (
            {n: get() for n, get in casts.items()},
            {n: get() for n, get in round_trips.items()},
            zero(),
            unordered(),
        )

    def _unordered(self, half: Tensor) -> Callable[[], int | None]:
        # The product wraps around, so that small changes do not cancel as they would in a plain sum of the bits.
        bits = half.view(torch.int16)
        total = (bits * bits).add_(bits).sum(dtype=torch.int64)
        if device.hashes_on_device(half):
            data = self._queues.of(half).small(total)
            return lambda: int(data().view(np.int64)[0])
        return lambda: int(total)

    def _is_zero(self, tensor: Tensor) -> Callable[[], bool]:
        if device.hashes_on_device(tensor):
            flag = self._queues.of(tensor).small(tensor.any())
            return lambda: not flag()[0]
        # The first bytes settle it for nearly every weight. 0x80 may be the sign of a zero.
        zero = not (tensor.is_cpu and memory(tensor)[:64].tobytes().strip(b"\x00\x80")) and not tensor.any()
        return lambda: zero

    def _keep_value(self, key: int, size: int, value: Callable[[], np.ndarray] | None) -> None:
        if size > self._room or (value is None and self._thorough):
            note(_NO_ROOM)
        elif value is None:
            self.lacking = True
        else:
            self._room -= size
            self.kept.add(key, value())
