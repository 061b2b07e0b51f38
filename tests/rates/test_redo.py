"""Which terms are redone in float64, and that the others hold the contract all the same."""

import numpy as np
import pytest

import ctrlfast as cf
import svd_oracle as oracle
from bench import hard_terms
from ctrlfast._rates import native
from svd_oracle import assert_close, assert_contract, low_rank, trained_like, unit_rows


def same_bits(first, second):
    return all(map(np.array_equal, first, second))


@pytest.mark.parametrize("isa", cf._native.cpu_isas())
def test_hard_terms_at_the_edge_of_the_redo(isa):
    before = cf.info()["cpu_isa"]
    cf._native.set_cpu_isa(isa)
    try:
        trials = [trial for seed in range(210) for trial in hard_terms.trials(seed, 64)]
    finally:
        cf._native.set_cpu_isa(before)
    at_the_edge = {(trial.kind, trial.route) for trial in trials if trial.at_the_edge}
    assert len(at_the_edge) >= 45
    for trial in trials:
        assert trial.value_error <= 1e-4, trial
        assert trial.gradient_error <= 1e-3, trial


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


def test_lanes_and_moments_take_the_closer_test_too():
    rng = np.random.default_rng(0)
    Z = np.stack([low_rank(rng, 64, 16, 8, 1) for _ in range(8)])
    for rate, X in [(cf.coding_rate, Z), (cf.rate_from_moment, Z.mT @ Z / 64)]:
        options = {"eps_sq": 0.018, "return_grad": True}
        assert same_bits(rate(X, **options), rate(X, precision="float32", **options))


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
def test_a_loud_row_that_swallows_quiet_blocks(cpu_place, shape, trace):
    Z = np.random.default_rng(0).choice(np.float32([-1, 1]), shape)
    Z[:, 1:64] *= 0.999 * 2.0**-12
    Z[:, 64:] *= 0.999 * 2.0**-15
    eps_sq = shape[2] ** 2 / (shape[1] * trace)
    assert_close(cpu_place(cf.coding_rate, Z, eps_sq=eps_sq), oracle.rate(Z, eps_sq)[0], 1e-4)
