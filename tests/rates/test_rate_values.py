"""Every rate, everywhere it runs, against singular values and finite differences."""

import numpy as np
import pytest

import ctrlfast as cf
import svd_oracle as oracle
from ctrlfast._arrays import library_of
from ctrlfast._rates import checks, execute, terms
from svd_oracle import assert_close, assert_contract, unit_rows

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])
OPTIONS = {"eps_sq": 0.5, "return_grad": True}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def ragged_labels(rng, sizes):
    return rng.permutation(np.repeat(np.arange(len(sizes)), sizes))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (50, 40), (2, 3, 7, 19), (17, 6, 5)])
def test_coding_rate(place, rng, shape, dtype):
    Z = unit_rows(rng, *shape, dtype=dtype)
    value, gradient = place(cf.coding_rate, Z, **OPTIONS)
    assert value.dtype == gradient.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_contract((value, gradient), oracle.rate(Z, 0.5))
    assert np.array_equal(place(cf.coding_rate, Z, eps_sq=0.5), value)


@DTYPES
@pytest.mark.parametrize("sizes", [(17, 17, 17), (1, 0, 45, 7, 20), (30, 25), (3, 2), (9,)])
def test_labelled_rates(place, rng, sizes, dtype):
    y, k = ragged_labels(rng, sizes), len(sizes)
    Z, Z_hat = unit_rows(rng, 2, 2, len(y), 20, dtype=dtype)
    assert_contract(place(cf.class_rates, Z, y, **OPTIONS), oracle.class_rates(Z, y, k, 0.5))
    assert_contract(place(cf.rate_reduction, Z, y, **OPTIONS), oracle.reduction(Z, y, k, 0.5), 1)
    expected = oracle.objective(Z, Z_hat, y, k, 0.5)
    assert_contract(place(cf.ctrl_objective, Z, Z_hat, y, **OPTIONS), expected, 1)
    assert_close(place(cf.ctrl_objective, Z, Z_hat, y, eps_sq=0.5), expected[0], 1e-4, 1)


@DTYPES
@pytest.mark.parametrize(
    ("sizes1", "sizes2"), [((5, 30, 12, 0, 22), (4, 3, 12, 6, 25)), ((8, 2), (0, 9))]
)
def test_distance_between_unequal_classes(place, rng, sizes1, sizes2, dtype):
    y1, y2 = ragged_labels(rng, sizes1), ragged_labels(rng, sizes2)
    Z1, Z2 = unit_rows(rng, len(y1), 18, dtype=dtype), unit_rows(rng, len(y2), 18, dtype=dtype)
    expected = oracle.distance(Z1, Z2, y1, y2, len(sizes1), 0.5)
    assert_contract(place(cf.rate_distance, Z1, Z2, y1, y2, **OPTIONS), expected, 1)
    expected = oracle.distance(Z1, Z2, 0 * y1, 0 * y2, 1, 0.5)
    assert_contract(place(cf.rate_distance, Z1, Z2, **OPTIONS), expected, 1)


def test_each_entry_may_have_its_own_labels(place, rng):
    Z, y = unit_rows(rng, 2, 3, 25, 6), rng.integers(3, size=(2, 1, 25))
    value, gradient = place(cf.rate_reduction, Z, y, **OPTIONS)
    for i in range(2):
        assert_contract((value[i], gradient[i]), oracle.reduction(Z[i], y[i, 0], 3, 0.5))


def test_an_absent_class_adds_exactly_zero(place, rng):
    Z, y = unit_rows(rng, 50, 40), rng.choice([0, 3], 50)
    values = place(cf.class_rates, Z, y, eps_sq=0.5, n_classes=5)
    assert list(values > 0) == [True, False, False, True, False]
    assert list(values[[1, 2, 4]]) == [0, 0, 0]


@DTYPES
@pytest.mark.parametrize(("n", "d"), [(30, 8), (9, 40)])
def test_one_hot_membership_is_labels(place, rng, n, d, dtype):
    Z, y = unit_rows(rng, 2, n, d, dtype=dtype), rng.integers(3, size=n)
    value, (gradient, by_weight) = place(cf.rate_reduction, Z, membership=np.eye(4)[y], **OPTIONS)
    assert_contract((value, gradient), oracle.reduction(Z, y, 4, 0.5))
    assert by_weight.shape == (n, 4)
    assert by_weight[:, :3].all()
    assert not by_weight[:, 3].any()


@DTYPES
@pytest.mark.parametrize("order", [1, 5, 33])
def test_moments_and_logdet_read_the_lower_triangle(place, rng, order, dtype):
    Z = unit_rows(rng, 2, 3 * order, order, dtype=np.float64)
    S = (Z.mT @ Z / (3 * order)).astype(dtype)
    spoiled = np.where(np.tri(order, dtype=bool), S, np.nan)
    A = np.eye(order) + order / 0.5 * S.astype(np.float64)
    expected = np.linalg.slogdet(A)[1] / 2, order * np.linalg.inv(A)
    assert_contract(place(cf.rate_from_moment, spoiled, **OPTIONS), expected)
    expected = np.linalg.slogdet(S.astype(np.float64))[1], np.linalg.inv(S.astype(np.float64))
    assert_contract(place(cf.logdet, spoiled, return_grad=True), expected, 1e-3)
    assert_close(place(cf.logdet, spoiled), expected[0], 1e-4, 1e-3)


