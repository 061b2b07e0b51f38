"""What CTRLMSP chooses at its defaults, on real tables and on planted classes."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import scale

import ctrlfast as cf
from ctrlfast._exact import fit, moments
from planted import (
    DIMS,
    assert_close,
    cross_cosines,
    embeddings,
    halves,
    spent,
    subspaces,
    train_and_test,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("name", "floor"), [("iris", 0.94), ("wine", 0.95), ("breast_cancer", 0.93)]
)
@pytest.mark.parametrize(
    "change",
    [np.asarray, scale, lambda X: X + 1e4, lambda X: X * np.logspace(0, 9, X.shape[1])],
    ids=["raw", "standardised", "shifted", "unlike units"],
)
def test_tables(name, floor, change):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X, y, X_test, y_test = halves(change(X), y)
    model = cf.CTRLMSP().fit(X, y)
    assert model.score(X_test, y_test) >= floor
    assert (model.choice_["classifier"], model.choice_["subspaces"]) == ("gaussian", False)
    assert model.choice_["validation_rows"] == len(np.unique(X, axis=0))
    assert model.choice_["validation_accuracy"] >= floor - 0.02
    assert spent(model.transform(X), y).max() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("ratio", [3.0, 100.0])
def test_classes_that_differ_only_in_amplitude(ratio):
    rng = np.random.default_rng(0)
    y = np.arange(3).repeat(300)
    X, y, X_test, y_test = halves(rng.standard_normal((900, 12)) * ratio ** y[:, None], y)
    model = cf.CTRLMSP().fit(X, y)
    assert model.choice_["pooling"] < 1
    assert model.score(X_test, y_test) > 0.95
    with warnings.catch_warnings(action="ignore"):
        assert cf.CTRLMSP(rank=2).fit(X, y).choice_["classifier"] == "gaussian"


@pytest.mark.parametrize("counts", [[5] * 8, [75, 5] * 3], ids=["5 rows", "15:1"])
def test_few_wide_rows_match_shrunken_discriminants(counts):
    X, y, X_test, y_test = embeddings(counts)
    model = cf.CTRLMSP(16).fit(X, y)
    rival = LinearDiscriminantAnalysis("lsqr", shrinkage=0.3).fit(X, y)
    assert model.score(X_test, y_test) >= rival.score(X_test, y_test) - 0.03
    assert (model.ranks_ == counts).all()


def test_validation_is_honest_under_a_sketch():
    X, y, X_test, y_test = embeddings([500] * 4, D=150)
    with pytest.warns(UserWarning, match="sketch of width 8 is filled"):
        model = cf.CTRLMSP(16, sketch_size=8).fit(X, y)
    accuracy = model.score(X_test, y_test)
    assert model.choice_["validation_accuracy"] == pytest.approx(accuracy, abs=0.06)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_clean_subspaces_are_certified_with_no_search(noise, positive, monkeypatch):
    monkeypatch.setattr(fit.ValidatedGame, "__init__", None)
    X, y = subspaces(200, alpha=1, noise=noise)
    if positive:
        X += np.array([np.linalg.svd(X[y == j])[2][0] for j in range(3)])[y] * 1.5
    model = cf.CTRLMSP(40).fit(X, y)
    assert (model.ranks_.tolist(), model.ridge_) == (list(DIMS), 0)
    assert model.optimality_gap_ < 1e-9
    assert (model.choice_["classifier"], model.choice_["subspaces"]) == ("subspace", True)
    assert model.summary().startswith("Regime: independent subspaces.")


@pytest.mark.parametrize("shift", ["centred", 0.003, 0.01, 0.03, 10, 1e4])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_shift_of_all_rows(noise, shift):
    X, y, X_test, y_test = train_and_test(100, noise=noise)
    shift = -X.mean(axis=0) if shift == "centred" else shift
    model = cf.CTRLMSP(40).fit(X + shift, y)
    assert model.score(X_test + shift, y_test) >= 0.99
    assert cross_cosines(model.transform(X_test + shift), y_test).mean() < 0.05


@pytest.mark.parametrize("rows", [1, 2, 4, 7])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_class_too_small_for_a_rank_spares_the_others(noise, rows):
    X, y, X_test, y_test = train_and_test(100, dims=(3, 4, 5), noise=noise)
    model = cf.CTRLMSP(40, eps_sq=0.01).fit(X[: 200 + rows], y[: 200 + rows])
    assert (model.ranks_.tolist(), model.ridge_) == ([3, 4, min(rows, 5)], 0)
    assert model.optimality_gap_ < 1e-9
    assert model.score(X_test[:200], y_test[:200]) >= 0.99
    assert cross_cosines(model.transform(X_test[:200]), y_test[:200]).mean() < 0.03


def test_the_docs_print_the_table_of_regimes():
    page = (Path(__file__).parents[2] / "docs/exact-solver.md").read_text("utf-8")
    for regime, plan in fit.PLANS.items():
        assert re.search(rf"^\| {regime} \|.*\| {plan.ridge} \| {plan.classifier} \|$", page, re.M)


def test_explicit_settings_keep_their_meaning():
    X, y, X_test, y_test = halves(*datasets.load_wine(return_X_y=True))
    released = cf.CTRLMSP(rank=None, ridge=1e-5, classifier="subspace").fit(X, y)
    chosen = cf.CTRLMSP(rank=None, ridge=1e-5).fit(X, y)
    assert (chosen.ridge_, chosen.ranks_.tolist()) == (1e-5, [13] * 3)
    assert np.array_equal(chosen.encoder_, released.encoder_)
    assert chosen.score(X_test, y_test) > 0.9
    Z, codes = released.transform(X), released.transform(X_test)
    shapes = [np.eye(13) + 13 * Z[y == j].T @ Z[y == j] / sum(y == j) for j in range(3)]
    costs = [(codes * np.linalg.solve(shape, codes.T).T).sum(axis=1) for shape in shapes]
    assert (released.predict(X_test) == np.argmin(costs, axis=0)).all()
    X, y = subspaces(noise=0.01)
    forced = cf.CTRLMSP(40, classifier="gaussian").fit(X, y)
    assert (forced.choice_["classifier"], forced.ridge_) == ("gaussian", 0)
    assert forced.score(X, y) > 0.99


def test_a_model_at_chance_names_the_cause():
    X, y = datasets.load_wine(return_X_y=True)
    with pytest.warns(UserWarning, match="no better than chance.*y is in the order"):
        cf.CTRLMSP().fit(X, np.random.default_rng(0).permutation(y))
    with pytest.warns(UserWarning, match="no better than chance.*classifier='auto'"):
        cf.CTRLMSP(ridge=1, classifier="subspace").fit(X, y)


def test_a_rare_class_that_is_never_predicted_is_no_sign_of_chance():
    y = np.arange(2).repeat([950, 50])
    X = np.random.default_rng(0).standard_normal((1000, 4)) + 5 + 0.45 * y[:, None]
    assert cf.CTRLMSP().fit(X, y).predict(X).mean() < 0.01


def test_classes_of_one_row_or_of_equal_rows():
    X = np.random.default_rng(0).standard_normal((4, 6)) + 3
    for copies in (1, 30):
        model = cf.CTRLMSP().fit(X.repeat(copies, axis=0), np.arange(4).repeat(copies))
        assert model.predict(X + 0.01).tolist() == [0, 1, 2, 3]
        assert np.isfinite(model.score_samples(X)).all()


@pytest.mark.parametrize("layout", ["moments", "sketches"])
@pytest.mark.parametrize("way", ["stream", "sparse", "mixed stream", "memory map", "dask"])
def test_every_way_in_makes_the_same_choice(way, layout, monkeypatch, tmp_path):
    """The classes end as rows and as sums, and there are more rows than validation keeps."""
    if layout == "sketches":
        monkeypatch.setattr(moments, "_BUDGET_BYTES", 0)
        monkeypatch.setattr(moments, "_KEPT_ENTRIES", 0)
    X, y, X_test, _ = embeddings([900, 300, 9], D=24)
    X[:, -3:] += y[:, None]
    X *= X > 1
    order = np.random.default_rng(1).permutation(len(y))
    whole, model = cf.CTRLMSP(6).fit(X, y), cf.CTRLMSP(6)
    assert (whole.moments_["width"] is None) == (layout == "moments")
    if "stream" in way:
        for at, chunk in enumerate(np.split(order, [1, 20, 50, 700])):
            rows = sparse.csr_array(X[chunk]) if way != "stream" and at % 2 else X[chunk]
            cf.save(model.partial_fit(rows, y[chunk]), tmp_path / "model")
            model = cf.load(tmp_path / "model")
    elif way == "dask":
        array = pytest.importorskip("dask.array")
        model.fit(array.from_array(X[order], chunks=((20, 30, 1100, 59), -1)), y[order])
    elif way == "sparse":
        model.fit(sparse.csr_array(X), y)
    else:
        np.save(tmp_path / "rows.npy", X[order])
        model.fit(np.load(tmp_path / "rows.npy", mmap_mode="r"), y[order])
    assert model.choice_ == whole.choice_
    assert set(model.moments_["sample"]["keys"]) == set(whole.moments_["sample"]["keys"])
    assert len(model.moments_["sample"]["keys"]) == 1024
    assert_close(model.encoder_, whole.encoder_, 1e-4)
    assert_close(model.predict_proba(X_test), whole.predict_proba(X_test), 1e-4)


@pytest.mark.parametrize("sketch_size", ["auto", 20])
def test_real_data_on_a_device(cupy, sketch_size):
    X, y, X_test, _ = embeddings([60, 40, 9], D=24)
    options = {"n_components": 6, "backend": "reference", "sketch_size": sketch_size}
    with warnings.catch_warnings(action="ignore"):
        host = cf.CTRLMSP(**options).fit(X, y)
        model = cf.CTRLMSP(**options).fit(cupy.asarray(X), cupy.asarray(y))
    assert isinstance(model.encoder_, cupy.ndarray)
    for method in ("predict_proba", "decision_function", "score_samples"):
        found = getattr(model, method)(cupy.asarray(X_test)).get()
        assert_close(found, getattr(host, method)(X_test), 1e-4)
