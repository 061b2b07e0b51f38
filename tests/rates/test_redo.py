"""Which terms are redone in float64, and that the others hold the contract all the same."""

import functools

import numpy as np
import pytest

import ctrlfast as cf
import svd_oracle as oracle
from bench import hard_terms
from ctrlfast._rates import native
from ctrlfast._rates.terms import PRECISIONS
from svd_oracle import assert_close, assert_contract, low_rank, trained_like, unit_rows


def same_bits(first, second):
    return all(map(np.array_equal, first, second))


def test_hard_terms_at_the_edge_of_the_redo(cpu_place):
    seeds = range(len(hard_terms.FAMILIES) * len(hard_terms.ROUTES))
    trials = list(hard_terms.search(hard_terms.CpuKernels(), seeds, 64, 600, steps=5))
    for route in hard_terms.ROUTES:
        assert {trial.redone for trial in trials if trial.term.route == route} == {False, True}
    worst = max(trials, key=lambda trial: trial.share)
    assert worst.share <= 1, worst


@pytest.mark.parametrize(
    ("seed", "real", "n", "d", "eps_sq"),
    [(2474, 8, 128, 8, 3e-4), (2092, 12, 128, 12, 1e-4), (3166, 11, 512, 12, 3e-4)],
)
def test_a_batch_padded_with_copies_of_one_row(place, seed, real, n, d, eps_sq):
    """Float32 is off by up to 2e-3 on these, although their condition number is moderate."""
    Z = unit_rows(np.random.default_rng(seed), real + 1, d)[np.minimum(np.arange(n), real)]
    found = place(cf.coding_rate, Z, eps_sq=eps_sq, return_grad=True)
    assert_contract(found, oracle.rate(Z, eps_sq))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(640, 30), (640, 16), (13440, 100)])