Y = np.arange(14) % 3
SMOOTH = {
    "coding_rate": lambda at, A, B, **o: at(cf.coding_rate, A, eps_sq=0.5, **o),
    "class_rates": lambda at, A, B, **o: at(cf.class_rates, A, Y, eps_sq=0.5, **o),
    "rate_reduction": lambda at, A, B, **o: at(cf.rate_reduction, A, Y, eps_sq=0.5, **o),
    "rate_distance": lambda at, A, B, **o: at(cf.rate_distance, A, B, Y, eps_sq=0.5, **o),
    "ctrl_objective": lambda at, A, B, **o: at(cf.ctrl_objective, A, B, Y, eps_sq=0.5, **o),
    "soft_rates": lambda at, A, B, **o: at(cf.class_rates, A, membership=B, eps_sq=0.5, **o),
    "soft_reduction": lambda at, A, B, **o: at(cf.rate_reduction, A, membership=B, eps_sq=0.5, **o),
}


@pytest.mark.parametrize("d", [4, 35])
@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_match_finite_differences(place, rng, name, d):
    A, B = rng.standard_normal((14, d)), 0.1 + rng.random((14, 3 if "soft" in name else d))
    step_a, step_b = 1e-6 * rng.standard_normal(A.shape), 1e-6 * rng.standard_normal(B.shape)
    gradient = SMOOTH[name](place, A, B, return_grad=True)[1]
    by_a, by_b = gradient if isinstance(gradient, tuple) else (gradient, 0)
    up, down = (SMOOTH[name](place, A + s * step_a, B + s * step_b).sum() for s in (1, -1))
    assert_close((by_a * step_a).sum() + (by_b * step_b).sum(), (up - down) / 2, 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_properties(place, seed):
    rng = np.random.default_rng(seed)
    n, d, k = rng.integers(8, 40), rng.integers(2, 30), rng.integers(2, 5)
    Z, y = rng.standard_normal((n, d)) * rng.random(d), rng.integers(k, size=n)
    value = place(cf.rate_reduction, Z, y, eps_sq=0.3)
    assert value > 0

    rotation, order = np.linalg.qr(rng.standard_normal((d, d)))[0], rng.permutation(n)
    assert_close(place(cf.rate_reduction, Z @ rotation, y, eps_sq=0.3), value, 1e-11)
    assert_close(place(cf.rate_reduction, Z[order], y[order], eps_sq=0.3), value, 1e-11)
    assert_close(place(cf.rate_reduction, Z, rng.permutation(k)[y], eps_sq=0.3), value, 1e-11)
    assert place(cf.rate_distance, Z[:3], Z[3:], eps_sq=0.3) > 0
    assert abs(place(cf.rate_distance, Z, Z[order], eps_sq=0.3)) < 1e-11

    # A moment is always factored on the d side, and fewer rows than columns on the n side.
    few = Z[: max(d - 1, 1)]
    moment = place(cf.rate_from_moment, few.T @ few / len(few), eps_sq=0.3)
    assert_close(place(cf.coding_rate, few, eps_sq=0.3), moment, 1e-11)


def test_term_weights_and_alpha_scales(place, rng):
    Z, y, weights = unit_rows(rng, 40, 12), ragged_labels(rng, (5, 18, 17)), rng.standard_normal(4)
    rate = terms.Terms(pooled1=terms.Family(2.0, alpha_scale=4.0), within1=terms.Family(1.0))
    library = library_of(place.put(Z))
    request = terms.Request(
        terms=rate, rows1=place.put(Z), labels1=y, n_classes=3, eps_sq=0.5, backend=place.backend
    )
    request = checks.check(library, request)._replace(term_weights=place.put(weights))
    total, values, gradient = place.get(
        execute.rates(library, request, terms.Wanted(True, True))[:3]
    )
    whole, by_whole = oracle.rate(Z, 0.5 / 4)
    parts, by_class = oracle.class_rates(Z, y, 3, 0.5, weights[1:])
    assert_close(values, [whole, *parts], 1e-5)
    expected = 2 * weights[0] * whole + parts @ weights[1:], 2 * weights[0] * by_whole + by_class
    assert_contract((total, gradient), expected)


@pytest.mark.parametrize("soft", [False, True])
def test_the_gram_and_gradient_stages_alone(place, rng, soft):
    Z, y = unit_rows(rng, 2, 30, 9), rng.integers(3, size=30)
    weights = rng.random((2, 30, 4)) if soft else np.broadcast_to(np.eye(4)[y], (2, 30, 4))
    M = rng.standard_normal((2, 4, 9, 9))
    M = M + M.mT
    inputs = tuple(map(place.put, (Z, None, weights) if soft else (Z, y, None)))
    library = library_of(inputs[0])
    backend = execute.choose(library, inputs[0], place.backend)

    grams, masses = place.get(backend.grams(library, terms.Source(*inputs), 4))
    assert_close(grams, np.einsum("bij,bip,biq->bjpq", weights, Z, Z), 1e-14)
    assert_close(masses, weights.sum(1), 1e-14)
    gradient, forms = backend.products(library, terms.Source(*inputs), place.put(M))
    assert_close(place.get(gradient), np.einsum("bij,bip,bjpq->biq", weights, Z, M), 1e-6)
    if soft:
        assert_close(place.get(forms), np.einsum("bip,bjpq,biq->bij", Z, M, Z) / 2, 1e-6)
