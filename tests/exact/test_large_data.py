"""Sketches, memory maps, sparse matrices and streams give the model of a plain fit."""

import copy
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

import ctrlfast as cf
from ctrlfast._exact import moments, probes, solve, spectra
from ctrlfast._stats import products
from planted import assert_close, assert_same_model, cross_cosines, subspaces, train_and_test

pytestmark = pytest.mark.filterwarnings("error")
both_states = pytest.mark.parametrize("sketch_size", [None, 20])


def test_a_wide_memory_map_is_sketched(tmp_path, monkeypatch):
    monkeypatch.setattr(moments, "_KEPT_ENTRIES", 0)
    D = 30_000
    X, y, X_test, y_test = train_and_test(50, D, alpha=0.75 / D**0.5, noise=0.01)
    np.save(tmp_path / "rows.npy", X.astype(np.float32))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    model = cf.CTRLMSP(40).fit(rows, y)
    assert {part.shape for part in model.moments_["sums"]} == {(38, D)}
    assert model.ranks_.tolist() == [3, 4, 5]
    assert cross_cosines(model.transform(X_test), y_test).mean() < 0.002
    assert_close(model.inverse_transform(model.transform(rows)), X, 0.1)


@both_states
def test_tiles_and_slabs_do_not_change_the_sums(sketch_size, monkeypatch):
    X, y = subspaces(noise=0.01)
    whole = cf.CTRLMSP(40, sketch_size=sketch_size).fit(X, y)
    for name in ("_HOST_TILE", "_MIN_COLUMNS", "TILE_ROWS"):
        monkeypatch.setattr(products, name, 7)
    for name in ("_CHUNK_ENTRIES", "_MIN_CHUNK_ROWS", "TILE_ROWS"):
        monkeypatch.setattr(moments, name, 11)
    monkeypatch.setattr(moments, "_SLAB_BYTES", 50_000)
    order = np.random.default_rng(0).permutation(len(y))
    model = cf.CTRLMSP(40, sketch_size=sketch_size).fit(X[order].astype(">f8"), y[order])
    assert_same_model(model, whole)


@pytest.mark.parametrize("D", [1000, 100_000])
def test_very_sparse_rows(D):
    X, y = subspaces(D=14)
    wide = sparse.hstack([sparse.csr_array((len(X), D - 14)), sparse.csr_array(X)], format="csr")
    model = cf.CTRLMSP(40).fit(wide, y)
    assert_close(model.transform(wide), cf.CTRLMSP(40).fit_transform(X, y), 1e-7)


@pytest.mark.parametrize("n", [30, 200])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_searching_leading_eigenpairs_matches_the_full_spectrum(n, noise, monkeypatch):
    X, y = subspaces(n, 200, noise=noise)
    full = cf.CTRLMSP(40).fit(X, y)
    monkeypatch.setattr(spectra, "_LARGE_ORDER", 100)
    assert_same_model(cf.CTRLMSP(40).fit(X, y), full)


def test_a_filled_sketch_warns():
    with pytest.warns(UserWarning, match=r"\w") as caught:
        cf.CTRLMSP(60, sketch_size=8).fit(*subspaces(dims=(3, 12)))
    assert "width 8 is filled by class 1," in str(caught[0].message)


def test_the_probes_never_change():
    """Saved sketches are continued with these values."""
    assert probes.probes(1, 2, 3).tolist() == [[-1, -28, 34], [121, -13, -67]]
    assert probes.Omega(1, 2, 9000, True).matrix[1, [0, 8999]].tolist() == [62.45703125, -126.1875]


@both_states
@pytest.mark.parametrize("order", ["shuffled", "sorted", "reversed"])
def test_chunks_in_any_order(order, sketch_size):
    X, y = subspaces(noise=0.01)
    y = np.array(["b", "ccc", "aa"])[y]
    rows = np.arange(len(y))
    rows = {"shuffled": np.random.default_rng(0).permutation(rows), "sorted": rows}.get(
        order, rows[::-1]
    )
    model = cf.CTRLMSP(40, sketch_size=sketch_size)
    for chunk in np.split(rows, [1, 40, 41, 130]):
        model.partial_fit(X[chunk], y[chunk].tolist())
    assert_same_model(model, cf.CTRLMSP(40, sketch_size=sketch_size).fit(X, y))


