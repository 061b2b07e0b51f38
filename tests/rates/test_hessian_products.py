"""Hessian-vector products, everywhere they run, against differences of float64 gradients."""

import numpy as np
import pytest

import padded
from ctrlfast._arrays import library_of
from ctrlfast._rates import execute, terms
from padded import EPS_SQ, ORACLES, K
from svd_oracle import assert_close, low_rank, unit_rows


def products(place, name, rows, y, masks, normalize, directions):
    fields = {"n_classes": K, "eps_sq": EPS_SQ, "normalize": normalize, "backend": place.backend}
    for s, arrays in enumerate(zip(rows, masks, directions, strict=True), 1):
        names = f"rows{s}", f"mask{s}", f"direction{s}", f"labels{s}"
        fields |= zip(names, map(place.put, (*arrays, y)), strict=True)
    request = terms.Request(getattr(terms, name.upper()), **fields)
    result = execute.rates(library_of(request.rows1), request, terms.Wanted(False, True, True))
    assert result.total is None
    return place.get(result[2 : 2 + len(rows)])


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize(("n", "d"), [(30, 5), (9, 20)])
@pytest.mark.parametrize(
    ("dtype", "normalize", "tolerance"),
    [(np.float32, False, 1e-3), (np.float16, True, 1e-3), (np.float64, True, 1e-7)],
)
def test_padded_batches(place, name, n, d, dtype, normalize, tolerance):
    rows, y, masks = padded.batch(name, n, d, dtype)
    directions = [Z[..., ::-1] for Z in rows]  # with NaN in the masked rows
    with np.errstate(invalid="ignore"):
        expected = padded.expected_products(name, rows, y, masks, normalize, directions)
    found = products(place, name, rows, y, masks, normalize, directions)
    assert_close(found, expected, tolerance)
    assert not any(x[~mask].any() for x, mask in zip(found, masks, strict=True))


def test_a_direction_that_is_left_out_is_zero(place):
    Z, W, V = unit_rows(np.random.default_rng(0), 3, 1, 12, 4)
    call = "ctrl_objective", [Z, W], np.arange(12) % K, [None, None], True
    assert_close(
        products(place, *call, [None, V]), padded.expected_products(*call, [0 * V, V]), 1e-3
    )


@pytest.mark.parametrize(("n", "d"), [(60, 12), (18, 40)])
@pytest.mark.parametrize(
    ("rank", "norm", "normalize"), [(1, 0, False), (1, 1, True), (2, 30, False), (1, 1e3, False)]
)
def test_collapsed_features(place, n, d, rank, norm, normalize):
    random = np.random.default_rng(0)
    Z, V = low_rank(random, n, d, rank, norm)[None], unit_rows(random, 1, n, d)
    call = "class_rates", [Z], np.arange(n) % K, [None], normalize, [V]
    assert_close(products(place, *call), padded.expected_products(*call, step=1e-4), 1e-3)


@pytest.mark.parametrize(("n", "d"), [(30, 5), (9, 20)])
@pytest.mark.parametrize("norm", [1e-10, 1e25])
def test_normalised_rows_of_any_length(place, n, d, norm):
    """The first row is zero, and stays below the least norm along its direction."""
    Z, V = norm * unit_rows(np.random.default_rng(0), 2, 1, n, d)
    Z[0, 0], V[0, 0] = 0, 1e-13
    call = "coding_rate", [Z], np.zeros(n, int), [None], True, [V]
    (found,), (expected,) = products(place, *call), padded.expected_products(*call)
    assert_close(found[0, 0], expected[0, 0], 1e-3)
    assert_close(found[0, 1:], expected[0, 1:], 1e-3)
