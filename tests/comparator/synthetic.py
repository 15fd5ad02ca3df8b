"""Dumps written by hand, for what a run on one machine cannot give: other clocks, and other rank layouts."""

import numpy as np
from msgspec.structs import replace

from paritycheck.dump.fingerprints import DIGEST, as_bytes, digest_array, sketch
from paritycheck.dump.reader import open_dump
from paritycheck.dump.schema import Layout, Process, Record, Slot
from paritycheck.dump.writer import Writer

SECOND = 10**9


class Recorder:
    def __init__(self, root, side, host="one", parallel=None, **process):
        self.side, self.parallel = side, parallel or {}
        self.writer = Writer(root, Process(digest=DIGEST, host=host, pid=1, values="all", **process))

    def call(self, time, tensors, keep=True, **fields):
        """One row. `tensors` holds the latent first, by site."""
        roles = {site: "input" if site.startswith("input.") else "output" for site in tensors}
        modules = {site: "" if site.startswith(("input.", "output")) else site for site in tensors}
        slots = tuple(
            Slot(site=site, role=roles[site], module=modules[site], dtype=value.dtype.name, shape=value.shape)
            for site, value in tensors.items()
        )
        layout = self.writer.layout(Layout(model="Model", slots=slots, parallel=self.parallel))
        values = {digest_array(value): as_bytes(value) for value in tensors.values() if keep}
        digests = np.array([[digest_array(value) for value in tensors.values()]], np.uint64)
        record = self._record("call", time, layout=layout, batch=1, side=self.side, grad=self.side == "train", **fields)
        self.writer.record(record, digests, sketch(next(iter(tensors.values())))[None], values)

    def update(self, time):
        self.writer.record(self._record("update", time, holds=(0,)))

    def _record(self, kind, time, **fields):
        return Record(kind=kind, seq=self.writer.seq, time=int((10_000 + time) * SECOND), **fields)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def copy_events(source, target, keep, **changes):
    """Copy the records for which keep(record, the latest call) holds."""
    for folder in open_dump(source).folders:
        writer, call = Writer(target, folder.process), None
        for event in folder.events:
            record = event.record
            call = record if record.kind == "call" else call
            if keep(record, call):
                stored = [
                    event.tensor(row, slot)
                    for row in range(len(event.digests))
                    for slot in range(len(event.layout.slots))
                ]
                values = {one.digest: as_bytes(value) for one in stored if (value := one.load()) is not None}
                layout = record.layout and writer.layout(event.layout)
                writer.record(
                    replace(record, seq=writer.seq, layout=layout, weights=None, **changes),
                    event.digests,
                    event.sketches,
                    values,
                )