def test_new_classes_narrow_moments_to_the_sketch_that_fit_would_use(monkeypatch):
    monkeypatch.setattr(moments, "_BUDGET_BYTES", 8 * 100**2)
    X, y = subspaces(D=100, dims=(3, 4, 5, 2), noise=0.01)
    model, widths = cf.CTRLMSP(40), []
    for j in range(4):
        widths.append(model.partial_fit(X[y == j], y[y == j]).moments_["width"])
    assert widths == [None, 50, 38, 30]
    assert_same_model(model, cf.CTRLMSP(40).fit(X, y))


def test_float32_sums_of_a_long_stream_stay_accurate(monkeypatch):
    monkeypatch.setattr(moments, "_BUDGET_BYTES", 0)
    X, y = subspaces(200, 100)
    X, model = X.astype(np.float32), cf.CTRLMSP(40)
    for start in range(200):
        model.partial_fit(X[start::200], y[start::200])
    assert model.moments_["sums"][0].dtype == np.float32
    assert model.ranks_.tolist() == [3, 4, 5]
    assert cross_cosines(model.transform(X), y).max() < 1e-4


@both_states
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_stream_goes_on_after_saving(method, sketch_size, tmp_path):
    X, y = subspaces(noise=0.01)
    options = {"n_components": 40, "sketch_size": sketch_size, "random_state": 3}
    cf.save(getattr(cf.CTRLMSP(**options), method)(X[:100], y[:100]), tmp_path / "model")
    model = cf.load(tmp_path / "model").partial_fit(X[100:], y[100:])
    assert_same_model(model, cf.CTRLMSP(**options).fit(X, y))


def test_a_stream_is_solved_once(monkeypatch):
    solves, original = [], solve.MomentGame.solve
    monkeypatch.setattr(
        solve.MomentGame, "solve", lambda *args: solves.append(1) or original(*args)
    )
    X, y = subspaces()
    model = cf.CTRLMSP(40)
    for start in range(5):
        model.partial_fit(X[start::5], y[start::5])
    assert not solves
    assert model.score(X, y) == 1
    assert model.optimality_gap_ < 1e-9
    assert len(solves) == 1


def test_declared_classes():
    X, y = subspaces()
    model = cf.CTRLMSP(40).partial_fit(X[y == 2], y[y == 2], classes=[0, 1, 2])
    with pytest.raises(NotFittedError, match="only one class"):
        model.transform(X)
    model.partial_fit(X[y == 1], y[y == 1])
    assert model.ranks_.tolist() == [0, 4, 5]
    assert set(model.predict(np.vstack([X, 0 * X]))) == {1, 2}
    assert set(model.predict(model.sample(50, random_state=0))) == {1, 2}
    with pytest.raises(ValueError, match=r"not in classes: \[3\]"):
        model.partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="differs from the earlier"):
        model.partial_fit(X, y, classes=[0, 1, 2, 3])
    with pytest.raises(ValueError, match="earlier ones were"):
        model.partial_fit(X, y.astype(str))


def test_an_interrupted_chunk_adds_nothing(monkeypatch):
    X, y = subspaces()
    model, twin = (cf.CTRLMSP(40, sketch_size=20) for _ in range(2))
    for _ in range(3):
        model.partial_fit(X, y)
        twin.partial_fit(X, y)
    original = moments._add_product

    def add_then_interrupt(*args):
        original(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(moments, "_add_product", add_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X, y)
    assert pickle.dumps(model) == pickle.dumps(twin)


def test_a_copy_of_a_stream_is_not_overwritten():
    X, y = subspaces(noise=0.01)
    model = cf.CTRLMSP(40).partial_fit(X[::2], y[::2])
    snapshot = copy.copy(model)
    for _ in range(3):
        model.partial_fit(X, y)
    assert_same_model(snapshot, cf.CTRLMSP(40).fit(X[::2], y[::2]))


def test_a_model_without_its_sums_does_all_but_continue():
    X, y = subspaces()
    model = cf.CTRLMSP(40).fit(X, y)
    del model.moments_
    assert model.score(X, y) == 1
    with pytest.raises(ValueError, match="moments_ was deleted"):
        model.partial_fit(X, y)
    assert not hasattr(cf.CTRLMSP(solver="gdmax"), "partial_fit")


def test_sizes_past_the_memory_are_refused():
    X = sparse.eye_array(10**6, 4 * 10**5, format="csr")
    with pytest.raises(ValueError, match=r"GB of memory.*sketch_size"):
        cf.CTRLMSP(sketch_size=None).fit(X, np.arange(10**6) % 2)
    with pytest.raises(ValueError, match=r"GB of memory.*n_components"):
        cf.CTRLMSP(10**11).fit(*subspaces())
