"""Both sides of each boundary in csrc/cpu/tuning.h and simd/vector.h, and the thread pool."""

import concurrent.futures
import mmap
import os
import subprocess
import sys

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


@pytest.fixture
def set_threads():
    before = cf.info()["threads"]
    yield cf.set_num_threads
    cf.set_num_threads(before)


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


def threaded_calls():
    rng = np.random.default_rng(4)
    tall, batch, tiny = (
        unit_rows(rng, 6000, 90),
        unit_rows(rng, 70, 60, 40),
        unit_rows(rng, 999, 6, 4),
    )
    skewed = rng.choice(6, 6000, p=[0.9, 0.03, 0.03, 0.03, 0.01, 0])
    square, soft = unit_rows(rng, 620, 600), rng.random((600, 7))
    return [
        lambda: cf.coding_rate(batch, **OPTIONS),
        lambda: cf.coding_rate(tiny, **OPTIONS),
        lambda: cf.coding_rate(tall, **OPTIONS),
        lambda: cf.coding_rate(tall.T, **OPTIONS),
        lambda: cf.coding_rate(square, **OPTIONS),
        lambda: cf.rate_reduction(tall, skewed, **OPTIONS),
        lambda: cf.rate_reduction(tall, np.arange(6000) % 90, **OPTIONS),
        lambda: cf.rate_distance(tall, tall[::-1], skewed, **OPTIONS)[1],
        lambda: cf.rate_reduction(tall[:600], membership=soft, **OPTIONS)[1],
    ]


def test_threads_agree_with_one_and_repeat_their_bits(set_threads):
    for call in threaded_calls():
        set_threads(1)
        alone = call()
        set_threads(3)
        first, second = call(), call()
        assert_close(first, alone, 1e-4)
        assert all(map(np.array_equal, first, second))


def test_callers_may_overlap(set_threads):
    set_threads(2)
    calls = threaded_calls()[:3] * 3
    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda call: call(), calls))
    for call, result in zip(calls, results, strict=True):
        assert all(map(np.array_equal, result, call()))


def test_an_error_in_a_worker_reaches_the_caller(set_threads):
    set_threads(3)
    Z, y = unit_rows(np.random.default_rng(0), 200, 60, 40), np.zeros((200, 60), int)
    y[150, 3] = 9
    with pytest.raises(ValueError, match="label 9"):
        cf.rate_reduction(Z, y, eps_sq=0.5, n_classes=2)
    assert np.isfinite(cf.coding_rate(Z, eps_sq=0.5)).all()


FORKS = """
import os, numpy as np, ctrlfast as cf
assert cf.info()["threads"] == 3
Z = np.random.default_rng(0).standard_normal((300, 60, 40))
before = cf.coding_rate(Z, eps_sq=0.5)
if os.fork() == 0:
    os._exit(0 if np.array_equal(cf.coding_rate(Z, eps_sq=0.5), before) else 1)
assert os.wait()[1] == 0
"""


def test_threads_follow_the_environment_and_survive_fork():
    environment = {**os.environ, "OMP_NUM_THREADS": "3"}
    done = subprocess.run([sys.executable, "-c", FORKS], env=environment, timeout=120, check=False)
    assert done.returncode == 0
