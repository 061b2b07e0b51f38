"""Hessian-vector products, against complex-step derivatives of the gradient's formula."""

import numpy as np
import pytest

from ctrlfast._arrays import to_host
from ctrlfast._rates import native
from ctrlfast._rates.terms import (
    CLASS_RATES,
    CODING_RATE,
    CTRL_OBJECTIVE,
    RATE_REDUCTION,
    Family,
    Request,
    Result,
    Terms,
)
from cuda_devices import GPU, both_types, everywhere, on, padded, raw_rows, request_of, seeded_rows
from svd_oracle import assert_close

STEP = 1e-40
either_way = pytest.mark.parametrize("normalize", [False, True])


def products(device, request, V1, V2=None, wanted=(True, True)):
    """The two products."""
    request, library = Request(*map(device.put, request)), device.library
    Z1, Z2 = request.rows1, request.rows2
    outputs = [
        library.empty(shape, Z1) if keep and shape else None
        for shape, keep in zip((Z1.shape, Z2 is not None and Z2.shape), wanted, strict=True)
    ]
    request = request._replace(direction1=device.put(V1), direction2=device.put(V2))
    result = Result(None, None, *outputs)
    device.module.hessian_products(*native._place(library, Z1), request, result)
    return [None if x is None else to_host(x) for x in outputs]


def expected_entry(request, V1, V2, entry):
    """The same for one entry. Both sources are stacked, and each term picks its rows."""
    stacks = []
    for s, V in (("1", V1), ("2", V2)):
        Z, y, mask = (getattr(request, name + s) for name in ("rows", "labels", "mask"))
        if Z is not None:
            by_row = (int(s), 0 if y is None else y, True if mask is None else mask != 0)
            moved = Z.astype(float) + (0j if V is None else STEP * 1j * V.astype(float))
            stacks.append(
                [moved[entry], *(np.broadcast_to(x, Z.shape[:-1])[entry] for x in by_row)]
            )
    Z, source, y, kept = map(np.concatenate, zip(*stacks, strict=True))
    Z[~kept] = 0
    norms = np.sqrt((Z * Z).sum(1, keepdims=True))
    on_sphere = request.normalize & (norms.real >= 1e-12)
    divisors = np.where(on_sphere, norms, 1e-12 if request.normalize else 1)
    U, G, term = Z / divisors, np.zeros_like(Z), -1
    for number, family in enumerate(request.terms):
        of_source = kept & (True if number == 4 else source == number % 2 + 1)
        for j in ([None] if number < 2 else range(request.n_classes)) if family.alpha_scale else []:
            rows = of_source & (True if j is None else y == j)
            X, n, d = U[rows], rows.sum(), U.shape[1]
            alpha = family.alpha_scale * d / (max(n, 1) * request.eps_sq)
            gradient = alpha * np.linalg.solve(np.eye(d) + alpha * X.T @ X, X.T).T
            term += 1
            weight = family.constant + family.per_source * n / max(of_source.sum(), 1)
            weight += family.per_pair * n / max((kept & (y == j)).sum(), 1)
            if request.term_weights is not None:
                weight *= request.term_weights[entry][term]
            G[rows] += weight * gradient
    H = ((G - on_sphere * (U * G).sum(1, keepdims=True) * U) / divisors).imag / STEP
    return H[source == 1], H[source == 2]


def check(device, request, V1, V2=None, wanted=(True, True), tolerance=None):
    tolerance = tolerance or (1e-11 if request.rows1.dtype == np.float64 else 1e-6)
    actual = products(device, request, V1, V2, wanted)
    for entry in np.ndindex(request.rows1.shape[:-2]):
        for a, e in zip(actual, expected_entry(request, V1, V2, entry), strict=True):
            if a is not None:
                assert_close(a[entry], e, tolerance)
    return actual


def direction(Z, dtype=None):
    """It is NaN where Z is, which is in the rows that `padded` masks."""
    return (0 * Z + np.random.default_rng(1).standard_normal(Z.shape)).astype(dtype or Z.dtype)


@everywhere
@either_way
@pytest.mark.parametrize(
    "shape", [(2, 2, 30, 9), (2, 9, 30), (7, 7), (1, 4), (150, 70), (70, 150)], ids=str
)
def test_a_rate_on_either_side(device, normalize, shape):
    Z = raw_rows(*shape, dtype=np.float64)
    request = request_of(CODING_RATE, Z, normalize=normalize)
    if normalize and len(Z) == 1:  # the rate of one unit row is constant
        assert np.abs(products(device, request, direction(Z))[0]).max() < 1e-14
    else:
        check(device, request, direction(Z))


@on("crowded", GPU)
@pytest.mark.parametrize(
    ("shape", "settings"),
    [((180, 170), {}), ((165, 300), {}), ((9000, 5), {}), ((90, 70), {"tensor_cores_float64": 1})],
    ids=["panels", "panels on the row side", "many parts", "tensor cores"],
)
def test_large_terms(device, shape, settings):
    if any(device.module.cuda_settings(0)[name][3] < value for name, value in settings.items()):
        pytest.skip("this device has no tensor cores")
    device.set(**settings)
    Z = raw_rows(*shape)
    check(device, request_of(CODING_RATE, Z, normalize=True), direction(Z))


