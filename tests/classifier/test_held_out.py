"""`held_out_scores_` are distributed as the scores of new rows are."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

import ctrlfast as cf
from ctrlfast._exact import held_out
from planted import assert_close, embeddings, halves, train_and_test

SETS = {
    "tall": lambda: halves(*load_digits(return_X_y=True)),
    "few wide rows": lambda: embeddings([12] * 4),
    "many classes": lambda: embeddings([6] * 30, D=100),
    "barely tall": lambda: embeddings([45] * 2, D=40),
    "subspaces": lambda: train_and_test(100, noise=0.01),
    "wide subspaces": lambda: train_and_test(15, noise=0.01),
}


@pytest.mark.parametrize("name", SETS)
def test_a_low_quantile_flags_few_new_rows(name):
    X, y, X_test, _ = SETS[name]()
    model = cf.CTRLMSP(40).fit(X, y)
    scores, new = model.held_out_scores_, model.score_samples(X_test)
    assert (scores.ndim, scores.dtype) == (1, np.float64)
    assert np.mean(new < np.quantile(scores, 0.01)) <= 0.1
    assert 0.05 < np.mean(new < np.median(scores)) < 0.9
    if "subspaces" in name or name == "tall":
        scrambled = np.random.default_rng(0).permuted(X_test, axis=1)
        assert np.mean(model.score_samples(scrambled) < np.quantile(scores, 0.01)) >= 0.9


@pytest.mark.parametrize("sketch_size", [None, 12])
def test_taking_rows_out_of_moments_is_like_never_adding_them(sketch_size):
    X, y, _, _ = embeddings([60, 9], D=20)
    X, y = np.vstack([X, X[:5]]), np.append(y, y[:5])
    model = cf.CTRLMSP(sketch_size=sketch_size).partial_fit(X, y)
    fit = model._pose(model._moments(), X.dtype)
    points = fit.points[::3]
    staying = ~np.isin(X[:, 0], points.rows[:, 0])
    staying[-5:] |= np.isin(X[-5:, 0], points.rows[points.copies == 1, 0])
    found = held_out._without(fit.moments, points)
    expected = fit.moments.blank().add_rows(X[staying], y[staying])
    assert found.counts.tolist() == expected.counts.tolist()
    assert found.sample.counts.sum() == expected.sample.counts.sum()
    assert_close(found.energies, expected.energies)
    assert_close(found.mean_squares, expected.mean_squares)
    assert_close(found.sums[0], expected.sums[0])
    assert sketch_size is None or np.allclose(found.cores[1], expected.cores[1])


def test_a_common_row_counts_as_often_as_it_comes():
    X = np.eye(6).repeat([500, 500, 490, 490, 3, 3], axis=0)
    model = cf.CTRLMSP().fit(X, X.argmax(axis=1) % 2)
    flagged = model.score_samples(X) < np.quantile(model.held_out_scores_, 0.01)
    assert flagged.tolist() == [False] * 1980 + [True] * 6


def test_every_way_in_gives_the_same_scores(tmp_path):
    X, y, _, _ = embeddings([12, 12, 1], D=30)
    X += y[:, None]
    whole = cf.CTRLMSP(8).fit(X, y)
    assert "held_out_scores_" not in dir(whole)
    stream = cf.CTRLMSP(8).partial_fit(X[9:], y[9:]).partial_fit(X[:9], y[:9])
    cf.save(stream, tmp_path / "model")
    for model in cf.load(tmp_path / "model"), cf.CTRLMSP(8).fit(sparse.csr_matrix(X), y):
        assert_close(model.held_out_scores_, whole.held_out_scores_, 1e-5)
    del whole.moments_
    cf.save(whole, tmp_path / "model")
    assert_close(cf.load(tmp_path / "model").held_out_scores_, whole.held_out_scores_, 0)


def test_with_no_row_to_spare_there_are_none():
    assert not hasattr(cf.CTRLMSP(), "held_out_scores_")
    with pytest.raises(AttributeError, match="no class has two different rows"):
        _ = cf.CTRLMSP().fit(np.eye(3) + 1, [0, 1, 2]).held_out_scores_
