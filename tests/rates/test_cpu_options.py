"""The routes of the CPU kernels that only masks, normalising and Hessian products take."""

import functools

import numpy as np
import pytest

import ctrlfast as cf
import svd_oracle as oracle
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import native, reference, terms
from svd_oracle import assert_close, assert_contract, low_rank, unit_rows

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def check_normalized(place, dtype, n, d, eps_sq=0.5):
    rng = np.random.default_rng([n, d])
    Z = (rng.standard_normal((n, d)) * rng.lognormal(size=(n, 1))).astype(dtype)
    norms = np.linalg.norm(Z.astype(float), axis=1, keepdims=True)
    U = Z / norms
    value, at_units = oracle.rate(U, eps_sq)
    projected = at_units - U * (U * at_units).sum(1, keepdims=True)
    found, gradient = place(cf.coding_rate, Z, eps_sq=eps_sq, normalize=True, return_grad=True)
    assert_contract((found, gradient * norms), (value, projected), np.linalg.norm(at_units))


@DTYPES
def test_every_remainder_of_rows_and_columns(cpu_place, dtype):
    for n in range(1, 35):
        check_normalized(cpu_place, dtype, n, 36 - n)


@DTYPES
@pytest.mark.parametrize("shape", [(3, 1100), (2, 2**16), (2, 2**16 + 1), (2100, 9)], ids=str)
def test_rows_that_take_several_panels_or_sums(cpu_place, dtype, shape):
    check_normalized(cpu_place, dtype, *shape)


@pytest.mark.parametrize("eps_sq", [3.9, 4.1, 1e7])
def test_the_projection_is_folded_only_where_that_is_accurate(cpu_place, eps_sq):
    check_normalized(cpu_place, np.float32, 20, 80, eps_sq)


def product(backend, request):
    return backend.hessian_products(NUMPY, request, terms.Wanted(gradient1=True)).gradient1


@pytest.mark.parametrize("shape", [(100, 24), (80, 150)], ids=str)
@pytest.mark.parametrize("eps_sq", [10.0, 1e-1, 1e-3, 1e-5, 1e-8])
def test_a_direction_within_the_span_of_collapsed_rows(cpu_place, shape, eps_sq):
    # The product is smaller than each of its two parts by the condition number.
    Z = low_rank(np.random.default_rng(0), *shape, 3, 1)
    U, s, Vt = np.linalg.svd(Z.astype(float), full_matrices=False)
    alpha = shape[1] / (shape[0] * eps_sq)
    expected = U * (alpha * s * (1 - alpha * s**2) / (1 + alpha * s**2) ** 2) @ Vt
    request = terms.Request(terms.CODING_RATE, Z, eps_sq=eps_sq, direction1=Z)
    assert_close(product(native, request), expected, 1e-3)


def test_terms_that_nearly_cancel_are_summed_in_float64(cpu_place):
    rng = np.random.default_rng(0)
    Z = np.tile(low_rank(rng, 20, 8, 2, 1), (2, 1))
    Z[0] *= 1.001
    V = np.tile(unit_rows(rng, 20, 8), (2, 1))
    request = terms.Request(
        terms.RATE_REDUCTION, Z, labels1=np.arange(40) // 20, n_classes=2, direction1=V
    )
    exact = product(reference, request._replace(rows1=Z.astype(float), direction1=V.astype(float)))
    assert_close(product(native, request), exact, 1e-5)


@pytest.mark.parametrize(("shape", "k"), [((9000, 40), 3), ((90, 3000), 2), ((60, 50, 40), 2)])
def test_threads_change_nothing_but_rounding(request, shape, k):
    request.addfinalizer(functools.partial(cf.set_num_threads, cf.info()["threads"]))
    rng = np.random.default_rng(1)
    Z, V = rng.standard_normal((2, *shape))
    y, mask = rng.integers(k, size=shape[:-1]), rng.random(shape[:-1]) < 0.9
    job = terms.Request(
        terms.RATE_REDUCTION, Z, labels1=y, n_classes=k, mask1=mask, normalize=True, direction1=V
    )
    results = []
    for threads in (1, 3):
        cf.set_num_threads(threads)
        _, alone = cf.coding_rate(Z, eps_sq=0.5, mask=mask, normalize=True, return_grad=True)
        gradient = native.rates(NUMPY, job, terms.Wanted(gradient1=True)).gradient1
        results.append((alone, gradient, product(native, job)))
    assert_close(results[1], results[0], 1e-11)
