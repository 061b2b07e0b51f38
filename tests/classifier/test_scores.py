"""Probabilities, log-odds and novelty, alone and inside scikit-learn."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import special
from sklearn import datasets
from sklearn.ensemble import VotingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB

import ctrlfast as cf
from planted import assert_close, train_and_test


@pytest.mark.parametrize("classifier", ["subspace", "gaussian"])
def test_the_scores_agree_and_are_calibrated(classifier):
    X, y, X_test, y_test = train_and_test(400, 20, dims=(2, 2, 2), alpha=1, noise=3)
    model = cf.CTRLMSP(8, eps_sq=0.5, classifier=classifier, ridge=0.1).fit(X, y)
    chances = model.predict_proba(X_test)
    assert_close(chances.sum(axis=1), np.ones(300))
    assert_close(np.exp(model.predict_log_proba(X_test)), chances)
    assert_close(special.expit(model.decision_function(X_test)), chances)
    assert (model.predict(X_test) == chances.argmax(axis=1)).all()
    assert 0.5 < model.score(X_test, y_test) < 0.9
    assert chances.max(axis=1).mean() == pytest.approx(model.score(X_test, y_test), abs=0.07)


def test_scores_stay_finite_and_ordered_far_from_the_data():
    X, y = datasets.load_iris(return_X_y=True)
    model = cf.CTRLMSP().fit(X, y)
    far = np.vstack([1e6 * X[::50], 0 * X[:1]])
    for method in (model.predict_log_proba, model.decision_function, model.score_samples):
        assert np.isfinite(method(far)).all()
    assert model.score_samples(far).max() < model.score_samples(X).min()
    assert len(np.unique(model.decision_function(X)[:, 0])) == len(np.unique(X, axis=0))


@pytest.mark.parametrize(
    ("name", "scoring"), [("breast_cancer", "roc_auc"), ("wine", "roc_auc_ovr")]
)
def test_roc_auc_and_soft_voting(name, scoring):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    assert cross_val_score(cf.CTRLMSP(), X, y, scoring=scoring, cv=2).min() > 0.97
    vote = VotingClassifier([("ours", cf.CTRLMSP()), ("bayes", GaussianNB())], voting="soft")
    assert vote.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.92


def test_unseen_digits_stand_out_more_than_by_mahalanobis_distance():
    X, y = datasets.load_digits(return_X_y=True)
    train = (y < 6) & (np.arange(len(y)) % 2 == 0)
    model = cf.CTRLMSP().fit(X[train], y[train])
    means = np.array([X[train & (y == j)].mean(axis=0) for j in range(6)])
    precision = np.linalg.inv(np.cov((X[train] - means[y[train]]).T) + np.eye(64))
    offsets = X[1::2] - means[:, None]
    distances = (offsets @ precision * offsets).sum(axis=2).min(axis=0)
    known = y[1::2] < 6
    assert roc_auc_score(known, model.score_samples(X[1::2])) >= roc_auc_score(known, -distances)


def test_classes_that_cannot_be_told_apart_get_finite_scores():
    X, y = np.tile(np.arange(1.0, 6), (12, 1)), np.arange(12) % 3
    odds = cf.CTRLMSP().fit(X, y).decision_function(1e9 * np.eye(5))
    assert_close(odds, np.full((5, 3), np.log(1 / 2)))


def test_a_declared_class_with_no_rows_has_no_chance():
    X, y = datasets.load_iris(return_X_y=True)
    model = cf.CTRLMSP().partial_fit(X[y != 1], y[y != 1], classes=[0, 1, 2])
    assert not model.predict_proba(X)[:, 1].any()
    assert (model.decision_function(X).argmax(axis=1) == model.predict(X)).all()


def test_scores_of_dask_rows_are_lazy():
    array = pytest.importorskip("dask.array")
    X, y = datasets.load_iris(return_X_y=True)
    model, rows = cf.CTRLMSP().fit(X, y), array.from_array(X, chunks=(40, 2))
    for method in (model.predict_proba, model.decision_function, model.score_samples):
        assert_close(method(rows).compute(scheduler="synchronous"), method(X))


def test_the_class_incremental_example_forgets_nothing(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/incremental_digits.py"))
    assert example["main"]()
    assert float(capsys.readouterr().out.split("accuracy ")[-1].strip("%\n")) > 97
