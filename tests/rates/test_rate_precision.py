"""The precision contract, and what happens past it."""

import numpy as np
import pytest

import ctrlfast as cf
import svd_oracle as oracle
from svd_oracle import assert_close, assert_contract, low_rank, unit_rows

OPTIONS = {"eps_sq": 0.5, "return_grad": True}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("shape", [(60, 70), (70, 36), (9, 6)])
@pytest.mark.parametrize("norm", [1e-20, 1e-5, 1, 30, 1000, 3e4])
def test_low_rank_rows_of_any_norm(place, rng, shape, norm):
    Z = low_rank(rng, *shape, rank=3, norm=norm)
    assert_contract(place(cf.coding_rate, Z, **OPTIONS), oracle.rate(Z, 0.5))


def test_only_the_entries_that_need_it_are_redone(place, rng):
    Z = unit_rows(rng, 20, 9, 6)
    Z[[3, 18]] = low_rank(rng, 9, 6, 2, 1000)
    value, gradient = place(cf.coding_rate, Z, **OPTIONS)
    for entry in range(20):
        assert_contract((value[entry], gradient[entry]), oracle.rate(Z[entry], 0.5))


@pytest.mark.parametrize("collapsed", [(0,), (1,), (0, 1, 2)])
def test_collapsed_classes_beside_ordinary_ones(place, rng, collapsed):
    y = np.repeat([0, 1, 2], [40, 7, 25])
    Z, Z_hat = unit_rows(rng, 2, 72, 20)
    for j in collapsed:
        Z[y == j] = low_rank(rng, (y == j).sum(), 20, 2, 1)
    options = {"eps_sq": 1e-3, "return_grad": True}
    assert_contract(place(cf.rate_reduction, Z, y, **options), oracle.reduction(Z, y, 3, 1e-3))
    expected = oracle.objective(Z, Z_hat, y, 3, 1e-3)
    assert_contract(place(cf.ctrl_objective, Z, Z_hat, y, **options), expected)


def test_equal_pivots_do_not_hide_a_tiny_singular_value(place, rng):
    triangle = np.eye(12) - np.triu(1 + 0.1 * rng.random((12, 12)), 1)
    Z = (300 * np.linalg.qr(rng.standard_normal((12, 12)))[0] @ triangle).astype(np.float32)
    assert_contract(place(cf.coding_rate, Z, **OPTIONS), oracle.rate(Z, 0.5))
    assert_close(place(cf.coding_rate, Z, eps_sq=0.5), oracle.rate(Z, 0.5)[0], 1e-4)


def test_a_long_sum_of_identical_rows(place, rng):
    n = 20_000 if place.name == "shim" else 200_000
    Z = np.broadcast_to(unit_rows(rng, 8), (n, 8))
    shift = 8 / 0.05 * np.sum(Z[0].astype(np.float64) ** 2)
    expected = np.log1p(shift) / 2, 8 / (n * 0.05) / (1 + shift) * Z.astype(np.float64)
    assert_contract(place(cf.coding_rate, Z, eps_sq=0.05, return_grad=True), expected)


@pytest.mark.parametrize("largest", [1e2, 1e6, 1e11])
@pytest.mark.parametrize("shape", [(64, 32), (16, 64)])
def test_exactly_rank_deficient_float64(place, rng, shape, largest):
    n, d = shape
    Z = np.outer(rng.integers(1, 99, n), rng.integers(-99, 99, d)).astype(np.float64)
    alpha = largest / np.sum(Z**2)
    value, gradient = place(cf.coding_rate, Z, eps_sq=d / (n * alpha), return_grad=True)
    assert_close(value, np.log1p(largest) / 2, 1e-9 if largest <= 1e6 else 1e-4)
    assert_close(gradient, alpha / (1 + largest) * Z, max(1e-14 * largest, 1e-12))


@pytest.mark.parametrize("norm", [1e5, 1e6, 1e7, 1e9, 1e18, 1e30])
def test_past_the_limit_a_result_is_accurate_or_nan(place, rng, norm):
    Z = low_rank(rng, 40, 24, 3, norm)
    value, gradient = place(cf.coding_rate, Z, **OPTIONS)
    if np.isnan(value):
        assert np.isnan(gradient).all()
    else:
        assert_contract((value, gradient), oracle.rate(Z, 0.5))


@pytest.mark.parametrize("norm", [1e9, 1e25])
def test_huge_but_well_conditioned_rows(place, rng, norm):
    Z = np.float32(norm) * unit_rows(rng, 40, 10)
    assert_contract(place(cf.coding_rate, Z, **OPTIONS), oracle.rate(Z, 0.5))


