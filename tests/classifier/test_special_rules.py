"""A case for each special rule of the fit that no other test depends on."""

import tracemalloc
import warnings

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine

import ctrlfast as cf
from ctrlfast._classifier import validation
from ctrlfast._classifier.points import Points
from ctrlfast._classifier.sample import ValidationSample
from ctrlfast._exact import row_rule
from planted import embeddings, halves, spent, subspaces


def fitted(X, y, *args, **options):
    with warnings.catch_warnings(action="ignore"):
        return cf.CTRLMSP(*args, **options).fit(X, y)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def trial(losses):
    losses = np.full(100, losses)
    return validation.RuleTrial(None, 0.0, losses, np.ones(100), 1.0, losses, losses < 1, 1.0)


def test_a_trifle_or_a_gain_within_its_error_does_not_displace_the_first_setting():
    first = trial(0.1)
    for other in trial(0.0999), trial(0.098 + 0.05 * (-1) ** np.arange(100)):
        assert validation._first_of_best([first, other]) is first
    assert validation._first_of_best([first, trial(0.098)]) is not first


def test_the_search_for_own_covariances_stops_once_it_gains_nothing(monkeypatch):
    calls, original = [], validation.try_gaussians
    monkeypatch.setattr(validation, "try_gaussians", lambda *a: calls.append(1) or original(*a))
    y = np.arange(200) % 2
    fitted(noise(200, 5) + 2 * y[:, None] - 1, y)
    assert len(calls) <= 4


def test_a_wild_point_does_not_flatten_the_probabilities():
    leads = np.append(noise(200) - 2, 300.0)
    points = Points(leads, np.zeros(201, int), np.ones(201), np.ones(201))
    [(factor, *_)] = validation._calibrate([np.array([[leads], [0 * leads]])], points)
    assert factor > 1


def test_classes_that_are_never_confused_leave_some_doubt_between_them():
    X, y = load_iris(return_X_y=True)
    model = fitted(X[:100], y[:100])
    assert 1e-4 < model.predict_proba(X[:100]).min(axis=1).mean() < 0.01


def test_the_lengths_of_noisy_means_do_not_favour_a_class():
    model = fitted(noise(60, 40) + 3, np.arange(60) % 20)
    rule = model.classifier_["gaussians"]
    lengths = (rule["means"] ** 2).sum(axis=1)
    assert rule["pooling"] == 1
    assert np.std(lengths - rule["excess"]) < 0.5 * np.std(lengths)


def test_a_few_rows_cannot_show_that_a_model_is_at_chance():
    with warnings.catch_warnings(action="error"):
        model = cf.CTRLMSP().fit(np.arange(5.0, 15)[:, None], np.arange(10) % 2)
    assert model.choice_["balanced_accuracy"] < 0.65


def test_the_labels_of_a_common_row_stay_together():
    X, y = noise(900, 4) * (np.arange(900) >= 300)[:, None], np.arange(900) % 3
    points = Points.of(ValidationSample.empty(4).offered(X, y), np.bincount(y))
    assert points[:3].weights.tolist() == [100] * 3


@pytest.mark.filterwarnings("error")
def test_a_copy_among_wide_rows_shows_no_subspace():
    cf.CTRLSSP(4).fit(np.vstack([noise(20, 50), noise(1, 50)]))


def test_a_spectrum_that_fades_out_has_no_rank():
    y = np.arange(400) % 2
    X = noise(400, 20) * np.logspace(0, -9, 20) * (1 + y[:, None])
    assert fitted(X, y).choice_["regime"] == "no subspaces"


def test_a_large_mean_is_no_subspace():
    y = np.arange(400) % 2
    assert fitted(noise(400, 20) + 3 + y[:, None], y).choice_["regime"] == "no subspaces"


def test_pairs_of_rows_far_from_the_origin_are_no_subspaces():
    y = np.arange(5).repeat(2)
    assert fitted(noise(10, 50) + 10 + noise(5, 50)[y], y).choice_["regime"] == "no subspaces"


def test_one_class_with_a_rank_does_not_speak_for_most_rows():
    X, y = load_digits(return_X_y=True)
    assert fitted(X[::2], y[::2]).choice_["regime"] == "no subspaces"


def test_a_dead_column_makes_no_subspace():
    y = np.arange(600) // 300
    X = noise(600, 12) * 3.0 ** y[:, None] * (np.arange(12) > 0)
    assert fitted(X, y).choice_["regime"] == "approximate subspaces"


def test_classes_that_fill_one_subspace_unequally_get_gaussians():
    y = np.arange(600) // 300
    X, y, X_test, y_test = halves(noise(600, 4) * 10.0 ** y[:, None] @ noise(4, 30), y)
    model = fitted(X, y)
    assert model.choice_["regime"] == "overlapping subspaces"
    assert model.score(X_test, y_test) > 0.9


def test_shifted_subspaces_with_no_noise_keep_a_ridge():
    X, y = subspaces()
    assert fitted(X + 10, y, 40).ridge_ > 1e-14


