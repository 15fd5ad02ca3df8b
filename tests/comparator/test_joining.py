"""Rank layouts, one by one. The real engine's are in test_sharded_engine.py."""

import numpy as np
import pytest

from paritycheck import compare
from tests.comparator.synthetic import Recorder, normal

LATENT, HIDDEN, OUTPUT = normal(0, 1, 12, 32), normal(1, 1, 12, 8), normal(2, 1, 12, 32)
TEXT = normal(3, 1, 4, 8)
WHOLE = {
    "input.hidden_states": LATENT,
    "text": TEXT,
    "hidden": HIDDEN,
    "joint": np.concatenate([TEXT, HIDDEN], 1),
    "output": OUTPUT,
}


def by_tokens(rank, count=2, text=False, latent=True):
    def part(value):
        return np.array_split(value, count, axis=1)[rank]

    own_text = part(TEXT) if text else TEXT
    tensors = {"text": own_text, "hidden": part(HIDDEN), "joint": np.concatenate([own_text, part(HIDDEN)], 1)}
    return WHOLE | tensors | ({"input.hidden_states": part(LATENT), "output": part(OUTPUT)} if latent else {})


def by_features(rank):
    return WHOLE | {"hidden": np.split(HIDDEN, 2, axis=2)[rank]}


def by_both(rank):
    tensors = by_tokens(rank // 2)
    return tensors | {"hidden": np.split(tensors["hidden"], 2, axis=2)[rank % 2]}


def partial_sums(rank):
    return WHOLE | {"hidden": np.where(np.arange(8) % 2 == rank, HIDDEN, np.float32(0))}


ENGINES = {
    "whole": (1, lambda rank: {}, lambda rank: WHOLE),
    "tp": (2, lambda rank: {"tp": (rank, 2)}, by_features),
    "partial sums": (2, lambda rank: {"tp": (rank, 2)}, partial_sums),
    "sp": (2, lambda rank: {"sp": (rank, 2)}, by_tokens),
    "sp with sharded text": (2, lambda rank: {"sp": (rank, 2)}, lambda rank: by_tokens(rank, text=True)),
    "sp inside the DiT": (2, lambda rank: {"sp": (rank, 2)}, lambda rank: by_tokens(rank, latent=False)),
    "tp and sp": (4, lambda rank: {"sp": (rank // 2, 2), "tp": (rank % 2, 2)}, by_both),
}
TRAINERS = {
    "whole": (1, lambda rank: WHOLE),
    "sp": (2, by_tokens),
    "sp inside the DiT": (3, lambda rank: by_tokens(rank, 3, latent=False)),
}
LAYOUTS = [(engine, "whole") for engine in ENGINES] + [
    (e, t) for e in ("whole", "tp", "sp") for t in list(TRAINERS)[1:]
]


def run(root, engine, trainer, spoil=lambda rank, tensors: tensors):
    count, parallel, tensors = ENGINES[engine]
    for rank in range(count):
        recorder = Recorder(root, "rollout", parallel=parallel(rank), rank=rank, world_size=count, job="engine")
        recorder.call(0, spoil(rank == count - 1, tensors(rank)), request=0, step=0)
    count, tensors = TRAINERS[trainer]
    for rank in range(count):
        Recorder(root, "train", rank=rank, world_size=count, job="trainer").call(1, tensors(rank))
    return compare(root)


@pytest.mark.parametrize(("engine", "trainer"), LAYOUTS)
def test_shards_are_put_back_together(tmp_path, engine, trainer):
    result = run(tmp_path, engine, trainer)
    assert (result.verdict, result.rows.paired, result.tensors.bit_exact) == ("parity", 1, len(WHOLE))


@pytest.mark.parametrize("site", ["text", "hidden", "output"])
@pytest.mark.parametrize(("engine", "trainer"), LAYOUTS)
def test_a_fault_on_the_last_rank_alone_is_found(tmp_path, engine, trainer, site):
    result = run(tmp_path, engine, trainer, lambda last, tensors: tensors | {site: tensors[site] + last})
    assert (result.verdict, result.first_divergence) == ("mismatch", site)


def test_a_rank_that_lacks_a_call_never_passes(tmp_path):
    for rank in range(2):
        recorder = Recorder(tmp_path, "rollout", parallel={"tp": (rank, 2)}, rank=rank, world_size=2, job="engine")
        for step in range(2 - rank):
            recorder.call(step, by_features(rank), request=0, step=step)
    Recorder(tmp_path, "train").call(5, WHOLE)
    result = compare(tmp_path)
    assert result.verdict == "inconclusive"
    assert "lack a rank's part" in result.doubts[0]
