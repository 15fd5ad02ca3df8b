"""Seeded properties of digests, keys and casts."""

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_intdigest

from paritycheck.dump.fingerprints import CHUNK, digest, row_keys, sketch
from paritycheck.numerics.casts import relate
from paritycheck.numerics.dtypes import cast
from paritycheck.rules.step.schedule import fit_shift
from paritycheck.run.neighbours import Neighbours, direction_of
from tests.comparator.synthetic import normal


def test_digests_are_those_of_format_1():
    data = bytes(range(256)) * 1024 + b"tail"
    assert digest(memoryview(data[:1000])) == xxh3_64_intdigest(data[:1000])
    chunks = data[:CHUNK], data[CHUNK : 2 * CHUNK], data[2 * CHUNK : 3 * CHUNK], data[3 * CHUNK :]
    joined = b"".join(xxh3_64_intdigest(chunk).to_bytes(8, "little") for chunk in chunks)
    assert digest(memoryview(data)) == xxh3_64_intdigest(joined)


@pytest.mark.parametrize("size", [1, 240, 241, CHUNK, 2 * CHUNK - 1, 2 * CHUNK, 3 * CHUNK + 5])
def test_a_digest_depends_on_every_bit(size):
    rng = np.random.default_rng(size)
    data = rng.integers(0, 256, size, dtype=np.uint8)
    before = digest(data.data)
    for at in (0, size - 1, *rng.integers(0, size, 50)):
        flipped = data.copy()
        flipped[at] ^= 1 << int(rng.integers(8))
        assert digest(flipped.data) != before


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_casts_round_as_torch_does(dtype):
    values = normal(0, 10_000) * np.logspace(-9, 3, 10_000, dtype=np.float32)
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    assert cast(cast(values, dtype), "float32").tobytes() == expected.tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_a_key_survives_rounding_and_scaling(seed):
    latent = normal(seed, 16, 8, 8)
    changed = [latent, cast(cast(latent, "float16"), "bfloat16"), latent * 0.13, cast(latent, "float8_e4m3fn")]
    keys = row_keys(np.stack([sketch(one) for one in (*changed, normal(seed + 100, 16, 8, 8))]))
    assert len(set(keys[:-1])) == 1
    assert keys[-1] != keys[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_cast_is_confirmed_and_a_near_miss_is_not(seed):
    values = normal(seed, 300)
    rounded = cast(values, "bfloat16")
    assert relate(rounded, values).exact
    assert relate(cast(rounded, "float32"), rounded).kind == "dtype alone"
    rounded.view(np.uint16)[280 + seed] ^= 1
    assert not relate(rounded, values).exact
    assert relate(normal(seed + 100, 300), values) is None


@pytest.mark.parametrize("shift", [1.0, 1.7, 3.0, 12.0])
def test_the_shift_is_fitted(shift):
    even = np.linspace(1, 0.001, 10)
    assert fit_shift(cast(shift * even / (1 + (shift - 1) * even), "float32")) == pytest.approx(shift, rel=0.003)


@pytest.mark.parametrize("count", [0, 3, 300, 6000])
def test_a_noisy_latent_finds_its_own_among_few_or_many_and_a_stranger_finds_none(count):
    sketches = normal(0, count, 256)
    neighbours = Neighbours(np.array([*map(direction_of, sketches)], np.float32).reshape(-1, 256))
    for place in range(min(count, 300)):
        noisy = sketches[place] + normal(place + 1, 256) * (0.01, 0.15)[place % 2]
        assert neighbours.near(direction_of(noisy)) == [place]
    assert neighbours.near(direction_of(normal(999, 256))) == []


def test_a_latent_that_shares_no_band_of_signs_is_still_found():
    sketches = normal(0, 6000, 256)
    sketches[7, ::16] = 1e-6
    moved = sketches[7].copy()
    moved[::16] = -1e-6
    assert Neighbours(np.array([*map(direction_of, sketches)])).near(direction_of(moved)) == [7]
