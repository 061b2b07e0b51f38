import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

import ctrlfast as cf
from ctrlfast import metrics


def figure_1(n=60, D=50, **options):
    return cf.datasets.make_subspaces(n, D, [3, 4, 5], random_state=0, **options)


def failed(report):
    return [check.name.split()[0] for check in report.assumptions if not check.holds]


def identity_model(**attributes):
    return SimpleNamespace(transform=np.asarray, inverse_transform=np.asarray, **attributes)


def test_cosines_match_the_dense_matrix():
    X, y = figure_1([5, 30, 12])
    X[7] = 0
    unit = X / np.maximum(np.linalg.norm(X, axis=1, keepdims=True), 1e-300)
    dense, before = abs(unit @ unit.T), X.copy()
    order = np.random.default_rng(0).permutation(len(X))
    expected = dense[y[:, None] != y].mean()
    assert metrics.cross_class_cosine(X[order], y[order]) == pytest.approx(expected)
    assert metrics.cosine_map(X, y).cosines == pytest.approx(dense)
    assert np.array_equal(X, before)


def test_a_sample_estimates_the_cosine_and_keeps_every_class():
    X, y = figure_1([3000, 1000, 2])
    exact = metrics.cross_class_cosine(X, y, max_rows=None)
    assert metrics.cross_class_cosine(X, y, max_rows=800) == pytest.approx(exact, rel=0.05)
    assert metrics.cosine_map(X, y, max_rows=100).counts.tolist() == [75, 25, 1]


def test_residuals_are_not_vacuous_for_noisy_autoencodings():
    rng = np.random.default_rng(0)
    Z = rng.standard_normal((40, 6)) * [1, 1, 0, 0, 0, 0]
    Z_hat = rng.standard_normal((40, 6)) * [1, 1e-7, 1, 1e-7, 1e-7, 1e-7]
    assert metrics.residuals(Z, Z_hat) == pytest.approx(abs(Z[:, 1]), abs=1e-5)
    assert metrics.residuals(Z, Z_hat, ranks=6) == pytest.approx(0, abs=1e-9)
    assert metrics.residuals(Z, 0 * Z) == pytest.approx(np.linalg.norm(Z, axis=1))


@pytest.mark.parametrize(("D", "alpha"), [(50, 0.1), (1500, 0.02)])
def test_report_of_the_equilibrium(D, alpha):
    X, y = figure_1(D=D, alpha=alpha)
    report = metrics.evaluate(cf.CTRLMSP(40).fit(X, y), X, y)
    assert report.rate_reduction == pytest.approx(3.961864, abs=1e-6)
    assert [report.norm_budget, report.accuracy] == pytest.approx([1, 1])
    small = [report.consistency, report.cross_class_cosine, report.residuals.max()]
    assert [*small, report.reconstruction_error] == pytest.approx([0] * 4, abs=1e-8)
    assert report.ranks == {0: 3, 1: 4, 2: 5}
    assert report.spectra[2][:5] ** 2 == pytest.approx(60 / 5)
    assert report.data_spectra[1][:4] == pytest.approx(np.linalg.svdvals(X[y == 1])[:4])
    assert (len(report.assumptions), failed(report)) == (5, [])
    assert "3.961864" in str(report)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        ({"noise": 0.01}, {}, ["3.2"]),
        ({}, {"n_components": 11}, ["3.3"]),
        ({"alpha": 0}, {}, ["3.4"]),
        ({}, {"n_components": 40, "eps_sq": 4.7}, ["3.5"]),
    ],
)
def test_each_broken_assumption_is_found(data, settings, expected):
    X, y = figure_1(**data)
    assert failed(metrics.evaluate(cf.CTRLMSP(**settings).fit(X, y), X, y)) == expected