def test_zeros_give_zero(place):
    value, gradient = place(cf.rate_reduction, np.zeros((30, 8), "f"), np.arange(30) % 2, **OPTIONS)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_or_inf_spoils_its_own_entry_alone(place, rng, bad, dtype):
    Z, y = unit_rows(rng, 9, 20, 6, dtype=dtype), np.arange(20) % 3
    Z[2, 5, 1] = bad
    for rate, arguments, options in [
        (cf.coding_rate, (Z,), {}),
        (cf.class_rates, (Z, y), {}),
        (cf.ctrl_objective, (Z[[0] * 9], Z, y), {}),
        (cf.class_rates, (Z,), {"membership": np.broadcast_to(np.eye(3)[y], (9, 20, 3))}),
    ]:
        value, gradient = place(rate, *arguments, **options, **OPTIONS)
        for output in (value, *(gradient if isinstance(gradient, tuple) else [gradient])):
            assert np.isnan(output[2]).all()
            assert np.isfinite(np.delete(output, 2, 0)).all()


def test_forced_precisions(place, rng):
    Z = unit_rows(rng, 50, 40, dtype=np.float64)
    exact = oracle.rate(Z, 0.5)
    narrow = place(cf.coding_rate, Z, precision="float32", **OPTIONS)
    assert narrow[1].dtype == np.float64
    assert_close(narrow, exact, 1e-4)
    assert np.abs(narrow[1] - exact[1]).max() > 1e-10

    Z = low_rank(rng, 50, 40, 3, 1)
    wide = place(cf.coding_rate, Z, precision="float64", **OPTIONS)
    assert wide[1].dtype == np.float32
    assert_close(wide, oracle.rate(Z, 0.5), 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logdet_of_badly_scaled_and_indefinite_matrices(place, dtype):
    scales = np.array([2.0**-40, 1, 2.0**50])
    A = np.array([[2.0, 1, 0], [1, 2, 1], [0, 1, 2]])
    broken = [A - 1.5 * np.eye(3), -A, 0 * A, np.diag([1, np.inf, 1]), np.diag([-1, -1, 1])]
    batch = np.stack([A * np.outer(scales, scales), 2.0**-100 * A, *broken]).astype(dtype)
    value, gradient = place(cf.logdet, batch, return_grad=True)
    assert_close(value[:2], np.log([4 * 2.0**20, 4 * 2.0**-300]), 1e-6)
    assert_close(gradient[0] * np.outer(scales, scales), np.linalg.inv(A), 1e-6)
    assert np.isnan(value[2:]).all()
    assert np.isnan(gradient[2:]).all()


def test_an_ill_conditioned_float32_logdet(place, rng):
    rotation = np.linalg.qr(rng.standard_normal((20, 20)))[0]
    A = (rotation * np.logspace(0, 6, 20) @ rotation.T).astype(np.float32)
    A = np.tril(A) + np.tril(A, -1).T
    expected = np.linalg.slogdet(A.astype(np.float64))[1], np.linalg.inv(A.astype(np.float64))
    assert_contract(place(cf.logdet, A, return_grad=True), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("m", [2, 5, 40])
def test_logdet_of_a_singular_matrix_is_nan_or_that_of_a_rounding_error(place, rng, m, dtype):
    X = rng.integers(1, 30, (24, m, m - 1)) * rng.choice([-1, 1], (24, m, m - 1))
    A = (X @ X.mT).astype(dtype)
    value, gradient = place(cf.logdet, A, return_grad=True)
    finite = np.isfinite(value)
    assert np.isnan(value[~finite]).all()
    assert np.isnan(gradient[~finite]).all()
    diagonal = A.diagonal(0, 1, 2).astype(np.float64)
    assert (value <= np.log(diagonal).sum(1) + np.log(m * 1e-14))[finite].all()
    assert ((gradient.diagonal(0, 1, 2) * diagonal).sum(1) >= 1e14 / m)[finite].all()


@pytest.mark.parametrize("m", [2, 5, 40])
def test_logdet_tells_definite_from_indefinite_outside_rounding(place, rng, m):
    X = rng.standard_normal((12, m, m - 1))
    X /= np.linalg.norm(X, axis=2, keepdims=True)
    scales = 2.0 ** rng.integers(-20, 20, (12, m, 1))
    for sign, outcome in [(1, np.isfinite), (-1, np.isnan)]:
        A = scales * (X @ X.mT + sign * m * 1e-14 * np.eye(m)) * scales.mT
        assert outcome(place(cf.logdet, A)).all()


@pytest.mark.parametrize("trace", [110, 190, 400, 1000])
def test_a_large_row_that_absorbs_every_small_one(place, rng, trace):
    Z = rng.choice(np.float32([-1, 1]), (64, 60))
    Z[1:] *= 0.999 * 2.0**-12
    eps_sq = 60 * 60 / (64 * trace)
    assert_contract(
        place(cf.coding_rate, Z, eps_sq=eps_sq, return_grad=True), oracle.rate(Z, eps_sq)
    )
