"""Write one process's folder. Every file appears by rename, so a kill at any moment leaves a dump that opens."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import save_file

from paritycheck.dump import _schema as schema
from paritycheck.dump._fingerprints import as_bytes, digest, record_check
from paritycheck.dump._schema import Layout, Process, Record, Weight

# Values are flat uint8 arrays, by their digest.
Values = Mapping[int, np.ndarray]
_EMPTY = np.empty(0, np.uint8)


def _content_id(text: bytes) -> str:
    return f"{digest(memoryview(text)):016x}"


class Writer:
    def __init__(self, root: Path, process: Process, label: str = "process") -> None:
        self.path = root / f"{label}-{process.host}-{process.pid}-{os.urandom(4).hex()}"
        self.seq = 0
        self._written: set[str] = set()
        self._stored: set[int] = set()
        self.path.mkdir(parents=True)
        self._status = self.path / (schema.STATUS_STEM + schema.WHOLE)
        self._status.touch()
        self.describe(process)

    def describe(self, process: Process) -> None:
        self._write_bytes(schema.PROCESS_FILE, msgspec.json.format(msgspec.json.encode(process)))

    def layout(self, layout: Layout) -> str:
        text = msgspec.json.encode(layout)
        layout_id = _content_id(text)
        if layout_id not in self._written:
            self._write_bytes(schema.layout_file(layout_id), text)
            self._written.add(layout_id)
        return layout_id

    def weights(self, weights: tuple[Weight, ...], values: Values) -> str:
        text = msgspec.json.encode(weights)
        weights_id = _content_id(text)
        if weights_id not in self._written:
            self._write_tensors(schema.weights_file(weights_id), {}, values, {"weights": text.decode()})
            self._written.add(weights_id)
        return weights_id

    def record(
        self, record: Record, digests: np.ndarray = _EMPTY, sketches: np.ndarray = _EMPTY, values: Values = {}
    ) -> None:
        """Write the record numbered `self.seq`: uint64 digests of [rows, columns], float32 sketches of [rows, 256]."""
        text = msgspec.json.encode(record).decode()
        metadata = {"record": text, "check": record_check(text, as_bytes(digests), as_bytes(sketches))}
        arrays = {"digests": np.ascontiguousarray(digests), "sketches": np.ascontiguousarray(sketches)}
        self._write_tensors(schema.record_file(record.seq), arrays, values, metadata)
        self.seq += 1

    def _write_tensors(
        self, name: str, arrays: dict[str, np.ndarray], values: Values, metadata: dict[str, str]
    ) -> None:
        new = [key for key in values if key not in self._stored]
        partial = self.path / f"{name}.partial"
        save_file(arrays | {f"{key:016x}": values[key] for key in new}, partial, metadata)
        # safetensors makes files that only their owner can read; follow the folder instead.
        partial.chmod(self.path.stat().st_mode & 0o666)
        partial.rename(self.path / name)
        self._stored.update(new)

    def _write_bytes(self, name: str, data: bytes) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_bytes(data)
        partial.rename(self.path / name)
