"""Rows that repeat, by chance or by copying, spoil neither validation nor calibration."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import ctrlfast as cf
from ctrlfast._classifier.model import fit_classifier
from ctrlfast._classifier.sample import ValidationSample
from planted import assert_close, halves

pytestmark = pytest.mark.filterwarnings("error")


def blobs(n, D, k, spacing):
    rng = np.random.default_rng(0)
    y = rng.integers(0, k, n)
    return rng.normal(size=(n, D)) + spacing * rng.normal(size=(k, D))[y], y


def answers(n, questions, levels, truthful):
    """One-hot answers, each of which tells the class with probability `truthful`."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, n)
    told = y + 3 * rng.integers(0, levels // 3, (questions, n))
    given = np.where(rng.random(told.shape) < truthful, told, rng.integers(0, levels, told.shape))
    return np.hstack(np.eye(levels)[given]), y


def with_row(row, share, jitter=0.0, offset=0.0):
    X, y = blobs(12000, 20, 3, 0.5)
    rng = np.random.default_rng(1)
    replaced = rng.random(len(y)) < share
    return np.where(replaced[:, None], row + jitter * rng.normal(size=X.shape), X + offset), y


def clusters(n, k):
    X, y = blobs(n, 60, k, 10)
    return X + 50, y % 2


def embedded():
    X, y = answers(3000, 1, 30, 0.9)
    return X @ np.random.default_rng(1).normal(size=(30, 50)), y


BY_CHANCE = {
    "a few zero rows": lambda: with_row(0, 0.04),
    "many zero rows": lambda: with_row(0, 0.4),
    "zero rows far from the rest": lambda: with_row(0, 0.4, offset=5),
    "a default row with jitter": lambda: with_row(1, 0.3, jitter=1e-3),
    "one-hot": lambda: answers(6000, 3, 3, 0.7),
    "one-hot, levels that fix the class": lambda: answers(3000, 1, 30, 1),
    "one-hot, rare levels": lambda: answers(1500, 1, 120, 0.9),
    "embedded levels": embedded,
    "one column": lambda: (blobs(8000, 1, 2, 1)[0] + 1, blobs(8000, 1, 2, 1)[1]),
    "few tight clusters": lambda: clusters(400, 8),
    "large tight clusters": lambda: clusters(4000, 34),
}


@pytest.mark.parametrize("name", BY_CHANCE)
def test_rows_that_new_data_repeats_too(name):
    X, y, X_test, y_test = halves(*BY_CHANCE[name]())
    model, peer = cf.CTRLMSP().fit(X, y), LogisticRegression(max_iter=1000).fit(X, y)
    accuracy = model.score(X_test, y_test)
    assert accuracy >= peer.score(X_test, y_test) - 0.02
    assert model.choice_["validation_accuracy"] == pytest.approx(accuracy, abs=0.04)
    ours, theirs = (log_loss(y_test, each.predict_proba(X_test)) for each in (model, peer))
    assert ours <= 1.06 * theirs + 0.01


@pytest.mark.parametrize(
    ("n", "copies", "jitter"),
    [
        (80, 3, 0),
        (80, 50, 0),
        (80, 3, 1e-4),
        (80, 3, 0.1),
        (80, 20, 0.01),
        (300, 6, 1e-4),
        (200, 10, 0.05),
    ],
)
def test_copies_do_not_flatter(n, copies, jitter):
    X, y = blobs(1300, 128, 5, 0.17)
    X, y, X_test, y_test = X[:n], y[:n], X[n:], y[n:]
    rows = X.repeat(copies, axis=0)
    rows += jitter * np.random.default_rng(1).normal(size=rows.shape)
    once, model = cf.CTRLMSP(8).fit(X, y), cf.CTRLMSP(8).fit(rows, y.repeat(copies))
    assert model.choice_["regime"] == "no subspaces"
    assert model.choice_["validation_rows"] == pytest.approx(n, rel=0.1)
    accuracy = once.choice_["validation_accuracy"]
    assert model.choice_["validation_accuracy"] == pytest.approx(accuracy, abs=0.07)
    ours, plain = (log_loss(y_test, each.predict_proba(X_test)) for each in (model, once))
    assert ours <= 1.1 * plain
    if jitter == 0 or len(rows) <= 1024:
        threshold = np.quantile(model.held_out_scores_, 0.01)
        assert np.mean(model.score_samples(X_test) < threshold) <= 0.1


def test_the_classifier_of_any_codes_counts_repeats():
    Z, y = answers(6000, 3, 3, 0.7)
    choice = fit_classifier([(Z[:99], y[:99]), (Z[99:], y[99:])], (3, 9), 9.0, "auto")["choice_"]
    assert choice["validation_rows"] == 6000
    assert choice["validation_accuracy"] == pytest.approx(0.91, abs=0.02)


@pytest.mark.parametrize("D", [3, 1500])
def test_the_sample_counts_repeats_in_any_order_and_layout(D):
    rng = np.random.default_rng(0)
    X = np.zeros((4000, D))
    X[:, -3:] = rng.integers(-7, 8, (4000, 3)) * (rng.random((4000, 1)) < 0.8)
    y, sample = rng.integers(0, 2, 4000), ValidationSample.empty(D)
    whole = sample.offered(X, y)
    for at, chunk in enumerate(np.array_split(rng.permutation(4000), 4)):
        sample = sample.offered(sparse.csr_array(X[chunk]) if at % 2 else X[chunk], y[chunk])

    def entries(sample):
        return {
            (*row[-3:], *rest)
            for row, *rest in zip(sample.rows, sample.labels, sample.counts, strict=True)
        }

    assert entries(sample) == entries(whole)
    assert len(entries(whole)) == 1024
    for *row, label, count in entries(whole):
        assert count == ((X[:, -3:] == row).all(axis=1) & (y == label)).sum()


def test_zero_rows_of_many_classes_leave_room_for_others():
    X = np.random.default_rng(0).normal(size=(4000, 3)) * (np.arange(4000) % 2)[:, None]
    sample = ValidationSample.empty(3).offered(X, np.arange(4000) // 2)
    assert sample.rows.any(axis=1).sum() == 768


@pytest.mark.parametrize(
    ("n", "dtype", "unit"), [(1500, "f8", 1024), (1500, "f8", 1 / 255), (900, "f4", 2.54e-5)]
)
def test_a_change_of_units_changes_nothing(n, dtype, unit):
    X, y = load_digits(return_X_y=True)
    first, second = (
        cf.CTRLMSP().fit(rows[:n], y[:n]).predict_proba(rows[n:])
        for rows in (X.astype(dtype), (X * unit).astype(dtype))
    )
    assert_close(second, first, 1e-9 if dtype == "f8" else 1e-4)


def test_near_copies_are_counted_from_a_sample_that_holds_some():
    rng = np.random.default_rng(2)
    y = rng.integers(0, 5, 1000)
    X = rng.normal(size=(1000, 128)) + 0.17 * rng.normal(size=(5, 128))[y]
    rows = X[:150].repeat(15, axis=0) + 0.02 * rng.normal(size=(2250, 128))
    assert cf.CTRLMSP(8).fit(rows, y[:150].repeat(15)).score(X[150:], y[150:]) > 0.5