def five_families(dtype, normalize):
    Z1, Z2 = raw_rows(2, 60, 14, dtype=dtype), raw_rows(2, 19, 14, dtype=dtype)
    y1, y2 = np.arange(60) % 5 % 3 * (np.arange(60) % 2), np.arange(19) % 3
    weights = np.random.default_rng(0).random((2, CTRL_OBJECTIVE.size(4)))
    request = request_of(CTRL_OBJECTIVE, Z1, y1, Z2, y2, k=4, term_weights=weights)
    return padded(request._replace(normalize=normalize))


@everywhere
@either_way
@both_types
def test_five_families_with_masks(device, normalize, dtype):
    request = five_families(dtype, normalize)
    first, second = check(device, request, direction(request.rows1), direction(request.rows2))
    assert not first[~request.mask1].any()
    assert not second[~request.mask2].any()


@on("h100", GPU)
@either_way
@pytest.mark.parametrize("output", range(2))
@pytest.mark.parametrize("given", [0, 1])
def test_one_direction_and_one_output(device, normalize, output, given):
    request, directions = five_families(np.float32, normalize), [None, None]
    Z = (request.rows1, request.rows2)[given]
    directions[given] = np.asfortranarray(direction(Z, (np.float16, np.float64)[given]))
    check(device, request, *directions, [i == output for i in range(2)])


@on("h100", GPU)
@either_way
def test_rows_in_no_term_get_zeros(device, normalize):
    Z1, Z2 = raw_rows(2, 9, 5), raw_rows(2, 12, 5)
    mask = np.array([[False], [True]]).repeat(12, 1)
    request = request_of(Terms(pooled2=Family(1.0)), Z1, None, Z2, mask2=mask, normalize=normalize)
    first, second = check(device, request, direction(Z1), direction(Z2))
    assert not any(x.any() for x in (first, second[0]))


@on("h100", GPU)
@pytest.mark.parametrize("shape", [(12, 5), (12, 30)], ids=str)
def test_rows_of_any_norm(device, shape):
    norms = np.array([0, 1e-13, 1e-10, 1e15, 1, 2] * 2)[:, None]
    Z = np.float32(seeded_rows(*shape) * norms)
    V = np.float32(direction(Z) * norms.clip(1e-12))
    request = request_of(CODING_RATE, Z, normalize=True)
    actual, expected = products(device, request, V)[0], expected_entry(request, V, None, ())[0]
    assert_close(actual * norms.clip(1e-12), expected * norms.clip(1e-12), 1e-6)


@on("h100", GPU)
@either_way
@pytest.mark.parametrize("shape", [(100, 24), (24, 100), (200, 165)], ids=str)
@pytest.mark.parametrize(("rank", "eps_sq"), [(1, 1e-3), (1, 1e-7), (3, 1e-7)])
def test_collapsed_features(device, normalize, shape, rank, eps_sq):
    Z = seeded_rows(*shape, rank=rank)
    request = request_of(CODING_RATE, Z, eps_sq=eps_sq, normalize=normalize)
    check(device, request, direction(Z), wanted=(True, False), tolerance=1e-4)


@on("h100", GPU)
@pytest.mark.parametrize("shape", [(80, 150), (200, 170)], ids=str)
@pytest.mark.parametrize("rank", [1, 3])
def test_a_direction_within_the_span_of_collapsed_features(device, shape, rank):
    # Along V = Z, each singular value's slope αs/(1 + αs²) just follows s. The product is then
    # smaller than its two parts by the condition number, which is near 1e10.
    Z, eps_sq = seeded_rows(*shape, rank=rank), 1e-8
    U, s, Vt = np.linalg.svd(Z.astype(float), full_matrices=False)
    alpha = shape[1] / (shape[0] * eps_sq)
    expected = U * (alpha * s * (1 - alpha * s**2) / (1 + alpha * s**2) ** 2) @ Vt
    assert_close(products(device, request_of(CODING_RATE, Z, eps_sq=eps_sq), Z)[0], expected, 1e-3)


@on("h100", GPU)
@either_way
@pytest.mark.parametrize("fault", ["label", "mask", "row"])
def test_an_entry_that_fails_is_nan_but_for_its_masked_rows(device, normalize, fault):
    Z, y = raw_rows(2, 20, 6), np.tile(np.arange(20) % 2, (2, 1))
    V, mask = direction(Z), np.tile(np.arange(20) % 4 // 2, (2, 1))
    {"label": y, "mask": mask, "row": Z}[fault][0, 3] = np.inf if fault == "row" else 2
    request = request_of(CLASS_RATES, Z, y, k=2, mask1=mask, normalize=normalize)
    product, _ = products(device, request, V)
    assert np.isnan(product[0, mask[0] != 0]).all()
    assert not product[0, mask[0] == 0].any()
    assert_close(product[1], expected_entry(request, V, None, 1)[0], 1e-6)


@on("h100")
@pytest.mark.parametrize(("normalize", "count"), [(False, 11), (True, 12)])
def test_the_number_of_launches(device, monkeypatch, normalize, count):
    monkeypatch.setenv("CTRLFAST_SHIM_ORDER", "none")
    Z, y = np.zeros((1000, 128), np.float32), np.zeros(1000, int)
    request = request_of(RATE_REDUCTION, Z, y, k=10, mask1=y == 0, normalize=normalize)
    with device.recording() as launches:
        products(device, request, Z, wanted=(True, False))
    assert len(launches) == count
