"""Both sides of each boundary in csrc/cpu/tuning.h and of the tiles in csrc/cpu/simd."""

import ctypes
import mmap

import numpy as np
import pytest

import ctrlfast as cf
import svd_oracle as oracle
from svd_oracle import assert_close, assert_contract, unit_rows

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])
OPTIONS = {"eps_sq": 0.5, "return_grad": True}


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def check(place, dtype, *shape):
    Z = unit_rows(np.random.default_rng(shape), *shape, dtype=dtype)
    expected = oracle.rate(Z, 0.5)
    assert_contract(place(cf.coding_rate, Z, **OPTIONS), expected)
    assert_close(place(cf.coding_rate, Z, eps_sq=0.5), expected[0], 1e-5)


@DTYPES
def test_orders_around_tiles_and_panels(cpu_place, dtype):
    for order in [*range(1, 35), *around(48, 64, 128, 192, 256)]:
        check(cpu_place, dtype, order + 3, order)
        check(cpu_place, dtype, order, order + 5)


@DTYPES
def test_lengths_around_blocks_stretches_and_flushes(cpu_place, dtype):
    for length in [*around(64, 128, 256, 512, 1024, 2048, 4096), 33 * 1024 + 1]:
        check(cpu_place, dtype, length, 5)
        check(cpu_place, dtype, 5, length)
    check(cpu_place, dtype, 70, 1100)  # two groups of rows in a row Gram


@DTYPES
@pytest.mark.parametrize("d", [4, 8, 16, 24, 32, 40, 48, 56, 64, 80])
def test_every_height_of_a_last_tile(cpu_place, dtype, d):
    for n in range(96, 121):
        check(cpu_place, dtype, n, d)


def before_a_locked_page(Z):
    """A read-only copy of Z. Reading past its end is a segmentation fault."""
    size = -(-Z.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    copy = pages[size - Z.nbytes : size].view(Z.dtype).reshape(Z.shape)
    copy[...] = Z
    for start, length, access in [(0, size, mmap.PROT_READ), (size, mmap.PAGESIZE, 0)]:
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(length), access) == 0
    return copy


@DTYPES
@pytest.mark.parametrize("d", [2, 4, 8, 16, 32, 48, 64])
def test_rows_read_where_they_lie_are_not_overrun(cpu_place, dtype, d):
    for n in [*range(70, 84), 4097, 4098]:
        Z = unit_rows(np.random.default_rng(n), 2, n, d, dtype=dtype)
        found = cpu_place(cf.coding_rate, before_a_locked_page(Z), **OPTIONS)
        assert_contract(found, oracle.rate(Z, 0.5))


@DTYPES
@pytest.mark.parametrize("shape", [(300, 130, 32), (40, 301, 100), (3, 9001, 64), (140, 30, 260)])
def test_batches_too_large_for_the_cache(cpu_place, dtype, shape):
    Z = unit_rows(np.random.default_rng(shape), *shape, dtype=dtype)
    assert Z.nbytes > 4 << 20
    value, gradient = oracle.rate(Z, 0.5)
    Z = before_a_locked_page(Z)
    assert_contract(cpu_place(cf.coding_rate, Z, **OPTIONS), (value, gradient))
    assert_contract(cpu_place(cf.coding_rate, Z[::-1], **OPTIONS), (value[::-1], gradient[::-1]))


@DTYPES
def test_batches_around_the_lanes(cpu_place, dtype):
    for batch in around(8, 16):
        check(cpu_place, dtype, batch, 7, 3)
    for shape in [(1, 1), (16, 16), (17, 17), (16, 64), (16, 65), (64, 16), (65, 15), (2, 500)]:
        check(cpu_place, dtype, 9, *shape)


@DTYPES
@pytest.mark.parametrize(("d", "sizes"), [(4, around(4, 16)), (20, around(10, 20)), (3, [17] * 70)])
def test_classes_around_the_long_threshold(cpu_place, dtype, d, sizes):
    rng = np.random.default_rng(d)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    Z, Z_hat = unit_rows(rng, 2, len(y), d, dtype=dtype)
    expected = oracle.objective(Z, Z_hat, y, len(sizes), 0.5)
    assert_contract(cpu_place(cf.ctrl_objective, Z, Z_hat, y, **OPTIONS), expected)


@DTYPES
def test_classes_too_large_for_the_cache_beside_a_small_source(cpu_place, dtype):
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat(np.arange(6), [25_000, 1, 255, 256, 257, 700]))
    Z, small = unit_rows(rng, len(y), 41, dtype=dtype), unit_rows(rng, 1800, 41, dtype=dtype)
    assert Z.nbytes > 4 << 20
    expected = oracle.reduction(Z, y, 6, 0.5)
    assert_contract(cpu_place(cf.rate_reduction, Z, y, **OPTIONS), expected, floor=1e-2)
    y2 = np.arange(1800) % 3
    expected = oracle.distance(Z, small, y, y2, 6, 0.5)
    assert_contract(cpu_place(cf.rate_distance, Z, small, y, y2, **OPTIONS), expected)


@DTYPES
@pytest.mark.parametrize("d", [23, 24, 300])
def test_soft_classes_around_the_span(cpu_place, dtype, d):
    rng = np.random.default_rng(d)
    Z, weights = unit_rows(rng, 3, 12, d, dtype=dtype), rng.random((3, 12, 4))
    Z[1] = oracle.low_rank(rng, 12, d, 2, 30)
    Z[0, :2], Z[0, 5], Z[2, 3, 1] = 0, Z[0, 4], np.inf
    weights[:, 7], weights[..., 3] = 0, 0
    options = {"membership": weights, **OPTIONS}
    value, gradients = cpu_place(cf.rate_reduction, Z, **options)
    expected, by_each = cf.rate_reduction(Z, backend="reference", **options)
    for found, wanted in zip((value, *gradients), (expected, *by_each), strict=True):
        assert_close(found[:2], wanted[:2], 1e-4 if dtype == np.float32 else 1e-9)
        assert np.isnan(found[2]).all()


def test_every_float16_is_read_exactly(cpu_place):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(-1, 1, 1)
    expected = cpu_place(cf.coding_rate, halves.astype(np.float32), **OPTIONS)
    assert np.array_equal(cpu_place(cf.coding_rate, halves, **OPTIONS)[1], expected[1])


def test_offsets_past_two_to_the_31():
    Z = unit_rows(np.random.default_rng(0), 2, 3, 5, dtype=np.float16)
    untouched = np.frombuffer(mmap.mmap(-1, 2**33 + 4096), np.float16)
    spread = np.ndarray(Z.shape, np.float16, untouched, strides=(2**32 + 64, 2**31, 2))
    spread[...] = Z
    y = np.array([1, 0, 1])
    assert_contract(cf.rate_reduction(spread, y, **OPTIONS), oracle.reduction(Z, y, 2, 0.5))
