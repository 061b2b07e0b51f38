"""Masks and normalised rows, against dropping and normalising the rows in float64 beforehand."""

import numpy as np
import pytest

from ctrlfast._arrays import to_host
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import native, reference
from ctrlfast._rates.terms import (
    CLASS_RATES,
    CODING_RATE,
    CTRL_OBJECTIVE,
    RATE_DISTANCE,
    RATE_REDUCTION,
    Family,
    Terms,
)
from cuda_devices import (
    EVERYTHING,
    GPU,
    ROUTES,
    both_types,
    everywhere,
    on,
    padded,
    raw_rows,
    request_of,
    seeded_rows,
)
from svd_oracle import assert_close

every_route = pytest.mark.parametrize("route", ROUTES)
every_option = pytest.mark.parametrize("option", ["mask", "normalize", "both"])


def unit(Z):
    """The normalised rows, and a function that takes a gradient at them back to the raw rows."""
    Z = Z.astype(np.float64)
    norms = np.hypot.reduce(Z, axis=-1, keepdims=True)
    divisors = np.maximum(norms, 1e-12)
    U = Z / divisors
    return U, lambda G: (G - (norms >= 1e-12) * (U * G).sum(-1, keepdims=True) * U) / divisors


def scattered(kept, rows):
    whole = np.zeros((len(kept), rows.shape[-1]))
    whole[kept] = rows
    return whole


def expected_entry(request, entry):
    """The outputs of one entry, from the reference's plain rates."""
    changes, kept, back = {"mask1": None, "mask2": None, "normalize": False}, {}, {}
    for s in "12":
        Z, y, mask = (getattr(request, name + s) for name in ("rows", "labels", "mask"))
        if Z is None:
            continue
        kept[s] = np.broadcast_to(True if mask is None else mask != 0, Z.shape[:-1])[entry]
        rows = Z[entry][kept[s]].astype(np.float64)
        changes["rows" + s], back[s] = unit(rows) if request.normalize else (rows, np.asarray)
        if request.membership is None:
            changes["labels" + s] = np.broadcast_to(0 if y is None else y, Z.shape[:-1])[entry][
                kept[s]
            ]
    if request.membership is not None:
        changes["membership"] = request.membership[entry][kept["1"]].astype(np.float64)
    total, values, *gradients, by_weight = reference.rates(
        NUMPY, request._replace(**changes), EVERYTHING
    )
    return (
        total,
        values,
        *(
            None if G is None else scattered(kept[s], back[s](G))
            for s, G in zip("12", gradients, strict=True)
        ),
        None if by_weight is None else scattered(kept["1"], by_weight),
    )


def check(device, request, tolerance=None):
    tolerance = tolerance or (1e-11 if request.rows1.dtype == np.float64 else 1e-4)
    actual = device.rates(request)
    for entry in np.ndindex(request.rows1.shape[:-2]):
        for a, e in zip(actual, expected_entry(request, entry), strict=True):
            assert (a is None) == (e is None)
            if e is not None:
                assert_close(a[entry], e, tolerance)
    masks = (request.mask1, request.mask2, request.mask1)
    for gradient, mask in zip(actual[2:], masks, strict=True):
        if gradient is not None and mask is not None:
            assert not gradient[np.broadcast_to(mask == 0, gradient.shape[:-1])].any()
    return actual


def with_option(request, option):
    request = request._replace(normalize=option != "mask")
    return request if option == "normalize" else padded(request)


@on("crowded", GPU)
@every_route
@every_option
@pytest.mark.parametrize("shape", [(3, 70, 24), (3, 30, 135), (3, 36, 27)], ids=str)
def test_a_rate_on_either_side(device, route, option, shape):
    device.set(**ROUTES[route])
    check(device, with_option(request_of(CODING_RATE, raw_rows(*shape)), option))


@on("crowded", GPU)
@every_route
def test_a_term_is_factored_on_its_smaller_side_after_masking(device, route):
    # Ten rows are well conditioned. Their 30 × 30 Gram is not, and float32 could not invert it.
    device.set(**ROUTES[route])
    request = request_of(CODING_RATE, raw_rows(100, 30), mask1=np.arange(100) % 10 == 3)
    check(device, request._replace(eps_sq=1e-8, precision="float32"))


@everywhere
@both_types
@every_route
def test_five_families_with_labels(device, route, dtype):
    device.set(**ROUTES[route])
    Z1, Z2 = raw_rows(2, 60, 14, dtype=dtype), raw_rows(2, 19, 14, dtype=dtype)
    y1, y2 = np.arange(60) % 5 % 3 * (np.arange(60) % 2), np.arange(19, dtype=np.int32) % 3
    check(device, with_option(request_of(CTRL_OBJECTIVE, Z1, y1, Z2, y2, k=4), "both"))


