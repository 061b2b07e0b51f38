"""Each route keeps trained features in float32, and holds the contract on hard terms."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import ctrlfast as cf
from bench import hard_terms
from ctrlfast._rates.terms import CLASS_RATES, CODING_RATE, RATE_DISTANCE, RATE_REDUCTION, Wanted
from cuda_devices import GPU, ROUTES, check_rates, on, request_of, seeded_rows
from places import enter
from svd_oracle import assert_contract, rate, trained_like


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


def past_the_default_rounding(rows, d, rank):
    """Rows and an ε² at which only a measurement of their Gram lets a term stand."""
    Z = seeded_rows(rows, d, rank=rank)
    return Z, d / (60 * rank * np.log(400))


@on("crowded", GPU)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("route", ROUTES)
def test_rounding_is_measured_on_every_kind_of_term(device, route, dtype):
    device.set(**ROUTES[route])
    Z, eps_sq = past_the_default_rounding(150, 30, 8)
    Z, y = Z.astype(dtype), (np.arange(150) % 6 == 0).astype(int)
    request = request_of(RATE_REDUCTION, Z, y, k=2, eps_sq=eps_sq)
    assert stays_in_float32(device, request)
    assert stays_in_float32(device, request, Wanted())
    pair = request._replace(terms=RATE_DISTANCE, rows2=Z[::-1], labels2=y)
    assert stays_in_float32(device, pair)
    weights = np.random.default_rng(0).random((150, 2), np.float32)
    soft = request_of(CLASS_RATES, Z, k=2, membership=weights, eps_sq=eps_sq)
    assert stays_in_float32(device, soft, Wanted())


@on("h100", GPU)
@pytest.mark.parametrize(
    ("route", "d"), [("warp", 30), ("block", 30), ("staged", 30), ("staged", 170)]
)
def test_a_gram_that_was_rounded_one_way_is_redone(device, route, d):
    device.set(**ROUTES[route])
    Z, eps_sq = past_the_default_rounding(640, d, 8)
    assert stays_in_float32(device, request_of(CODING_RATE, Z, eps_sq=eps_sq))
    # Each loud row swallows the squares of the 63 quiet ones after it.
    Z[::64] *= 8
    Z[np.arange(640) % 64 > 0] = np.repeat(Z[::64], 63, axis=0) * 1.5e-4
    assert not stays_in_float32(device, request_of(CODING_RATE, Z, eps_sq=eps_sq))


@on("crowded", GPU)
@pytest.mark.parametrize("route", ["warp", "block", "staged"])
@pytest.mark.parametrize("trace", [60, 110])
def test_a_loud_row_that_swallows_whole_blocks_of_quiet_ones(device, route, trace):
    device.set(**ROUTES[route], split_items=1)
    Z = np.random.default_rng(0).choice(np.float32([-1, 1]), (4096, 8))
    Z[1:64] *= 0.999 * 2.0**-12
    Z[64:] *= 0.999 * 2.0**-15
    eps_sq = 8 * 8 / (4096 * trace)
    value, _, gradient, *_ = device.rates(request_of(CODING_RATE, Z, eps_sq=eps_sq))
    assert_contract((value, gradient), rate(Z, eps_sq))


@on("h100", GPU)
def test_tensor_cores_and_very_long_terms_are_redone_unmeasured(device):
    device.set(**ROUTES["staged"])
    Z, eps_sq = past_the_default_rounding(8193, 12, 8)
    assert stays_in_float32(device, request_of(CODING_RATE, Z[1:], eps_sq=eps_sq))
    assert not stays_in_float32(device, request_of(CODING_RATE, Z, eps_sq=eps_sq))
    if device.module.cuda_settings(0)["tensor_cores_float32"][3]:
        device.set(tensor_cores_float32=1)
        assert not stays_in_float32(device, request_of(CODING_RATE, Z[:200], eps_sq=eps_sq))


@on("h100", GPU)
@pytest.mark.parametrize("d", [30, 170])
def test_moments_take_the_closer_test(device, d):
    Z, eps_sq = past_the_default_rounding(200, d, 8)
    results = [
        device.run("factors", Z.T @ Z / 200, eps_sq, precision, True)
        for precision in ("auto", "float32")
    ]
    assert same_bits(*results)


@on("crowded", GPU)
@pytest.mark.parametrize("route", ["warp", "staged"])
def test_hard_terms_at_the_edge_of_the_redo(device, route, monkeypatch, request):
    device.set(**ROUTES[route])
    place = enter("shim" if device.library.xp is np else "cuda", monkeypatch, request)
    names = ("coding_rate", "rate_from_moment", "class_rates")
    there = {name: functools.partial(place, getattr(cf, name)) for name in names}
    monkeypatch.setattr(hard_terms, "cf", SimpleNamespace(**there))
    trials = [trial for seed in range(35) for trial in hard_terms.trials(seed, 24)]
    assert sum(trial.at_the_edge for trial in trials) >= 20
    for trial in trials:
        assert trial.value_error <= 1e-4, trial
        assert trial.gradient_error <= 1e-3, trial