def test_probes_find_a_direction_that_the_gram_absorbed(cpu_place, shape, threads, request):
    request.addfinalizer(functools.partial(cf.set_num_threads, cf.info()["threads"]))
    cf.set_num_threads(threads)
    n, d = shape
    half = np.random.default_rng(0).choice(np.float32([-1.001, 1.001]), (10, d // 2))
    Z = np.zeros(shape, np.float32)
    Z[::64] = np.tile(np.hstack([half, -half]), (n // 640, 1))
    options = {"eps_sq": float(np.sum(Z**2)) * d / n / 1000, "return_grad": True}
    plain = cpu_place(cf.coding_rate, Z, **options)
    assert same_bits(plain, cpu_place(cf.coding_rate, Z, precision="float32", **options))
    # Each large row absorbs the squares of the 63 small ones after it.
    Z[Z == 0] = 0.999 * 2.0**-12
    expected = oracle.rate(Z, options["eps_sq"])
    assert_close(cpu_place(cf.coding_rate, Z, **options), expected, hard_terms.FLOAT64_ERROR)


@pytest.mark.parametrize("eps_sq", [0.5, 0.1, 0.01])
@pytest.mark.parametrize("n", [1000, 2000])
def test_trained_features_stay_in_float32(n, eps_sq):
    Z, y = trained_like(np.random.default_rng(0), n, 128, 10)
    options = {"eps_sq": eps_sq, "return_grad": True}
    auto = cf.rate_reduction(Z, y, **options)
    assert same_bits(auto, cf.rate_reduction(Z, y, precision="float32", **options))
    assert_contract(auto, oracle.reduction(Z, y, 10, eps_sq))
    values = cf.class_rates(Z, y, eps_sq=eps_sq)
    assert np.array_equal(values, cf.class_rates(Z, y, eps_sq=eps_sq, precision="float32"))


@pytest.mark.parametrize("n", [1000, 10_000])
def test_classes_on_lines_stay_in_float32(cpu_place, n):
    rng, y = np.random.default_rng(0), np.arange(n) % 10
    Z = unit_rows(rng, 10, 128)[y] * rng.choice(np.float32([-1, 1]), (n, 1))
    call = functools.partial(cpu_place, cf.rate_reduction, Z, y, eps_sq=0.6, return_grad=True)
    assert same_bits(call(), call(precision="float32"))
    assert_contract(call(), oracle.reduction(Z, y, 10, 0.6))


@pytest.mark.parametrize("eps_sq", [0.5, 0.1])
def test_trained_soft_classes_and_moments_stay_in_float32(cpu_place, eps_sq):
    Z, y = trained_like(np.random.default_rng(0), 1000, 128, 10)
    soft = functools.partial(cf.class_rates, Z, membership=0.99 * np.eye(10, dtype="f")[y] + 0.001)
    moment = functools.partial(cf.rate_from_moment, Z[y == 0].T @ Z[y == 0] / 20)
    for rate in soft, moment:
        auto, forced = (rate(eps_sq=eps_sq, return_grad=True, precision=p) for p in PRECISIONS[:2])
        assert np.array_equal(auto[1][0], forced[1][0])


def test_a_product_that_cancels_is_made_in_float64_from_the_float32_inverse(cpu_place):
    Z = low_rank(np.random.default_rng(0), 100, 128, 24, 1)
    call = functools.partial(cpu_place, cf.coding_rate, Z, eps_sq=0.008, return_grad=True)
    auto, forced, expected = call(), call(precision="float32"), oracle.rate(Z, 0.008)
    assert auto[0] == forced[0]
    errors = [np.linalg.norm(found[1] - expected[1]) for found in (auto, forced)]
    assert 0.1 * errors[1] < errors[0] < errors[1]
    assert_contract(auto, expected)


@pytest.mark.parametrize("shape", [(20, 9, 6), (20, 30, 20), (3, 1000, 100)])
def test_an_entry_does_not_depend_on_which_others_are_redone(cpu_place, shape):
    rng = np.random.default_rng(0)
    Z = unit_rows(rng, *shape)
    options = {"eps_sq": 0.5, "return_grad": True}
    plain = cpu_place(cf.coding_rate, Z, **options)
    Z[1:] = low_rank(rng, *shape[1:], 2, 1000)
    mixed = cpu_place(cf.coding_rate, Z, **options)
    assert same_bits([x[0] for x in plain], [x[0] for x in mixed])
    assert_close(mixed[1][1:], oracle.rate(Z[1:], 0.5)[1], 1e-6)


@pytest.mark.parametrize("collapsed", [(0, 1, 2, 3), (0, 1, 2), (1,)])
def test_large_collapsed_classes_that_a_sample_finds(cpu_place, collapsed):
    rng = np.random.default_rng(0)
    y = np.arange(3200) % 4
    Z = unit_rows(rng, 3200, 100)
    for j in collapsed:
        Z[y == j] = low_rank(rng, 800, 100, 2, 1)
    found = cpu_place(cf.rate_reduction, Z, y, eps_sq=1e-3, return_grad=True)
    assert_contract(found, oracle.reduction(Z, y, 4, 1e-3))


@pytest.mark.parametrize("eps_sq", np.geomspace(0.5, 1e-4, 9))
@pytest.mark.parametrize(("size", "d", "rank"), [(17, 40, 3), (3, 4, 1), (30, 64, 12), (50, 40, 3)])
def test_the_decoders_gradient_on_collapsed_classes(eps_sq, size, d, rank):
    rng = np.random.default_rng(0)
    codes = np.concatenate([low_rank(rng, size, d, rank, 1) for _ in range(3)])
    labels = np.arange(3 * size) // size
    # The loop's rows stay in their class's span, which is where the products cancel most.
    encoder, decoder = np.eye(d), 0.5 * np.eye(d)
    pull = oracle.distance(codes, codes @ decoder, labels, labels, 3, eps_sq)[1][1]
    arrays = [np.float32(x) for x in (encoder, decoder, 0 * decoder, 0 * decoder)]
    settings = {"eps_sq": eps_sq, "rate": 0.01, "steps_taken": 0, "steps": 1, "stiefel": False}
    native.decoder_phase(codes, labels, 3, size, *arrays, **settings)
    assert_close(arrays[2], 0.1 * pull.T @ codes, 1e-3)


@pytest.mark.parametrize("trace", [70, 110, 125, 200, 1000])
@pytest.mark.parametrize("shape", [(1, 2048, 8), (1, 2048, 100), (8, 256, 4)])
def test_a_large_row_that_absorbs_blocks_of_small_ones(cpu_place, shape, trace):
    Z = np.random.default_rng(0).choice(np.float32([-1, 1]), shape)
    Z[:, 1:64] *= 0.999 * 2.0**-12
    Z[:, 64:] *= 0.999 * 2.0**-15
    eps_sq = shape[2] ** 2 / (shape[1] * trace)
    assert_close(cpu_place(cf.coding_rate, Z, eps_sq=eps_sq), oracle.rate(Z, eps_sq)[0], 1e-4)
