"""CTRLMSP as a scikit-learn estimator: its methods, its input and its failures."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import parametrize_with_checks

import ctrlfast as cf
from ctrlfast._exact import solve
from planted import assert_close, assert_same_model, feasible_quality, subspaces

QUICK_GDMAX = {"solver": "gdmax", "epochs": 1, "decoder_steps": 2, "random_state": 0}


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([cf.CTRLMSP(), cf.CTRLMSP(**QUICK_GDMAX)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("options", [{}, QUICK_GDMAX], ids=["exact", "gdmax"])
def test_predict_and_gap_follow_their_formulas(options):
    X, y = subspaces([40, 60, 90])
    model = cf.CTRLMSP(40, eps_sq=0.5, **options).fit(X, y)
    Z = model.transform(X)
    rows = np.random.default_rng(0).standard_normal((300, 50))
    codes = rows @ model.encoder_.T
    shapes = [np.eye(40) + 80 * Z[y == j].T @ Z[y == j] / sum(y == j) for j in range(3)]
    costs = [(codes * np.linalg.solve(shape, codes.T).T).sum(axis=1) for shape in shapes]
    assert (model.predict(rows) == np.argmin(costs, axis=0)).all()
    best = feasible_quality(cf.CTRLMSP(40, eps_sq=0.5).fit_transform(X, y), y, 0.5)
    assert model.optimality_gap_ == pytest.approx(1 - feasible_quality(Z, y, 0.5) / best, abs=1e-9)
    assert model.ranks_.tolist() == [3, 4, 5]
    assert np.isfinite(model.sample(3)).all()


def test_the_decoder_is_the_least_squares_one():
    X, y = subspaces(noise=0.01)
    model = cf.CTRLMSP(40).fit(X, y)
    assert_close(model.decoder_.T, np.linalg.lstsq(model.transform(X), X)[0])


def test_samples_have_their_class_moment_and_frequency():
    X, y = subspaces([40, 60, 100])
    names = np.array(["b", "c", "a"])
    model = cf.CTRLMSP(40).fit(X, names[y])
    drawn = model.sample(20_000, "c", random_state=0)
    assert_close(drawn.T @ drawn / 20_000, X[y == 1].T @ X[y == 1] / 60, 0.05)
    labels = model.predict(model.sample(5000, random_state=np.random.RandomState(0)))
    assert_close(np.mean(labels == names[:, None], axis=1), np.array([0.2, 0.3, 0.5]), 0.06)
    assert_close(model.sample(4, random_state=1), model.sample(4, random_state=1), 0)
    with pytest.raises(ValueError, match="label must be one of"):
        model.sample(1, "d")
    with pytest.raises(ValueError, match="GB of memory"):
        model.sample(10**15)


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "big-endian": lambda X: X.astype(">f8"),
    "integer": lambda X: X.astype(np.int16),
    "list": lambda X: X.tolist(),
    "csr": sparse.csr_array,
    "csc": sparse.csc_matrix,
    "integer coo": lambda X: sparse.coo_array(X.astype(np.int16)),
}


@pytest.mark.parametrize("sketch_size", [None, 20])
@pytest.mark.parametrize("form", FORMS)
def test_input_forms_give_the_same_model(form, sketch_size):
    X, y = subspaces()
    X = np.round(1000 * X)
    clean = cf.CTRLMSP(40, sketch_size=sketch_size, rank=[3, 4, 5]).fit(X, y)
    model = cf.CTRLMSP(**clean.get_params()).fit(FORMS[form](X), y.tolist())
    assert_same_model(model, clean)
    assert_close(model.transform(FORMS[form](X)), clean.transform(X))
    assert model.score(FORMS[form](X), y) == 1


@pytest.mark.parametrize("sketch_size", [None, 20])
def test_float32_is_preserved(sketch_size):
    X, y = subspaces()
    X = X.astype(np.float32)
    model = cf.CTRLMSP(40, sketch_size=sketch_size).fit(X, y)
    Z = model.transform(X)
    arrays = model.encoder_, model.decoder_, Z, model.inverse_transform(Z), model.sample(2)
    assert {array.dtype.name for array in arrays} == {"float32"}
    assert model.ranks_.tolist() == [3, 4, 5]
    assert model.optimality_gap_ < 1e-5
    assert_close(arrays[3], X, 1e-5)


def test_data_frames_and_pipelines():
    pd = pytest.importorskip("pandas")
    X, y = subspaces(noise=0.01)
    frame, labels = pd.DataFrame(X).add_prefix("x"), pd.Series(y).map("abc".__getitem__)
    model = cf.CTRLMSP(40).set_output(transform="pandas").fit(frame, labels.astype("category"))
    codes = model.transform(frame)
    assert codes.columns[-1] == "ctrlmsp39"
    assert model.inverse_transform(codes).shape == X.shape
    assert model.predict(frame).tolist() == labels.tolist()
    with pytest.raises(ValueError, match="feature names"):
        model.transform(frame.iloc[:, ::-1])
    assert cross_val_score(make_pipeline(Normalizer(), cf.CTRLMSP()), frame, labels).min() > 0.95
    with pytest.raises(ValueError, match=r"NaN|missing"):
        model.fit(frame, labels.where(y > 0))


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": 0},
        {"n_components": 2.5},
        {"eps_sq": 0},
        {"eps_sq": 1e-300},
        {"eps_sq": 1e20},
        {"solver": "adam"},
        {"rank": 0},
        {"rank": [3, 4]},
        {"rank": "full"},
        {"ridge": -1},
        {"ridge": np.nan},
        {"sketch_size": True},
        {"backend": "gpu"},
        {"classifier": "nearest"},
    ],
    ids=str,
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cf.CTRLMSP(**options).fit(*subspaces())


@pytest.mark.parametrize("sketch_size", [None, 20])
def test_bad_data_is_explained_and_changes_nothing(sketch_size):
    X, y = subspaces()
    model = cf.CTRLMSP(40, sketch_size=sketch_size).fit(X, y)
    before = pickle.dumps(model)
    spoiled = X.copy()
    spoiled[-1, -1] = np.nan
    for rows, labels, cause in [
        (spoiled, y, "NaN"),
        (sparse.csr_array(spoiled), y, "NaN"),
        (X * 1e200, y, "overflow"),
        (X, y[1:], "180 rows but y has 179"),
        (X, y + 0.5, "Unknown label type"),
        (X, None, "requires y"),
    ]:
        for method in (model.fit, model.partial_fit):
            with pytest.raises(ValueError, match=cause):
                method(rows, labels)
    with pytest.raises(ValueError, match="CTRLSSP"):
        model.fit(X[:, :30], 0 * y)
    with pytest.raises(ValueError, match="zero"):
        model.fit(0 * X, y)
    with pytest.raises(ValueError, match="NaN"):
        model.predict(spoiled)
    with pytest.raises(ValueError, match="encoder produces 40"):
        model.inverse_transform(X)
    assert pickle.dumps(model) == before


def test_float32_too_faint_to_sketch_is_refused():
    X, y = subspaces()
    with pytest.raises(ValueError, match="scale X up"):
        cf.CTRLMSP(40, sketch_size=20).fit(np.float32(1e-22 * X), y)


def test_an_interrupted_fit_changes_nothing(monkeypatch):
    X, y = subspaces()
    fitted, fresh = cf.CTRLMSP(40).fit(X, y), cf.CTRLMSP(40)
    before = pickle.dumps(fitted)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(solve.MomentGame, "decode", interrupt)
    for model in (fitted, fresh):
        with pytest.raises(KeyboardInterrupt):
            model.fit(X[:, :30], y + 1)
    assert pickle.dumps(fitted) == before
    with pytest.raises(NotFittedError):
        fresh.transform(X)


@pytest.mark.filterwarnings("ignore:The class subspaces overlap", "ignore:The encoder maps")
@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({}, {}),
        ({}, {"sketch_size": 20}),
        ({"D": 410}, {}),
        ({"alpha": 0}, {}),
        ({"D": 14}, {"rank": None, "ridge": 0.5}),
    ],
    ids=["moments", "sketch", "leading", "overlap", "ridge"],
)
def test_cupy_input_stays_on_the_device(cupy, data, options):
    X, y = subspaces(noise=0.01, **data)
    options = {"n_components": 40, "backend": "reference", **options}
    host = cf.CTRLMSP(**options).fit(X, y)
    rows, labels = cupy.asarray(X), cupy.asarray(y)
    model = cf.CTRLMSP(**options).partial_fit(X[:70], y[:70]).partial_fit(rows[70:], labels[70:])
    Z = model.transform(rows)
    arrays = model.encoder_, Z, model.inverse_transform(Z), model.predict(rows), model.sample(3)
    assert all(isinstance(array, cupy.ndarray) for array in arrays)
    expected = host.transform(X)
    assert_close(Z.get() @ Z.get().T, expected @ expected.T, 1e-3)
    assert model.score(rows, labels) == pytest.approx(host.score(X, y), abs=0.02)
    assert_close(model.transform(X), Z.get())
    assert_close(host.transform(rows).get(), expected)


def test_device_kernels_serve_the_iterative_solver(device_place):
    X, y = subspaces(D=12, dims=(2, 3), noise=0.01)
    model = cf.CTRLMSP(8, eps_sq=0.2, ridge=0.5, backend="native")
    Z = device_place.get(model.fit_transform(device_place.put(X), y))
    expected = model.set_params(backend="reference").fit_transform(X, y)
    assert_close(Z @ Z.T, expected @ expected.T, 1e-3)


def test_an_attribute_that_is_set_on_a_stream_stays_until_more_rows_come():
    X, y = subspaces()
    whole, stream = cf.CTRLMSP(40).fit(X, y), cf.CTRLMSP(40).partial_fit(X, y)
    stream.encoder_ = own = 2 * whole.encoder_
    assert_close(stream.decoder_, whole.decoder_, 1e-9)
    assert stream.encoder_ is own
    assert_close(stream.partial_fit(X, y).encoder_, whole.encoder_, 1e-9)


def test_held_out_scores_follow_a_stream():
    X, y = subspaces(noise=0.01)
    stream = cf.CTRLMSP(40).partial_fit(X[::50], y[::50])
    assert len(stream.held_out_scores_) < len(stream.partial_fit(X, y).held_out_scores_)
