"""Seeded properties of the parts of a latent and of the units of a timestep."""

import numpy as np
import pytest

from paritycheck.model.parts import Shared, generated, shared_range
from paritycheck.model.units import UNITS, nearest_unit, rounded_on_its_way
from paritycheck.numerics.dtypes import cast


@pytest.mark.parametrize("seed", range(20))
def test_a_latent_is_found_beside_its_source(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(3, 7, random.integers(2, 5)).tolist())
    axis, way = int(random.integers(len(shape))), int(random.choice([1, -1]))
    latent, source, other = random.standard_normal((3, *shape), np.float32)
    joined, wrong = (np.concatenate([latent, one][::way], axis) for one in (source, other))
    expected = Shared(axis, shape[axis], way == 1)
    assert shared_range(cast(latent, "bfloat16"), joined) == shared_range(joined, wrong) == expected
    assert shared_range(joined, joined) is shared_range(latent, other) is None
    assert np.array_equal(generated([joined], shape, -latent.reshape(-1))[0], latent.reshape(-1))


@pytest.mark.parametrize("unit", [unit for unit, _ in UNITS[1:]], ids=lambda unit: unit.words)
def test_a_unit_is_recognised_and_so_is_a_cast_before_it(unit):
    top = 1 if unit.divisor < 1 or unit.words == "1 - t" else 1000
    t = (top * np.random.default_rng(0).uniform(0.05, 0.95, 8)).astype(np.float32)
    exact, rounded = (unit.of(one, "float32")[0] for one in (t, cast(t, "bfloat16")))
    assert nearest_unit(exact, t)[0] is unit
    assert "bf16" in rounded_on_its_way(rounded, exact)
    assert rounded_on_its_way(exact * np.float32(1.013), exact) is None
