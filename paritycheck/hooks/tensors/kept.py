"""Values on their way to the dump."""

import numpy as np

from paritycheck.hooks.capture.capture import Capture

# Under `--values all`, one call of a real DiT keeps gigabytes. They leave memory in files of about this size.
BATCH_BYTES = 8 << 20


class Kept:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._size = 0
        # Those that are left for the record's own file, by their digests.
        self.values: dict[int, np.ndarray] = {}

    def lacks(self, key: int) -> bool:
        return key not in self.values and key not in self._capture.writer.stored

    def add(self, key: int, data: np.ndarray) -> None:
        self.values[key] = data
        self._size += len(data)
        if self._size >= BATCH_BYTES:
            with self._capture.lock:
                self._capture.writer.write_ahead(self.values)
            self.values, self._size = {}, 0