def test_one_large_class_does_not_set_the_size_of_all():
    X, y, _, _ = embeddings([150] + [2] * 150, D=100)
    tracemalloc.start()
    fitted(X, y, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6


def test_the_encoder_keeps_the_direction_that_tells_the_classes_apart():
    X, y, X_test, y_test = halves(*load_wine(return_X_y=True))
    assert fitted(X, y, 2).score(X_test, y_test) > 0.95


def test_what_a_sketch_misses_counts_against_the_budget():
    y = np.arange(8000) % 2
    X = (noise(8000, 400) + 0.3 * y[:, None]) * np.arange(1, 401) ** -0.3
    assert spent(fitted(X, y, 64, sketch_size=4).transform(X), y).max() < 1.5


def test_validation_is_not_flattered_by_an_encoder_that_saw_its_rows():
    X, y, X_test, y_test = embeddings([10] * 10, D=150)
    model = fitted(X, y, 16)
    assert model.choice_["validation_accuracy"] < model.score(X_test, y_test) + 0.12


def test_one_column_in_small_units_gets_a_ridge_of_its_own():
    y = np.arange(400) % 2
    X = noise(400, 6) + 3
    X[:, 0] = 1e-5 * (X[:, 0] + 4 * y)
    assert fitted(X, y).score(X, y) > 0.95


def test_rare_words_are_not_taken_for_unlike_units(monkeypatch):
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    X = 1.0 * (rng.random((200, 600)) < np.append([0.5] * 5, [0.005] * 595))
    calls, original = [], row_rule.best_gaussians
    monkeypatch.setattr(row_rule, "best_gaussians", lambda *a: calls.append(1) or original(*a))
    fitted(X, y, 8)
    assert len(calls) == 1


def test_the_mean_of_wide_rows_is_among_the_axes_of_the_game():
    X, y, _, _ = embeddings([150] * 2, D=400)
    model = cf.CTRLMSP(8).partial_fit(X, y)
    rows = model._pose(model._moments(), X.dtype)._validated.rows
    mean = rows.statistics.means.mean(axis=0)
    assert np.linalg.norm(rows.axes @ mean) > 0.999 * np.linalg.norm(mean)


def test_very_many_classes_all_keep_to_their_budgets():
    X = (noise(400, 5, 2) @ noise(400, 2, 12)[::-1]).reshape(-1, 12)
    model = fitted(X, np.arange(400).repeat(5), rank=2, classifier="subspace")
    assert model.history_["Q"][-1] > 1.1


def test_variance_far_below_the_ridge_is_left_out_of_the_search():
    X, y = subspaces(noise=0.01)
    model = cf.CTRLMSP(40, rank=None).partial_fit(X, y)
    assert model._pose(model._moments(), X.dtype).game.problem(ridge=1.0).ranks == [3, 4, 5]


def test_classes_that_are_far_apart_do_not_get_the_least_ridge_for_a_trifle():
    rng, y = np.random.default_rng(1), np.arange(200) % 3
    X = 5 * rng.normal(size=(3, 5))[y] + rng.normal(size=(200, 5))
    assert fitted(X, y).ridge_ > 1e-4


def test_the_widest_class_does_not_take_the_odd_rows_of_the_others():
    rng, y = np.random.default_rng(0), np.arange(4000) % 3
    X = rng.normal(size=(4000, 2)) / np.sqrt(rng.chisquare(1.5, (4000, 1)) / 1.5)
    X = X * np.array([1, 1, 6])[y, None] + np.array([[-8, 0], [8, 0], [0, 0]])[y]
    X, y, X_test, y_test = halves(X, y)
    assert fitted(X, y).score(X_test, y_test) > 0.85


def test_jitter_in_dead_columns_does_not_hide_near_copies():
    X = (noise(120, 60) * (np.arange(60) < 40)).repeat(4, axis=0) + 1e-3 * noise(480, 60)
    assert fitted(X, np.arange(120).repeat(4) % 2).choice_["validation_accuracy"] < 0.75


def test_wide_rows_that_are_zero_in_the_hashed_columns_are_sampled_fairly():
    X = 1.0 * (np.random.default_rng(0).random((3000, 4096)) < 0.001)
    sample = ValidationSample.empty(4096).offered(X, np.arange(3000) % 2)
    shares = [rows[:, ::16].any(axis=1).mean() for rows in (sample.rows, X)]
    assert shares[0] == pytest.approx(shares[1], abs=0.05)


def test_a_few_rows_far_from_the_origin_are_not_taken_to_be_centred():
    y = np.arange(10) % 2
    X = noise(10, 3) + 10 + 3 * np.eye(3)[y]
    assert fitted(X, y).choice_["regime"] == "no subspaces"


def test_shifted_subspaces_get_no_more_ridge_than_their_noise():
    X, y = subspaces(noise=0.01)
    X, y, X_test, y_test = halves(X + 1, y)
    assert cf.metrics.cross_class_cosine(fitted(X, y, 40).transform(X_test), y_test) < 0.03


def test_more_classes_than_components_get_a_short_search():
    X = (noise(100, 5, 2) @ noise(100, 2, 12)[::-1]).reshape(-1, 12)
    model = fitted(X, np.arange(100).repeat(5), rank=2, classifier="subspace")
    assert len(model.history_["Q"]) <= 5


def test_a_stream_reuses_the_arrays_of_its_sums():
    X, y, model, seen = noise(40, 5), np.arange(40) % 2, cf.CTRLMSP(), []
    for _ in range(6):
        seen += model.partial_fit(X, y).moments_["sums"]
    assert len(set(map(id, seen))) == 4
