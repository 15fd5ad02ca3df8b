"""Values on their way to the dump."""

import numpy as np

from paritycheck.dump.writer import Shelf
from paritycheck.hooks.capture.sink import Sink

# Under `--values all`, one call of a real DiT keeps gigabytes. They leave memory in files of about this size.
BATCH_BYTES = 8 << 20


class Kept:
    """A sampled row's tokens go to its shelf. Values that are left at the end go into the record's own file."""

    def __init__(self, sink: Sink, shelf: Shelf | None = None) -> None:
        self._sink, self._writer, self._shelf = sink, sink.writer, shelf
        self._size = 0
        # By their digests.
        self.values: dict[int, np.ndarray] = {}

    def lacks(self, key: int) -> bool:
        return not (key in self.values or key in self._writer.stored or (self._shelf and key in self._shelf.stored))

    def add(self, key: int, data: np.ndarray) -> None:
        self.values[key] = data
        self._size += len(data)
        if self._size >= BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.values:
            with self._sink.lock:
                self._writer.write_ahead(self.values, self._shelf)
        self.values, self._size = {}, 0