@on("crowded", GPU)
@every_route
@pytest.mark.parametrize("unmasked", ["mask1", "mask2", None])
@pytest.mark.parametrize("k", [1, 2])
def test_two_sources_without_labels(device, route, unmasked, k):
    device.set(**ROUTES[route])
    clean = request_of(CTRL_OBJECTIVE, raw_rows(2, 25, 18), None, raw_rows(2, 40, 18), k=k)
    request = with_option(clean, "both")
    if unmasked:
        rows = "rows" + unmasked[-1]
        request = request._replace(**{unmasked: None, rows: getattr(clean, rows)})
    check(device, request)


@on("h100", GPU)
@every_route
def test_a_source_in_no_term_gets_zeros(device, route):
    device.set(**ROUTES[route])
    request = request_of(Terms(pooled2=Family(1.0)), raw_rows(9, 5), None, raw_rows(12, 5))
    assert not check(device, with_option(request, "both"))[2].any()


@everywhere
@every_option
@both_types
def test_soft_classes(device, option, dtype):
    weights = np.random.default_rng(0).random((2, 150, 3)).astype(dtype)
    request = request_of(RATE_REDUCTION, raw_rows(2, 150, 67, dtype=dtype), k=3, membership=weights)
    check(device, with_option(request, option))


@on("crowded", GPU)
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((300, 170), {}),
        ((200, 170), {}),
        ((330, 100), {**ROUTES["staged"], "large_tile_percent": 0}),
        ((2500, 6), {**ROUTES["shared"], "one_block_sort_rows": 0}),
    ],
    ids=["panels", "panels until masked", "large tiles", "sorted by many blocks"],
)
def test_large_terms(device, shape, settings):
    device.set(**settings)
    request = request_of(RATE_REDUCTION, raw_rows(*shape), np.arange(shape[0]) % 9 // 8, k=2)
    check(device, with_option(request, "both"))


@on("h100", GPU)
@every_route
@pytest.mark.parametrize("dtype", [bool, np.int32, np.int64])
def test_entries_that_keep_no_row_one_row_and_every_row(device, route, dtype):
    device.set(**ROUTES[route])
    mask = (np.arange(140) < np.array([[0], [1], [140]])).astype(dtype)[:, ::-1]
    for terms, y in ((CODING_RATE, None), (RATE_REDUCTION, np.arange(140) % 2)):
        request = request_of(terms, raw_rows(3, 140, 7), y, k=1 if y is None else 2, mask1=mask)
        total, values, gradient, *_ = device.rates(request)
        assert total[0] == 0
        assert not values[0].any()
        assert not gradient[0].any()
        assert_close(values[1], expected_entry(request, 1)[1], 1e-5)
        assert_close(gradient[2], expected_entry(request, 2)[2], 1e-4)
    check(device, request._replace(mask1=(np.arange(140) % 3 > 0).astype(dtype)))


@on("h100", GPU)
@every_route
@pytest.mark.parametrize("terms", [CODING_RATE, RATE_REDUCTION])
@pytest.mark.parametrize("fault", ["mask", "row"])
def test_an_entry_that_fails_is_nan_but_for_its_masked_rows(device, route, terms, fault):
    device.set(**ROUTES[route])
    y = None if terms is CODING_RATE else np.arange(20) % 2
    Z, mask = raw_rows(2, 20, 6), np.tile(np.arange(20) % 4 // 2, (2, 1))
    if fault == "mask":
        mask[0, 3] = 2
    else:
        Z[0, 3, 1] = np.inf
    request = request_of(terms, Z, y, k=1 if y is None else 2, mask1=mask, normalize=True)
    total, values, gradient, *_ = device.rates(request)
    assert np.isnan(total[0])
    assert np.isnan(values[0]).all()
    assert np.isnan(gradient[0, mask[0] != 0]).all()
    assert not gradient[0, mask[0] == 0].any()
    assert_close(gradient[1], expected_entry(request, 1)[2], 1e-4)


@on("h100", GPU)
@pytest.mark.parametrize("route", ["warp", "block", "staged"])
@pytest.mark.parametrize("shape", [(14, 8), (14, 45)], ids=str)
@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 3e38), (np.float64, 1e307)])
def test_rows_of_any_norm(device, route, shape, precision, dtype, largest):
    device.set(**ROUTES[route])
    norms = np.array([0, 1e-30, 1e-13, 1e-10, 1e25, largest, 1] * 2)[:, None]
    Z = (seeded_rows(*shape, dtype=np.float64) * norms).astype(dtype)
    request = request_of(CODING_RATE, Z, normalize=True, precision=precision)
    total, _, gradient, *_ = device.rates(request)
    expected = expected_entry(request, ())
    assert_close(total, expected[0], 1e-5)
    for row, exact, norm in zip(gradient, expected[2], norms, strict=True):
        # Row by row, since their sizes differ. The longest row's gradient is subnormal.
        assert_close(row * norm.clip(1e-12), exact * norm.clip(1e-12), 1e-4, floor=1e-6)


