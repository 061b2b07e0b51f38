"""The exact solver against Theorem 4, its certificate, and data that breaks the assumptions."""

import re

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

import ctrlfast as cf
from ctrlfast._exact import certificate, iterative
from planted import (
    DIMS,
    assert_close,
    cross_cosines,
    feasible_quality,
    spent,
    subspaces,
    train_and_test,
)

pytestmark = pytest.mark.filterwarnings("error")


def fit_warning(X, y, *args, **options):
    with pytest.warns(UserWarning, match=r"\w") as caught:
        model = cf.CTRLMSP(*args, **options).fit(X, y)
    return model, "\n".join(str(warning.message) for warning in caught)


def pose(X, y, d, **options):
    model = cf.CTRLMSP(d, **options).partial_fit(X, y)
    return model._pose(model._moments(), X.dtype).game


@pytest.mark.parametrize("sketch_size", ["auto", 12])
def test_figure_1_meets_theorem_4(sketch_size):
    X, y = subspaces(500)
    model = cf.CTRLMSP(40, sketch_size=sketch_size).fit(X, y)
    Z = model.transform(X)
    assert model.ranks_.tolist() == list(DIMS)
    assert model.optimality_gap_ < 1e-12
    assert feasible_quality(Z, y) == pytest.approx(3.961864, abs=1e-6)
    assert model.history_["Q"][-1] == pytest.approx(3.961864, abs=1e-6)
    assert cross_cosines(Z, y).max() < 1e-9
    for j, rank in enumerate(DIMS):
        squares = np.linalg.svd(Z[y == j], compute_uv=False) ** 2
        assert_close(squares, np.repeat([500 / rank, 0], [rank, 40 - rank]))
    assert_close(model.inverse_transform(Z), X)
    assert abs(cf.rate_distance(Z, model.transform(model.inverse_transform(Z)), y, eps_sq=1)) < 1e-9


@pytest.mark.parametrize("seed", range(8))
def test_unequal_classes_at_any_scale_reach_the_bound(seed):
    rng = np.random.default_rng(seed)
    dims = rng.integers(1, 6, rng.integers(2, 6))
    X, y = subspaces(rng.integers(10, 80, len(dims)), 40, dims, seed)
    X *= 10.0 ** rng.integers(-30, 30) * 10.0 ** rng.uniform(-3, 3, len(dims))[y, None]
    model = cf.CTRLMSP(64, eps_sq=0.1).fit(X, y)
    bound = certificate.best_ranks(np.bincount(y) / len(y), dims, 64, 0.1)[1]
    assert feasible_quality(model.transform(X), y, 0.1) == pytest.approx(bound, rel=1e-9)
    assert model.score(X, y) == 1


def test_no_uneven_spectrum_beats_the_enumeration():
    rng = np.random.default_rng(0)
    for _ in range(300):
        share, rank, total = rng.uniform(0.01, 0.95), rng.integers(2, 12), 10 ** rng.uniform(-2, 2)
        bound = certificate.class_bounds(share, np.arange(rank + 1), total / share).max()
        equal, last = np.arange(1, rank)[:, None], np.linspace(0, total, 500)
        t = np.stack(np.broadcast_arrays((total - last) / equal, last))
        h = (np.log1p(t) - share * np.log1p(t / share)) / 2
        assert (equal * h[0] + h[1]).max() <= bound * (1 + 1e-12)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("seed", range(2))
def test_iterative_solver_alone_closes_the_gap(seed, backend):
    X, y = subspaces(500, seed=seed)
    game = pose(X, y, 40, backend=backend)
    problem = game.problem(ridge=0.0)
    F, history, converged = iterative.maximise(problem, problem.start(0.5, seed), 1e-9)
    assert converged
    assert history[0] < 0.9 * game.bound
    encoder = game._lift(F @ problem.whiten)[0]
    assert feasible_quality(X @ encoder.T, y) > (1 - 1e-6) * game.bound


@pytest.mark.parametrize("route", ["_by_moments", "_by_factors"])
def test_iterative_gradient_matches_finite_differences(route):
    problem = pose(*subspaces(noise=0.05), 10).problem(ridge=0.3)
    F, floors = problem.start(0.5), problem.floors

    def slopes(F, floors, route=route):
        return getattr(problem.objective, route)(*problem.encode(F)[:2], floors, problem.shares)

    at = slopes(F, floors)
    assert at.value == pytest.approx(slopes(F, floors, "_by_moments").value, rel=1e-12)
    step, nudge = 1e-6 * np.random.default_rng(0).standard_normal(F.shape), floors * [1e-6, 0, 2e-6]
    up, down = (slopes(F + sign * step, floors + sign * nudge).value for sign in (1, -1))
    change = np.vdot(problem.pull_back(F, problem.encode(F)[3], at.in_codes, at.in_isotropic), step)
    assert change + at.in_floors @ nudge == pytest.approx((up - down) / 2, rel=1e-6)


@pytest.mark.parametrize("n", [500, 30])
@pytest.mark.parametrize("sketch_size", ["auto", 30])
def test_noise_does_not_spoil_held_out_rows(n, sketch_size):
    X, y, X_test, y_test = train_and_test(n, noise=0.01)
    model = cf.CTRLMSP(40, sketch_size=sketch_size).fit(X, y)
    assert (model.ranks_.tolist(), model.ridge_) == (list(DIMS), 0)
    assert model.optimality_gap_ < 1e-9
    assert cross_cosines(model.transform(X_test), y_test).mean() <= 0.03
    assert spent(model.transform(X), y).max() <= (1 + 1e-9 if sketch_size == "auto" else 1.01)


