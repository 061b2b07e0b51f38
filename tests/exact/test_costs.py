"""What a model keeps follows the size of its data, and nothing is solved unasked."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import ctrlfast as cf
from ctrlfast._exact import objective, probes
from planted import assert_close, assert_same_model, embeddings, subspaces

FIRST_RELEASE = Path(__file__).parents[1] / "saved_models/first-release"


@pytest.mark.parametrize("sketch_size", ["auto", None])
@pytest.mark.parametrize("estimator", [cf.CTRLMSP, cf.CTRLSSP])
def test_few_wide_rows_get_no_square_moment(estimator, sketch_size):
    X, y = subspaces(20, 4000, (2, 2), alpha=1, noise=0.01)
    tracemalloc.start()
    model = estimator(8, sketch_size=sketch_size).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * X.nbytes
    assert model.ranks_.sum() == 4


def test_kept_rows_are_copies_and_give_the_model_of_sums(monkeypatch):
    X, y = subspaces(30, noise=0.01)
    rows = X.copy()
    model = cf.CTRLMSP(40).partial_fit(rows, y)
    rows[:] = 0
    monkeypatch.setattr("ctrlfast._games.linear.plan", lambda *_: (None, 0))
    assert_same_model(model, cf.CTRLMSP(40).fit(X, y))


@pytest.mark.filterwarnings("ignore:The class subspaces overlap", "ignore:.* is too")
def test_many_classes_get_no_moment_each(monkeypatch):
    monkeypatch.delattr(objective.Objective, "_by_moments")
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100, 12, 2)) @ rng.standard_normal((100, 2, 24))
    model = cf.CTRLMSP().fit(X[:, :8].reshape(-1, 24), np.arange(100).repeat(8))
    assert model.score(X[:, 8:].reshape(-1, 24), np.arange(100).repeat(4)) == 1


@pytest.mark.parametrize("counts", [[12] * 10, [100] + [2] * 30], ids=["even", "long tail"])
def test_a_file_is_not_many_times_its_data(counts, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(len(counts)).repeat(counts)
    X = (rng.standard_normal((len(y), 300)) + rng.standard_normal((len(counts), 300))[y]).astype(
        "f4"
    )
    model = cf.CTRLMSP(24).fit(X, y)
    cf.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 2 * X.nbytes
    loaded = cf.load(tmp_path / "model")
    assert np.array_equal(loaded.class_factors_, model.class_factors_)
    assert np.array_equal(loaded.predict_proba(X), model.predict_proba(X))
    del model.moments_
    assert X[0].tobytes() not in pickle.dumps(model)


def test_validation_rows_are_bounded_in_bytes():
    X, y = sparse.eye_array(3000, 2**15, format="csr"), np.arange(3000) % 2
    kept = cf.CTRLMSP(2, sketch_size=2).partial_fit(X, y).moments_["sample"]["rows"]
    assert kept.shape == (128, 2**15)


@pytest.mark.parametrize("D", [16 * 509, 9000])
def test_a_folded_sketch_is_the_same_by_every_route(D):
    X, y = subspaces(12, D, alpha=1, noise=0.01)
    omega = probes.Omega(0, 14, D, True)
    projected, energies = omega.project(np.asfortranarray(X), np.dtype(float))
    assert_close(projected, X @ omega.matrix.T)
    assert_close(energies, (X**2).sum(axis=1))
    options = {"n_components": 40, "sketch_size": 14, "rank": [3, 4, 5]}
    assert_same_model(
        cf.CTRLMSP(**options).fit(sparse.csr_array(X), y), cf.CTRLMSP(**options).fit(X, y)
    )


def test_looking_at_a_stream_does_not_solve_it(monkeypatch):
    X, y = subspaces()
    model = cf.CTRLMSP(40).partial_fit(X, y)
    with monkeypatch.context() as patch:
        patch.setattr(cf.CTRLMSP, "_solve", None)
        assert "encoder_" not in dir(model)
        assert "CTRLMSP" in repr(model)
        assert "CTRLMSP" in model._repr_html_()
        assert hasattr(model, "predict_proba")
        assert not hasattr(model, "coef_")
        assert len(model.get_feature_names_out()) == 40
    assert model.ranks_.tolist() == [3, 4, 5]
    assert "encoder_" in dir(model)
    assert not hasattr(cf.CTRLMSP(), "encoder_")


def test_a_stream_from_format_1_goes_on_under_its_rules():
    model = cf.load(FIRST_RELEASE / "CTRLMSP.ctrl")
    with np.load(FIRST_RELEASE / "CTRLMSP.npz") as saved:
        X, labels, codes = saved["rows"], saved["labels"], saved["codes"]
    assert (model.classes_[model.predict_proba(X).argmax(axis=1)] == labels).all()
    assert_close(model.partial_fit(X, labels).transform(X), codes)
    assert model.class_count_.tolist() == [20, 20]
    noise = np.random.default_rng(0).standard_normal((40, 6))
    model.partial_fit(noise, np.repeat(["cat", "dog"], 20))
    assert (model.ridge_, model.choice_["classifier"]) == (1, "subspace")
    with pytest.raises(ValueError, match="format 1"):
        model.set_params(classifier="gaussian").partial_fit(X, labels).predict(X)


def test_subnormal_rows_are_refused():
    X, y = subspaces()
    for estimator in (cf.CTRLMSP, cf.CTRLSSP):
        with pytest.raises(ValueError, match="scale X up"):
            estimator(40).fit(np.float32(1e-40 * X), y)


def test_large_ids_stay_apart_across_integer_types():
    X, y = subspaces()
    model = cf.CTRLMSP(40).partial_fit(X[:90], y[:90] + 2**60)
    model.partial_fit(X[90:], (y[90:] + 2**60).astype(np.uint64))
    assert (model.classes_ - 2**60).tolist() == [0, 1, 2]
    assert model.score(X, (y[::-1] + 2**60).astype(np.uint64)) == pytest.approx(1 / 3)


@pytest.mark.parametrize("n", [300, 1024])
def test_a_stream_from_format_2_goes_on(n):
    """That format kept each copy of a row, under keys of another kind."""
    X, y, _, _ = embeddings([1000, 1000], D=5)
    order = np.random.default_rng(0).permutation(2000)
    X, y = X[order] + y[order, None], y[order]
    X[::5] = 0
    state = cf.CTRLMSP().partial_fit(X[:n], y[:n]).__getstate__()
    keys = np.random.PCG64(1).random_raw(n) * X[:n].any(axis=1)
    state["moments_"]["sample"] = {"rows": X[:n], "labels": y[:n], "keys": keys}
    model, whole = cf.CTRLMSP.__new__(cf.CTRLMSP), cf.CTRLMSP().fit(X, y)
    model.__setstate__(state)
    model.partial_fit(X[n:], y[n:])
    assert model.moments_["sample"]["counts"].max() == whole.moments_["sample"]["counts"].max()
    assert_close(model.predict_proba(X), whole.predict_proba(X), 1e-9 if n < 1024 else 0.05)