@on("crowded", GPU)
@every_route
@pytest.mark.parametrize("form", ["float16", "bfloat16", "columns first", "unaligned"])
def test_other_types_and_strides(device, route, form):
    device.set(**ROUTES[route])
    Z = raw_rows(50, 20)
    if form == "bfloat16":
        if device.library.xp is not np:
            pytest.skip("CuPy has no bfloat16")
        bits = (Z.view(np.uint32) >> 16).astype(np.uint16)
        given, Z = bits, (bits.astype(np.uint32) << 16).view(np.float32)
    elif form == "float16":
        given = Z = (1000 * Z).astype(np.float16)  # whose squares overflow in float16
    else:
        given = np.asfortranarray(Z) if form == "columns first" else np.c_[Z[:, 0], Z][:, 1:]
    request = request_of(CODING_RATE, Z, normalize=True, mask1=np.arange(50) % 5 > 0)
    total, _, gradient, *_ = device.rates(request._replace(rows1=given))
    expected = expected_entry(request, ())
    assert_close((total, gradient), (expected[0], expected[2]), 1e-4)


@on("crowded", GPU)
@every_route
@pytest.mark.parametrize("terms", [CODING_RATE, CLASS_RATES, RATE_DISTANCE, "soft"])
def test_collapsed_rows_are_redone(device, route, terms):
    device.set(**ROUTES[route])
    Z = seeded_rows(90, 20, rank=3) * np.geomspace(1e-8, 1e25, 90, dtype=np.float32)[:, None]
    y = np.arange(90) % 5 // 4
    if terms == "soft":
        request = request_of(CLASS_RATES, Z, k=2, membership=np.float32(np.c_[y, 1 - y] + 0.1))
    elif terms is RATE_DISTANCE:
        request = request_of(terms, Z, y, seeded_rows(90, 20, rank=2), y, k=2)
    else:
        request = request_of(terms, Z) if terms is CODING_RATE else request_of(terms, Z, y, k=2)
    request = with_option(request._replace(eps_sq=1e-6), "both")
    check(device, request, 1e-4)
    in_float32 = device.rates(request._replace(precision="float32"))[1]
    assert not np.allclose(in_float32, expected_entry(request, ())[1], rtol=1e-4)


@on("crowded", GPU)
@every_route
def test_trained_features_stay_in_float32_once_normalised(device, route):
    device.set(**ROUTES[route])
    Z = seeded_rows(220, 30, rank=8) * np.geomspace(1e-3, 1e3, 220, dtype=np.float32)[:, None]
    y = (np.arange(220) % 6 == 0).astype(int)
    request = with_option(request_of(RATE_REDUCTION, Z, y, k=2, eps_sq=0.0104), "both")
    in_float32 = device.rates(request._replace(precision="float32"))
    assert all(map(np.array_equal, check(device, request, 1e-3), in_float32))


@everywhere
@every_option
@pytest.mark.parametrize("classes", ["none", "hard", "soft"])
def test_grams_and_products(device, option, classes):
    n, d, k, random = 80, 9, 1 if classes == "none" else 3, np.random.default_rng(0)
    y = np.arange(n) % k
    weights = random.random((n, k)) if classes == "soft" else np.eye(k)[y]
    given = {"hard": {"labels1": y}, "soft": {"membership": weights}}.get(classes, {})
    clean = raw_rows(n, d)
    request = with_option(request_of(CLASS_RATES, clean, k=k)._replace(**given), option)
    operators = random.standard_normal((k, d, d))
    operators += operators.mT

    library, xp = device.library, device.library.xp
    Z, *source = map(
        device.put, (request.rows1, request.labels1, request.membership, request.mask1)
    )
    source = (*native._place(library, Z), Z, *source, request.normalize)
    grams, masses = library.empty((k, d, d), Z, xp.float64), library.empty((k,), Z, xp.float64)
    gradient, forms = library.empty((n, d), Z), library.empty((n, k), Z)
    device.module.grams(*source, k, grams, masses)
    device.module.products(
        *source, device.put(operators), gradient, forms if classes == "soft" else None
    )

    U, back = unit(clean) if request.normalize else (clean.astype(float), np.asarray)
    kept = np.ones((n, 1)) if request.mask1 is None else request.mask1[:, None]
    weights = weights * kept
    assert_close(to_host(grams), np.einsum("ij,ia,ib->jab", weights, U, U), 1e-13)
    assert_close(to_host(masses), weights.sum(0), 1e-13)
    assert_close(to_host(gradient), back(np.einsum("ij,ia,jab->ib", weights, U, operators)), 1e-6)
    if classes == "soft":
        assert_close(to_host(forms), kept * np.einsum("ia,jab,ib->ij", U, operators, U) / 2, 1e-6)
