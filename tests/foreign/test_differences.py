import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paritycheck.numerics import distances
from paritycheck.numerics.distances import INFINITE_ULPS, combine, heat_map, measure
from paritycheck.numerics.dtypes import DTYPES, cast
from tests.support import nudged

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_sizes_of_a_planted_difference(dtype):
    right = np.array([[1, -2], [-4, 0.5]], DTYPES[dtype])
    left = nudged(right, 3, at=1)
    gap = abs(float(left[0, 1]) + 2)
    found = measure(left, right)
    assert (found.count, found.elements, found.max_ulps, found.first_index) == (1, 4, 3, (0, 1))
    assert (found.max_abs, found.mean_abs, found.max_rel) == (gap, gap / 4, gap / 4)
    assert found.ulps == (0, 0, 1, 0, 0, 0)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.floats(-6e4, 6e4, width=16), st.integers(1, 40))
def test_ulps_count_the_steps_of_nextafter_across_zero_too(start, steps):
    end = np.float16(start)
    for _ in range(steps):
        end = np.nextafter(end, np.float16(np.inf))
    assert measure(np.array([start], np.float16), np.array([end])).max_ulps == steps


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(FLOATS[1:]), st.sampled_from(FLOATS), st.integers(0, 1000))
def test_sizes_agree_with_float64(left_dtype, right_dtype, seed):
    left, right = np.random.default_rng(seed).normal(size=(2, 5, 7))
    left, right = cast(left, left_dtype), cast(right, right_dtype)
    gaps = np.abs(left.astype(np.float64) - right.astype(np.float64))
    found = measure(left, right)
    assert (found.max_abs, found.mean_abs) == pytest.approx((gaps.max(), gaps.mean()))
    assert found.max_rel == pytest.approx(gaps.max() / np.abs(right.astype(np.float64)).max())


def test_an_exact_cast_is_zero_ulps_and_one_step_more_is_not():
    fine = np.array([857.6923, 0.1], np.float32)
    assert measure(cast(fine, "bfloat16"), fine).max_ulps == 0
    assert measure(nudged(cast(fine, "bfloat16")), fine).max_ulps == 1
    assert measure(cast(fine, "bfloat16").astype(np.float32), cast(fine, "bfloat16")).count == 0


def test_zeros_nans_and_infinities():
    zeros = measure(np.array([0.0]), np.array([-0.0]))
    assert (zeros.count, zeros.max_abs, zeros.max_ulps) == (1, 0, 1)
    assert measure(np.array([np.nan], np.float16), np.array([np.nan], np.float32)).count == 0
    for special in (np.nan, np.inf):
        found = measure(np.array([special, 1], np.float16), np.array([65504, 1], np.float16))
        assert (found.max_abs, found.max_ulps) == (math.inf, INFINITE_ULPS)
    assert measure(np.array([np.inf, 3], np.float16), np.array([np.inf, 2], np.float16)).max_rel == 0.5


def test_large_integers_and_complex_numbers():
    assert measure(np.array([2**62 + 1]), np.array([2**62])).max_ulps == 1
    assert measure(np.array([-3], np.int8), np.array([200], np.uint8)).max_abs == 203
    assert measure(np.array([1 + 4j], np.complex64), np.array([4 + 0j], np.complex64)).max_abs == 5


def test_blocks_and_combining_change_nothing(monkeypatch):
    left, right = np.random.default_rng(0).integers(1, 4, size=(2, 6, 10)).astype(np.float32)
    whole, halves = measure(left, right), combine(measure(left[:3], right[:3]), measure(left[3:], right[3:]))
    assert (halves.tensors, halves.count, halves.ulps) == (2, whole.count, whole.ulps)
    assert halves.mean_abs == pytest.approx(whole.mean_abs)
    monkeypatch.setattr(distances, "BLOCK", 7)
    assert measure(left, right) == whole


def test_a_heat_map_keeps_a_lone_difference_in_its_place():
    left = np.zeros((1, 480, 960), np.float32)
    right = left.copy()
    right[0, 479, 15] = 2
    cells = np.array(heat_map("x", left, right).cells)
    assert cells.shape == (48, 96)
    assert cells[47, 1] == cells.sum() == 2
