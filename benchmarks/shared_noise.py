"""A dump of tapped samples that share their prompt and their noise: `python -m benchmarks.shared_noise OUT SAMPLES`.

At the first step all of them have the same inputs, so only the next latent tells their steps apart.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from paritycheck.dump import sites
from paritycheck.dump.fingerprints import DIGEST, as_bytes, digest_array, sketch
from paritycheck.dump.schema import Layout, Process, Record, Side, Slot
from paritycheck.dump.writer import Writer

BATCH = 8


def _write(writer: Writer, rows: list[dict[str, np.ndarray]], **fields: Any) -> None:
    slots = tuple(
        Slot(
            site=site,
            role="step" if sites.is_step(site) else "input" if sites.is_input(site) else "output",
            dtype=values.dtype.name,
            shape=values.shape,
        )
        for site, values in rows[0].items()
    )
    layout = writer.layout(Layout(model=fields["kind"], slots=slots))
    time = writer.seq + 10**9 * fields["grad"]
    writer.record(
        Record(seq=writer.seq, time=time, layout=layout, batch=len(rows), **fields),
        np.array([[*map(digest_array, row.values())] for row in rows], np.uint64),
        np.stack([sketch(next(iter(row.values()))) for row in rows]),
        {digest_array(values): as_bytes(values) for row in rows for values in row.values()},
    )


def write_side(out: Path, side: Side, samples: int) -> None:
    """The trainer scores the next latents in another order, rounded to the fp16 that the DiT takes."""
    random, training = np.random.default_rng(0), side == "train"
    latent, output = random.standard_normal((2, 1, 1024), np.float32)
    latent = latent.astype(np.float16)
    drawn = random.standard_normal((samples, 1, 1024), np.float32)
    nexts = random.permutation(drawn).astype(np.float16).astype(np.float32) if training else drawn
    writer = Writer(out, Process(digest=DIGEST, host="host", pid=1 + training))
    for batch in np.split(nexts, range(BATCH, samples, BATCH)):
        common = {"side": side, "grad": training}
        _write(writer, [{sites.LATENT: latent, sites.OUTPUT: output}] * len(batch), kind="call", **common)
        inputs = {sites.SAMPLE: latent.astype(np.float32), sites.GUIDED: output}
        _write(writer, [inputs | {sites.NEXT: one} for one in batch], kind="step", drew=not training, **common)


if __name__ == "__main__":
    write_side(Path(sys.argv[1]), "rollout", int(sys.argv[2]))
    write_side(Path(sys.argv[1]), "train", int(sys.argv[2]))
