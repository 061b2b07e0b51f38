import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import ctrlfast as cf
from device_standin import cupy  # noqa: F401


def assert_close(found, expected, atol):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol, equal_nan=False)


def gaussian(*shape):
    return np.random.default_rng(0).standard_normal(shape)


DATA = {
    "digits": (lambda: load_digits().data, 20),
    "features of very different scales": (lambda: load_breast_cancer().data, 10),
    "close eigenvalues": (lambda: gaussian(3000, 40), 12),
    "fewer rows than features": (lambda: gaussian(30, 300), 6),
    "far from the origin": (lambda: gaussian(100, 6) + 1e6, 2),
    "huge": (lambda: 1e100 * gaussian(100, 6), 2),
    "tiny": (lambda: 1e-100 * gaussian(100, 6), 2),
    "every feature": (lambda: gaussian(100, 6), 6),
}


@pytest.mark.parametrize("name", DATA)
def test_recovers_the_pca_of_scikit_learn(name):
    load, d = DATA[name]
    X = load()
    game, pca = cf.PCAGame(d, random_state=0).fit(X), PCA(d, svd_solver="full").fit(X)
    assert subspace_angles(game.decoder_, pca.components_.T).max() < 1e-6
    assert_close(game.encoder_, pca.components_, 1e-6)
    assert_close(game.explained_variance_ / pca.explained_variance_, 1, 1e-8)
    Z = pca.transform(X)
    assert_close(game.transform(X), Z, 1e-6 * abs(Z).max())
    assert_close(game.inverse_transform(Z), pca.inverse_transform(Z), 1e-6 * abs(Z).max())
    assert_close(game.history_["C"][-1], pca.explained_variance_ratio_.sum() - 1, 1e-9)


def test_neither_player_gains_by_moving_alone():
    X = load_digits().data
    game = cf.PCAGame(5, random_state=0).fit(X)
    centred, F, G = X - game.mean_, game.encoder_, game.decoder_

    def utility(F, G):
        return -((centred - centred @ F.T @ G.T) ** 2).sum() / len(X)

    assert game.score(X) == pytest.approx(utility(F, G))
    for nudge in 1e-3 * gaussian(10, *F.shape):
        assert utility(cf.projections.project_stiefel(F + nudge), G) < utility(F, G)
        assert utility(F, cf.projections.project_stiefel(G + nudge.T)) < utility(F, G)


def test_looking_ahead_beats_plain_subspace_iteration():
    X = gaussian(3000, 40)
    variances = PCA().fit(X).explained_variance_
    plain = np.log(1e-6) / np.log(variances[12] / variances[11])
    assert cf.PCAGame(12, random_state=0).fit(X).n_iter_ < plain / 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "X", [gaussian(50, 2) @ gaussian(2, 8), np.ones((5, 8)), gaussian(1, 8)], ids=len
)
def test_more_components_than_the_rank_lose_nothing(X):
    game = cf.PCAGame(5, random_state=0).fit(X)
    assert_close(game.encoder_ @ game.decoder_, np.eye(5), 1e-12)
    assert_close(game.inverse_transform(game.transform(X)), X, 1e-9)


def test_warns_when_the_rounds_run_out():
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert cf.PCAGame(12, max_iter=3).fit(gaussian(300, 40)).n_iter_ == 3


@pytest.mark.parametrize(
    ("settings", "scale", "message"),
    [
        ({"n_components": 7}, 1, "n_features=6"),
        ({"max_iter": 0}, 1, "max_iter"),
        ({"tol": -1}, 1, "tol"),
        ({}, 1e200, "overflow"),
    ],
)
def test_refuses_bad_input_and_stays_unfitted(settings, scale, message):
    game = cf.PCAGame(**settings)
    with pytest.raises(ValueError, match=message):
        game.fit(scale * gaussian(20, 6))
    assert not hasattr(game, "n_features_in_")


@pytest.mark.parametrize("shape", [(60, 8), (8, 60)])
def test_device_input_stays_there_and_a_saved_model_serves_both_sides(cupy, shape, tmp_path):  # noqa: F811
    X = gaussian(*shape).astype(np.float32)
    expected = cf.PCAGame(3, random_state=0).fit_transform(X)
    game = cf.PCAGame(3, random_state=0).fit(cupy.asarray(X))
    assert isinstance(game.encoder_, cupy.ndarray)
    cf.save(game, tmp_path / "pca")
    for model in (game, cf.load(tmp_path / "pca")):
        Z = model.transform(cupy.asarray(X))
        assert Z.dtype == np.float32
        assert_close(Z.get(), expected, 1e-5)
        assert_close(model.transform(X), expected, 1e-5)
        assert isinstance(model.inverse_transform(Z), cupy.ndarray)
        assert model.score(cupy.asarray(X)) == pytest.approx(model.score(X))


@parametrize_with_checks([cf.PCAGame()])
def test_follows_scikit_learn(estimator, check):
    check(estimator)
