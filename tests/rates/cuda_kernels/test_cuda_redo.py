"""Each route keeps trained features in float32, and holds the contract on hard terms."""

import numpy as np
import pytest

from bench import hard_terms
from ctrlfast._rates.terms import (
    CLASS_RATES,
    CODING_RATE,
    MATRICES,
    RATE_DISTANCE,
    RATE_REDUCTION,
    Wanted,
)
from cuda_devices import GPU, ROUTES, check_rates, on, request_of, seeded_rows
from svd_oracle import assert_close, assert_contract, rate, trained_like


def same_bits(first, second):
    return all(map(np.array_equal, first, second))


def stays_in_float32(device, request, wanted=Wanted(True, True, True)):  # noqa: B008
    auto = check_rates(device, request, wanted, tolerance=1e-3)
    return same_bits(auto, device.rates(request._replace(precision="float32"), wanted))


@on("h100", GPU)
@pytest.mark.parametrize("eps_sq", [0.1, 0.01])
@pytest.mark.parametrize(
    ("route", "n", "d", "k"),
    [
        ("block", 400, 128, 8),
        ("staged", 1000, 128, 10),
        ("shared", 700, 128, 5),
        ("shared", 400, 170, 2),
    ],
)
def test_trained_features_stay_in_float32(device, route, n, d, k, eps_sq):
    device.set(**ROUTES[route])
    Z, y = trained_like(np.random.default_rng(0), n, d, k)
    assert stays_in_float32(device, request_of(RATE_REDUCTION, Z, y, k=k, eps_sq=eps_sq))


def assert_redone(device, request):
    """Float32 is far less accurate than this on a term that needs probes, however it rounds."""
    check_rates(device, request, Wanted(gradient1=True), tolerance=hard_terms.FLOAT64_ERROR)


def past_the_worst_case(rows, d, rank):
    """Rows and an ε² at which only probes let a term stand."""
    return seeded_rows(rows, d, rank=rank), d / (60 * rank * np.log(400))


@on("crowded", GPU)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("route", ROUTES)
def test_every_kind_of_term_is_probed(device, route, dtype):
    device.set(**ROUTES[route])
    Z, eps_sq = past_the_worst_case(150, 30, 8)
    Z, y = Z.astype(dtype), (np.arange(150) % 6 == 0).astype(int)
    request = request_of(RATE_REDUCTION, Z, y, k=2, eps_sq=eps_sq)
    assert stays_in_float32(device, request)
    assert stays_in_float32(device, request, Wanted())
    pair = request._replace(terms=RATE_DISTANCE, rows2=Z[::-1], labels2=y)
    assert stays_in_float32(device, pair)
    raw = Z * np.geomspace(1, 100, 150, dtype=dtype)[:, None]
    options = {"rows1": raw, "normalize": True, "mask1": np.arange(150) % 7 > 0}
    assert stays_in_float32(device, request._replace(**options))
    weights = np.random.default_rng(0).random((150, 2), np.float32)
    soft = request_of(CLASS_RATES, Z, k=2, membership=weights, eps_sq=2 * eps_sq)
    assert stays_in_float32(device, soft)


@on("h100", GPU)
@pytest.mark.parametrize(
    ("route", "d"), [("warp", 30), ("block", 30), ("staged", 30), ("staged", 170)]
)
@pytest.mark.parametrize("side", ["columns", "rows"])
def test_probes_find_a_direction_that_the_gram_absorbed(device, route, d, side):
    device.set(**ROUTES[route])
    half = np.random.default_rng(0).choice(np.float32([-1.001, 1.001]), (640, d // 2))
    Z = np.hstack([half, -half]) * (np.arange(640) % 64 == 0)[:, None]

    def request(rows):
        eps_sq = np.sum(Z**2) * (d / 640 if side == "columns" else 640 / d) / 1200
        return request_of(CODING_RATE, rows if side == "columns" else rows.T, eps_sq=float(eps_sq))

    assert stays_in_float32(device, request(Z))
    # Each large row absorbs the squares of the 63 small ones after it.
    assert_redone(device, request(np.where(Z == 0, np.float32(0.999 * 2.0**-12), Z)))


@on("crowded", GPU)
@pytest.mark.parametrize("route", ["warp", "block", "staged"])
@pytest.mark.parametrize("trace", [60, 110])
def test_a_large_row_that_absorbs_whole_blocks_of_small_ones(device, route, trace):
    device.set(**ROUTES[route], split_items=1)
    Z = np.random.default_rng(0).choice(np.float32([-1, 1]), (4096, 8))
    Z[1:64] *= 0.999 * 2.0**-12
    Z[64:] *= 0.999 * 2.0**-15
    eps_sq = 8 * 8 / (4096 * trace)
    value, _, gradient, *_ = device.rates(request_of(CODING_RATE, Z, eps_sq=eps_sq))
    assert_contract((value, gradient), rate(Z, eps_sq))


@on("h100", GPU)
def test_tensor_cores_and_very_long_terms_are_redone_without_probes(device):
    device.set(**ROUTES["staged"])
    Z, eps_sq = past_the_worst_case(8193, 12, 8)
    assert stays_in_float32(device, request_of(CODING_RATE, Z[1:], eps_sq=eps_sq))
    assert_redone(device, request_of(CODING_RATE, Z, eps_sq=eps_sq))
    if device.module.cuda_settings(0)["tensor_cores_float32"][3]:
        device.set(tensor_cores_float32=1)
        assert_redone(device, request_of(CODING_RATE, Z[:200], eps_sq=eps_sq))


@on("h100", GPU)
@pytest.mark.parametrize("d", [30, 170])
def test_moments_are_probed_by_their_lower_triangle(device, d):
    Z, eps_sq = past_the_worst_case(200, d, 8)
    moment = np.where(np.tri(d, dtype=bool), Z.T @ Z / 200, np.nan)
    results = [
        device.rates(
            request_of(MATRICES, moment, eps_sq=eps_sq, precision=precision), Wanted(gradient1=True)
        )[:3:2]
        for precision in ("auto", "float32")
    ]
    assert same_bits(*results)
    assert_close(results[0][0], rate(Z, eps_sq)[0], 1e-4)


@on("crowded", GPU)
@pytest.mark.parametrize(("route", "first"), [("warp", 0), ("staged", 33), ("shared", 66)])
def test_hard_terms_at_the_edge_of_the_redo(device, route, first):
    device.set(**ROUTES[route])
    trials = list(hard_terms.search(device, range(first, first + 33), 24, 300, steps=0))
    assert 0.2 < np.mean([trial.redone for trial in trials]) < 0.8
    worst = max(trials, key=lambda trial: trial.share)
    assert worst.share <= 1, worst
