"""Small made-up paired runs, written through the dump's own writer."""

import numpy as np

from paritycheck.dump.fingerprints import DIGEST, as_bytes, digest_array, sketch
from paritycheck.dump.schema import Layout, Process, Record, Slot
from paritycheck.dump.writer import Writer
from paritycheck.numerics.dtypes import cast
from tests.support import nudged, stream, write

STEPS = 3


def _tensors(sample, step, seed, dtype, fault):
    values = cast(np.random.default_rng([seed, sample, step]).normal(size=(8, 16)), dtype)
    tensors = {"input.hidden_states": values, "input.timestep": np.array([900 - 300 * step], np.float32)}
    for site in ("blocks.0", "blocks.1", "blocks.2", "output"):
        values = tensors[site] = np.roll(nudged(values) if fault == (site, step) else values, 1)
    return tensors


def _write_rank(folder, side, rows, rank, ranks, *, seed, dtype, fault, device, torch, threads):
    libraries = {"torch": torch}
    place = {"rank": rank, "world_size": ranks, "job": side}
    process = Process(digest=DIGEST, host="host", pid=rank, device=device, libraries=libraries, values="all", **place)
    writer, training = Writer(folder, process, side), side == "train"
    for sample, step in rows:
        tensors = _tensors(sample, step, seed, dtype, fault)
        slots = [
            Slot(
                site=site,
                role="input" if site.startswith("input.") else "output",
                module=site if site.startswith("blocks.") else "",
                dtype=values.dtype.name,
                shape=values.shape,
            )
            for site, values in tensors.items()
        ]
        layout = writer.layout(Layout(model="tests.Model", slots=tuple(slots), flags={"threads": threads}))
        when = {"seq": writer.seq, "time": writer.seq + 1000 * training, "step": None if training else step}
        record = Record(kind="call", side=side, layout=layout, batch=1, grad=training, **when)
        digests = [digest_array(values) for values in tensors.values()]
        kept = dict(zip(digests, map(as_bytes, tensors.values()), strict=True))
        writer.record(record, np.array([digests], np.uint64), sketch(tensors["input.hidden_states"])[None], kept)


def write_run(
    folder, *, seed=0, dtype="float16", samples=2, ranks=1, shuffle=0, loss=0.5, drift=None, fault=None, **machine
):
    """`drift` moves both sides at a (site, step), and `fault` the trainer alone."""
    rows = [(sample, step) for sample in range(samples) for step in range(STEPS)]
    settings = {"seed": seed, "dtype": dtype, "device": "cpu A", "torch": "2.6", "threads": 1} | machine
    _write_rank(folder / "rollout", "rollout", rows, 0, 1, fault=drift, **settings)
    np.random.default_rng(shuffle).shuffle(rows)
    for rank in range(ranks):
        _write_rank(folder / "train", "train", rows[rank::ranks], rank, ranks, fault=fault or drift, **settings)
    write(folder / "recipe.toml", f'seed = {seed}\ndtype = "{dtype}"\n')
    stream(folder / "metrics.jsonl", {"train/loss": [[1.0, loss]]})
    return folder
