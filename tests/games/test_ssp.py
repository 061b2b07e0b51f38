import numpy as np
import pytest
from scipy import sparse
from sklearn.utils.estimator_checks import parametrize_with_checks

import ctrlfast as cf


def one_subspace(n=500, D=50, noise=0.0):
    return cf.datasets.make_subspaces(n, D, 10, alpha=0, noise=noise, random_state=0)[0]


def assert_semi_orthogonal(model, tolerance):
    for matrix in (model.encoder_, model.decoder_):
        assert np.linalg.svdvals(matrix.astype(float)) == pytest.approx(1, abs=tolerance)


def ratios(model, X):
    return np.linalg.svdvals(model.transform(X))[:10] / np.linalg.svdvals(X)[:10]


@pytest.mark.parametrize("d", [10, 40, 50, 60])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_exact_solver_is_the_equilibrium(d, noise):
    X = one_subspace(noise=noise)
    model = cf.CTRLSSP(d).fit(X)
    Z = model.transform(X)
    best = np.log1p(d / len(X) * np.linalg.svdvals(X)[:d] ** 2).sum() / 2
    assert (model.encoder_.shape, model.ranks_.tolist()) == ((d, 50), [10])
    assert_semi_orthogonal(model, 1e-12)
    assert ratios(model, X) == pytest.approx(1, abs=1e-9)
    assert [cf.coding_rate(Z, eps_sq=1), *model.history_["Q"]] == pytest.approx([best, best])
    assert model.transform(model.inverse_transform(Z)) == pytest.approx(Z, abs=1e-10)
    assert 0 <= model.optimality_gap_ < 1e-12


def test_too_few_components_keep_the_strongest_and_warn():
    X = one_subspace()
    with pytest.warns(UserWarning, match="use n_components=10"):
        model = cf.CTRLSSP(4).fit(X)
    assert np.linalg.svdvals(model.transform(X)) == pytest.approx(np.linalg.svdvals(X)[:4])


@pytest.mark.parametrize("noise", [0, 0.01])
def test_large_d_is_sketched_and_streams_in_any_order(noise):
    X = one_subspace(60, 20_000, noise).astype(np.float32)
    whole, streamed = cf.CTRLSSP(16).fit(X), cf.CTRLSSP(16)
    for chunk in (X[40:], X[:1], sparse.csr_array(X[1:40])):
        streamed.partial_fit(chunk)
    for model in (whole, streamed):
        assert (model.encoder_.dtype, model.ranks_.tolist()) == (np.float32, [10])
        assert_semi_orthogonal(model, 1e-5)
        assert ratios(model, X) == pytest.approx(1, abs=1e-4)


def test_a_full_sketch_warns_and_certifies_nothing():
    X = np.random.default_rng(0).standard_normal((80, 60))
    with pytest.warns(UserWarning, match="raise sketch_size"):
        model = cf.CTRLSSP(20, sketch_size=8).fit(X)
    assert model.optimality_gap_ is None
    assert_semi_orthogonal(model, 1e-12)


def test_all_zero_data_is_refused():
    with pytest.raises(ValueError, match="all zero"):
        cf.CTRLSSP(3).fit(np.zeros((4, 5)))


@pytest.mark.parametrize("sketch_size", ["auto", 30])
def test_exact_solver_keeps_cupy_input_on_its_device(cupy, sketch_size):
    X = one_subspace(noise=0.01)
    model = cf.CTRLSSP(20, sketch_size=sketch_size, backend="reference").fit(cupy.asarray(X))
    assert isinstance(model.encoder_, cupy.ndarray)
    assert ratios(model, X) == pytest.approx(1, abs=1e-4)


def test_dask_input_matches_the_array():
    dask_array = pytest.importorskip("dask.array")
    X = one_subspace()
    model = cf.CTRLSSP(12).fit(dask_array.from_array(X, chunks=(130, 50)))
    assert ratios(model, X) == pytest.approx(1, abs=1e-9)


def test_saving_keeps_the_model(tmp_path):
    X = one_subspace()
    model = cf.CTRLSSP(12).fit(X)
    cf.save(model, tmp_path / "model")
    assert np.array_equal(cf.load(tmp_path / "model").transform(X), model.transform(X))


def test_gdmax_on_the_papers_schedule_matches_the_authors():
    X = one_subspace()
    model = cf.CTRLSSP(40, solver="gdmax", random_state=0).fit(X)
    assert_semi_orthogonal(model, 1e-10)
    assert ratios(model, X).min() >= 0.87
    assert ratios(model, X).max() >= 0.97
    assert 0 < model.optimality_gap_ < 0.1


@pytest.mark.parametrize("d", [12, 20, 24])
def test_gdmax_converges_to_an_isometry(d):
    X = one_subspace(D=20)
    settings = {"epochs": 15, "decoder_steps": 20, "decoder_lr": 0.01, "random_state": 0}
    model = cf.CTRLSSP(d, solver="gdmax", **settings).fit(X)
    assert ratios(model, X) == pytest.approx(1, abs=0.01)
    assert np.median(cf.metrics.evaluate(model, X).residuals) < 0.03


@parametrize_with_checks([cf.CTRLSSP(), cf.CTRLSSP(solver="gdmax", epochs=1, decoder_steps=2)])
@pytest.mark.filterwarnings("ignore:the data spans")
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
