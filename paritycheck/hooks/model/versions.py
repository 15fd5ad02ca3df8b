"""Which version of the weights a call runs on. They are read once for each, and again only on a sign of change."""

from collections.abc import Callable
from dataclasses import dataclass, field

from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.model.probe import queue_elements
from paritycheck.hooks.model.sharding import local_shard
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.model.weights import Found, KnownFacts, Reading
from paritycheck.hooks.tensors.device import Queues
from paritycheck.hooks.tensors.memory import has_memory, unobserved

Adapters = tuple[str, ...] | None


@dataclass
class Version:
    # All that the host can tell of it before a call, and what the probe found on devices.
    signs: object
    on_device: int
    request: int | None
    valued: bool
    base: dict[Node, Found]
    # The weights' id under each set of active adapters.
    ids: dict[Adapters, str] = field(default_factory=dict)


@dataclass
class Weighed:
    """A model's weights as they were last read."""

    version: Version | None = None
    # The signs and the request at which the sample was last asked about them, and its number for them.
    sampled: tuple[object, int | None] | None = None


def fingerprint(tree: Tree) -> object:
    """Equal where the weights' elements are, as far as the probe sees. On a device this waits."""
    queues = Queues()
    _, on_host, on_device = tree.probe.look(queues)
    # An engine may keep its factors outside its modules' parameters.
    with unobserved():
        shards = [local_shard(each) for adapter in tree.adapted.values() for each in adapter.factors().values()]
    factors = queue_elements([each for each in shards if each is not None and has_memory(each)], queues)
    queues.collect()
    return on_host, on_device(), factors()


class Weighing:
    """One call's part. `reading` is None where the weights are taken to be those of the last call."""

    def __init__(
        self,
        sink: Sink,
        facts: KnownFacts,
        last: Weighed,
        tree: Tree,
        queues: Queues,
        *,
        request: int | None,
        adapters: Adapters,
        compiled: bool,
        number: Callable[[], int | None] | None,
    ) -> None:
        """`number` gives the sample's number for these weights, or None if it takes no rows of them."""
        self._sink, self._facts, self._last, self._tree = sink, facts, last, tree
        self._request, self._adapters = request, adapters
        counted, on_host, self._on_device = tree.probe.look(queues)
        merged = [getattr(adapter.layer, "merged", None) for adapter in tree.adapted.values()]
        self._signs = (sink.writer, tree, sink.optimizer_steps, compiled, counted, on_host, merged)
        if number and (last.sampled is None or last.sampled[0] != (self._signs, request)):
            last.sampled = (self._signs, request), number()
        self.sampled = last.sampled[1] if number and last.sampled else None
        self._keep = keep = sink.settings.values == "all" or self.sampled is not None
        known = last.version
        # The probe cannot see offloaded weights, and no reading after the call could. Each request reads them all.
        self._offloaded = tree.placeholders() is not None
        if known and self._offloaded and (request is None or known.request != request):
            known = None
        self._known = known if known and known.signs == self._signs and known.valued >= keep else None
        self.reading: Reading | None = None
        if self._known is None:
            self.reading = Reading(sink, facts, tree, queues, keep)
        elif self._known.request != request:
            # An engine is synced between requests, by means that the probe may not see.
            self._known, self.reading = None, Reading(sink, facts, tree, queues, keep, thorough=False)
        elif adapters not in self._known.ids:
            self.reading = Reading(sink, facts, tree, queues, self._known.valued, base=self._known.base)

    def finish(self) -> str:
        """The weights' id, once the call's queues are collected."""
        version, reading, on_device = self._known, self.reading, self._on_device()
        if reading:
            reading.resolve()
        if version and version.on_device != on_device and not self._offloaded:
            return self._read_late(None)
        if reading and reading.lacking:
            return self._read_late(reading)
        if reading is None:
            assert version is not None
            return version.ids[self._adapters]
        return self._write(reading, version)

    def _read_late(self, earlier: Reading | None) -> str:
        """A device has shown a change only now. Weights that FSDP has freed again are read by the next call."""
        queues, self._last.sampled = Queues(), None
        late = Reading(self._sink, self._facts, self._tree, queues, self._keep)
        late.finish()
        queues.collect()
        late.resolve()
        whole = all(None not in found.values() for table in (late.base, late.factors) for found in table.values())
        if earlier and not whole:
            for ours, theirs in ((late.base, earlier.base), (late.factors, earlier.factors)):
                for node, found in theirs.items():
                    ours[node] = {place: ours[node].get(place) or weight for place, weight in found.items()}
        weights_id = self._write(late, None)
        if not whole:
            self._last.version = None
        return weights_id

    def _write(self, reading: Reading, version: Version | None) -> str:
        found: Found = {}
        for node in self._tree.nodes:
            found |= reading.base.get(node, {}) | reading.factors.get(node, {})
        weights = tuple(filter(None, found.values()))
        unread = tuple(place for place, weight in found.items() if weight is None)
        with self._sink.lock:
            weights_id = self._sink.writer.weights(weights, reading.kept.values, unread)
        version = version or Version(self._signs, self._on_device(), self._request, self._keep, reading.base)
        version.ids[self._adapters] = weights_id
        self._last.version = version
        return weights_id
