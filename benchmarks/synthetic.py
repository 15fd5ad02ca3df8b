"""Made-up runs of any size, written as our dumps, as plain safetensors and as sglang's dumper writes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from paritycheck.dump.fingerprints import DIGEST, as_bytes, digest_array, sketch
from paritycheck.dump.schema import Layout, Process, Record, Side, Slot
from paritycheck.dump.sites import LATENT, OUTPUT
from paritycheck.dump.writer import Writer

WIDTH = 200
STEPS = 10


@dataclass(frozen=True)
class Work:
    """`rows` times `sites` pairs of fp16 tensors. The first site is the latent, by which rows pair."""

    rows: int
    sites: int
    kilobytes: int
    # On the train side, 1% of each tensor is one ULP off. Without values, the latent is cast and every site differs.
    off: bool = False

    @property
    def pairs(self) -> int:
        return self.rows * self.sites

    @property
    def names(self) -> list[str]:
        return [LATENT, *(f"blocks.{index}" for index in range(self.sites - 2)), OUTPUT]

    def tensors(self, row: int, side: Side) -> Iterator[np.ndarray]:
        random = np.random.default_rng(row)
        base = random.standard_normal((self.kilobytes * 500 // WIDTH, WIDTH), np.float32).astype(np.float16)
        for site in range(self.sites):
            # A rotation costs less than a draw, and still gives each site bytes of its own.
            values = np.roll(base, site)
            if self.off and side == "train":
                values.reshape(-1).view(np.uint16)[site % 100 :: 100] ^= 1
            yield values


def _writer(folder: Path, side: Side, work: Work, shape: tuple[int, ...], values: bool) -> tuple[Writer, str]:
    process = Process(digest=DIGEST, host="benchmark", pid=1, device="cpu", values="all" if values else "boundary")
    writer = Writer(folder, process, side)
    slots = [Slot(site=name, role="output", module=name, dtype="float16", shape=shape) for name in work.names]
    slots[0] = Slot(site=LATENT, role="input", dtype="float16", shape=shape)
    slots[-1] = Slot(site=OUTPUT, role="output", dtype="float16", shape=shape)
    return writer, writer.layout(Layout(model="benchmarks.Model", slots=tuple(slots)))


def _record(writer: Writer, side: Side, layout: str, batch: int) -> Record:
    training = side == "train"
    return Record(
        kind="call",
        seq=writer.seq,
        time=writer.seq + training * 10**9,
        side=side,
        layout=layout,
        batch=batch,
        grad=training,
        step=None if training else writer.seq % STEPS,
    )


def write_dump(folder: Path, work: Work, side: Side) -> None:
    """One row a call, with every value kept."""
    writer, layout = _writer(folder, side, work, next(work.tensors(0, side)).shape, values=True)
    for row in range(work.rows):
        tensors = list(work.tensors(row, side))
        digests = [digest_array(values) for values in tensors]
        values = dict(zip(digests, map(as_bytes, tensors), strict=True))
        writer.record(
            _record(writer, side, layout, 1), np.array([digests], np.uint64), sketch(tensors[0])[None], values
        )


def write_digests(folder: Path, work: Work, side: Side) -> None:
    """No values. The rollout has 8 rows a call, and the trainer 80, shuffled."""
    writer, layout = _writer(folder, side, work, (16, 64, 64), values=False)
    random = np.random.default_rng(0)
    digests = random.integers(2**64, size=(work.rows, work.sites), dtype=np.uint64)
    sketches = random.standard_normal((work.rows, 256), np.float32)
    if work.off and side == "train":
        digests, sketches = digests ^ np.uint64(1), sketches.astype(np.float16).astype(np.float32)
    order, batch = (random.permutation(work.rows), 80) if side == "train" else (np.arange(work.rows), 8)
    for rows in np.split(order, range(batch, work.rows, batch)):
        writer.record(_record(writer, side, layout, len(rows)), digests[rows], sketches[rows])


def write_safetensors(folder: Path, work: Work, side: Side) -> None:
    """One file a row."""
    folder.mkdir(parents=True)
    for row in range(work.rows):
        names = (f"row{row}.{name}" for name in work.names)
        save_file(dict(zip(names, work.tensors(row, side), strict=True)), folder / f"{row}.safetensors")


def write_tensor_files(folder: Path, work: Work, side: Side) -> None:
    """safetensors with one file a tensor."""
    folder.mkdir(parents=True)
    for row in range(work.rows):
        for name, values in zip(work.names, work.tensors(row, side), strict=True):
            save_file({f"row{row}.{name}": values}, folder / f"{row}.{name}.safetensors")


def write_dumper_files(folder: Path, work: Work, side: Side) -> None:
    """One file a tensor. Each row has names of its own, since sglang's comparator would join a name's steps."""
    import torch

    folder.mkdir(parents=True)
    for row in range(work.rows):
        for site, (name, values) in enumerate(zip(work.names, work.tensors(row, side), strict=True)):
            tags = {"step": 0, "rank": 0, "dump_index": row * work.sites + site + 1, "name": f"row{row}.{name}"}
            file = "___".join(f"{key}={value}" for key, value in tags.items())
            torch.save({"value": torch.from_numpy(values), "meta": tags}, folder / f"{file}.pt")


WRITERS = {
    "dump": write_dump,
    "digests": write_digests,
    "plain": write_safetensors,
    "files": write_tensor_files,
    "dumper": write_dumper_files,
}

if __name__ == "__main__":
    import sys

    kind, root, *numbers = sys.argv[1:]
    rows, sites, kilobytes, off = map(int, numbers)
    for each in ("train", "rollout"):
        WRITERS[kind](Path(root, each), Work(rows, sites, kilobytes, bool(off)), each)