def test_the_pure_game_has_a_higher_q_and_overfits():
    X, y, X_test, y_test = train_and_test(30, noise=0.01)
    pure, _ = fit_warning(X, y, 40, rank=None, ridge=0)
    default = cf.CTRLMSP(40).fit(X, y)
    assert feasible_quality(pure.transform(X), y) > feasible_quality(default.transform(X), y)
    assert cross_cosines(pure.transform(X_test), y_test).mean() > 0.1


def test_images_get_a_ridge_and_a_good_classifier():
    X, y = load_digits(return_X_y=True)
    model = cf.CTRLMSP().fit(X[::2], y[::2])
    assert model.ridge_ > 0
    assert model.optimality_gap_ is None
    assert model.score(X[1::2], y[1::2]) > 0.97
    assert spent(model.transform(X[::2]), y[::2]).max() == pytest.approx(1)
    assert cross_cosines(model.transform(X[1::2]), y[1::2]).mean() < 0.2


def test_overlapping_subspaces_beat_gdmax():
    X, y = subspaces(100, alpha=0, seed=1)
    model, text = fit_warning(X, y, 40)
    assert "sum to 12 but they span 5" in text
    assert model.optimality_gap_ is None
    played = cf.CTRLMSP(40, solver="gdmax", epochs=10, decoder_steps=20, random_state=0).fit(X, y)
    assert feasible_quality(model.transform(X), y) > feasible_quality(played.transform(X), y)
    assert spent(model.transform(X), y).max() == pytest.approx(1)


def test_further_starts_escape_a_local_maximum():
    problem = pose(*subspaces(500, dims=(2, 2, 3, 3, 6), alpha=0, seed=9), 40).problem(0.0)
    single = iterative.maximise(problem, problem.start(), 1e-9)[1][-1]
    assert iterative.search(problem, 1e-9)[1][-1] > 1.01 * single


@pytest.mark.parametrize("D", [50, 20_000])
def test_noise_does_not_hide_an_overlap(D):
    X, y, X_test, _ = train_and_test(40, D, alpha=0, noise=0.01)
    model, text = fit_warning(X, y, 40)
    assert "span 5 dimensions" in text
    assert 0.7 < np.linalg.norm(model.transform(X_test[-100:])) ** 2 / 100 < 1.4


def test_nearly_overlapping_subspaces_do_not_magnify_noise():
    X, y = subspaces(500, alpha=0.002, noise=0.01)
    model, text = fit_warning(X, y, 40)
    assert "nearly overlap" in text
    assert spent(model.transform(X), y).max() <= 1 + 1e-9
    assert 0 < model.optimality_gap_ < 1


def test_too_few_components_warn_and_stay_orthogonal():
    X, y = subspaces()
    model, text = fit_warning(X, y, 8, eps_sq=0.1)
    assert re.fullmatch("n_components=8 is too small.*Raise it to 12 or more.", text)
    assert model.optimality_gap_ is None
    Z = model.transform(X)
    best = sum(certificate.class_bounds(1 / 3, m, 8 / 0.1) for m in (3, 3, 2))
    assert feasible_quality(Z, y, 0.1) >= best * (1 - 1e-6)
    assert cross_cosines(Z, y).max() < 1e-3


@pytest.mark.parametrize(("eps_sq", "kept"), [(2.5, 4), (4.6, 2)])
def test_coarse_precision_drops_directions_and_names_a_cure(eps_sq, kept):
    X, y = subspaces()
    model, text = fit_warning(X, y, 40, eps_sq=eps_sq)
    Z = model.transform(X)
    assert np.linalg.matrix_rank(Z[y == 2], tol=1e-8) == kept
    assert model.optimality_gap_ < 1e-12
    assert cross_cosines(Z, y).max() < 1e-9
    cure = float(re.fullmatch(r"eps_sq=.* is too large.*Lower it to (\S+) or.*", text)[1])
    assert np.linalg.matrix_rank(cf.CTRLMSP(40, eps_sq=cure).fit(X, y).encoder_) == 12


def test_lost_classes_and_directions_are_named():
    X, y = subspaces()
    assert "to nearly zero" in fit_warning(X, y, 2)[1]
    X[y == 1] = 0
    model, text = fit_warning(X, y, 40)
    assert "Every row of class 1 is zero" in text
    assert model.score(X[y != 1], y[y != 1]) == 1
    X, y = subspaces(dims=(2, 2), alpha=1)
    axes = np.linalg.svd(X[y == 0])[2]
    X[y == 0] -= 0.98 * X[y == 0] @ np.outer(axes[1], axes[1])
    assert "loses a direction of class 0" in fit_warning(X, y, 40, ridge=1)[1]


def test_identical_classes_give_a_finite_model():
    X = np.tile(subspaces(dims=[3])[0], (2, 1))
    model, text = fit_warning(X, np.repeat([0, 1], 60), 5, eps_sq=0.1)
    assert "overlap" in text
    assert np.isfinite(model.inverse_transform(model.transform(X))).all()


def test_stopping_early_warns(monkeypatch):
    monkeypatch.setattr(iterative, "_ROUNDS", 1)
    with pytest.warns(ConvergenceWarning):
        cf.CTRLMSP(40, ridge=0.5).fit(*subspaces())


def test_given_ranks_are_used():
    X, y = subspaces(noise=0.01)
    assert cf.CTRLMSP(40, rank=[3, 4, 5]).fit(X, y).optimality_gap_ < 1e-9
    model, _ = fit_warning(X, y, 40, rank=2, eps_sq=9)
    assert model.ranks_.tolist() == [2, 2, 2]


def test_ranks_are_found_in_normalised_rows():
    X, y = subspaces(500, noise=0.01)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    assert cf.CTRLMSP(40).fit(X, y).ranks_.tolist() == list(DIMS)