def test_report_without_labels():
    X, y = figure_1()
    report = metrics.evaluate(cf.CTRLSSP(20).fit(X), X)
    assert (report.accuracy, report.rate_reduction, report.ranks) == (None, None, {0: 12})
    assert report.isometry == pytest.approx((1, 1))
    assert (len(report.assumptions), failed(report)) == (2, [])
    assert metrics.evaluate(cf.CTRLSSP(20).fit(X), X, y).cross_class_cosine > 0.1


def test_rows_of_only_some_classes():
    X, y = figure_1()
    model = cf.CTRLMSP(20).fit(X, y)
    report = metrics.evaluate(model, X[119:], y[119:])
    assert (report.class_sizes, report.ranks, report.accuracy) == ({1: 1, 2: 60}, {1: 4, 2: 5}, 1)
    assert "sigma at rank" in str(report)
    assert metrics.evaluate(model, X, y + 10).accuracy == 0


@pytest.mark.parametrize(("spread", "expected"), [(0.001, []), (1, ["6.3"])])
def test_sequential_games_check_that_consistency_is_constant(spread, expected):
    history = {"Q": np.full(20, 4.0), "C": -1 + spread * np.sin(np.arange(20))}
    report = metrics.evaluate(identity_model(decoder_steps=5, history_=history), *figure_1())
    assert (len(report.assumptions), failed(report)) == (1, expected)


@pytest.mark.filterwarnings("error")
def test_input_as_users_hold_it(cupy):
    pandas = pytest.importorskip("pandas")
    X, y = figure_1(noise=0.01)
    names = np.array(["a", "b", "c"])[y]
    frame = pandas.DataFrame(X).add_prefix("x")
    model = cf.CTRLMSP(20).fit(X, y)
    framed = cf.CTRLMSP(20).set_output(transform="pandas").fit(frame, names)
    expected = metrics.evaluate(model, X, y)
    for report in (
        metrics.evaluate(framed, frame, pandas.Series(names, dtype="category")),
        metrics.evaluate(model, X.tolist(), y.tolist()),
        metrics.evaluate(model, sparse.coo_array(X), y),
        metrics.evaluate(model, cupy.asarray(X), cupy.asarray(y)),
    ):
        assert report.accuracy == expected.accuracy
        assert report.data_cross_class_cosine == pytest.approx(expected.data_cross_class_cosine)
        assert report.residuals == pytest.approx(expected.residuals)


def test_many_rows_need_no_square_array():
    X, y = figure_1(10_000, D=8)
    tracemalloc.start()
    try:
        metrics.evaluate(identity_model(), X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(X) ** 2 / 4


def test_bad_input_is_named():
    X, y = figure_1()
    with pytest.raises(ValueError, match="two classes"):
        metrics.cross_class_cosine(X, 0 * y)
    with pytest.raises(ValueError, match="must agree"):
        metrics.residuals(X, X[1:])
    with pytest.raises(ValueError, match="each of 3 classes"):
        metrics.residuals(X, X, y, ranks=[1, 2])
    with pytest.raises(ValueError, match="NaN"):
        metrics.class_spectra(X * np.nan, y)
    with pytest.raises(ValueError, match="labels"):
        metrics.evaluate(identity_model(), X, y[1:])


def test_blank_pixels_do_not_pass_for_a_subspace():
    X, y = load_digits(return_X_y=True)
    model = cf.CTRLMSP(64, ridge=1).fit(X[:1400], y[:1400])
    report = metrics.evaluate(model, X[1400:], y[1400:])
    assert model.ranks_.min() > 40
    assert max(report.ranks.values()) < 25
    assert np.median(report.residuals) > 0.01


def test_measures_take_dask_arrays():
    X, y = cf.datasets.make_subspaces(20, 12, [2, 3], random_state=0)
    lazy = pytest.importorskip("dask.array").from_array(X, chunks=(7, 12))
    assert metrics.cross_class_cosine(lazy, y) == pytest.approx(metrics.cross_class_cosine(X, y))
    assert metrics.class_spectra(lazy, y)[1] == pytest.approx(metrics.class_spectra(X, y)[1])
