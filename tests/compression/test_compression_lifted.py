"""TensorPowerPCA and SpectralAutoencoder."""

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from bench.compression import SpherePCA, curve, union
from ctrlfast.compression import SpectralAutoencoder, TensorPowerPCA, reconstruction_loss
from ctrlfast.compression import _spectral_solvers as solvers


def round_trip(model, X):
    return model.inverse_transform(model.transform(X))


def test_squares_of_five_subspaces_are_exact_at_rank_30():
    train, test = np.split(union(0, 300, noise=0), [200])
    model = TensorPowerPCA(35).fit(train)
    assert np.count_nonzero(model.eigenvalues_) == 30
    assert reconstruction_loss(model, test) < 1e-24
    assert reconstruction_loss(TensorPowerPCA(29).fit(train), test) > 1e-6


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_codes_are_pca_of_the_explicit_powers(degree):
    X = lifted = np.random.default_rng(0).standard_normal((30, 4))
    for _ in range(degree - 1):
        lifted = (lifted[:, :, None] * X[:, None]).reshape(30, -1)
    left, values, _ = np.linalg.svd(lifted)
    codes = TensorPowerPCA(3, degree).fit_transform(X)
    assert abs(abs(codes) - abs(left[:, :3] * values[:3])).max() < 1e-10


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_full_codes_give_back_the_norm(degree, scale):
    X = union(1, 120, 6, count=2, dim=2, noise=0) * scale * np.linspace(1, 2, 120)[:, None]
    model = TensorPowerPCA(2 * (degree + 1), degree).fit(X[::2])
    assert model.side_bits_ == (degree in (2, 4))
    assert reconstruction_loss(model, X[1::2]) < 1e-16 * scale**2


@pytest.mark.parametrize("X", [union(0, 90, 80, noise=0.5), np.eye(6)[[0, 0, 1, 2]]])
def test_decoding_finds_the_top_eigenvector(X):
    model = TensorPowerPCA(3).fit(X)
    codes = abs(np.random.default_rng(0).standard_normal((5, 3)))
    for code, decoded in zip(codes, model.inverse_transform(codes), strict=True):
        top = np.linalg.eigh((X.T * (model.coefficients_ @ code)) @ X)[1][:, -1]
        assert abs(top @ decoded) == pytest.approx(1, abs=1e-10)


def test_equal_eigenvalues_still_give_every_component():
    for n in range(2, 60):
        assert TensorPowerPCA(2).fit_transform(np.eye(n) + 1).shape == (n, 2)


def test_softmax_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    M, direction = (part + part.swapaxes(1, 2) for part in 0.1 * rng.standard_normal((2, 3, 5, 5)))
    squares = solvers.outer_products(normalize(rng.standard_normal((3, 5))))
    up, down = (solvers.softmax_loss(M + h * direction, squares)[0] for h in (1e-6, -1e-6))
    slope = np.vdot(solvers.softmax_loss(M, squares)[1], direction) / 3
    assert (up - down) / 2e-6 == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(("data", "length", "limit"), [(union, 8, 0.01), (curve, 4, 0.02)])
def test_defaults_beat_pca(data, length, limit):
    train, test = np.split(data(3), [1000])
    model = SpectralAutoencoder(length, random_state=0).fit(train)
    assert (model.code_length_, model.side_bits_) == (length, 0)
    assert model.model_size_ == 2 * length * (train.shape[1] + 1) ** 2
    assert reconstruction_loss(model, test) < limit
    assert reconstruction_loss(SpherePCA(length).fit(train), test) > 10 * limit


def test_spectral_loss_improves_on_its_start():
    X = union(0, 200, 10, count=4, dim=2)
    model = SpectralAutoencoder(5, "spectral", affine=False, max_iter=200, random_state=0).fit(X)
    assert reconstruction_loss(model, X) < 0.5 * reconstruction_loss(TensorPowerPCA(5).fit(X), X)


@pytest.mark.parametrize("n_features", [40, 300])
def test_wide_rows_are_projected_and_norms_cost_one_number(n_features):
    X = union(0, 200, n_features, count=3, dim=2, noise=0) * np.linspace(1, 5, 200)[:, None]
    model = SpectralAutoencoder(5, pre_components=6, random_state=0).fit(X[::2])
    decoded = round_trip(model, X[1::2])
    assert (model.code_length_, model.encoder_.shape) == (6, (5, 7, 7))
    assert np.linalg.norm(decoded, axis=1) == pytest.approx(np.linspace(1, 5, 200)[1::2])
    assert np.linalg.norm(decoded - X[1::2]) < 0.05 * np.linalg.norm(X[1::2])


def test_without_the_lift_rows_face_the_training_mean():
    X = abs(union(0, 50, 6))
    for model in (TensorPowerPCA(5), SpectralAutoencoder(5, affine=False, max_iter=5)):
        assert ((round_trip(model.fit(X), X) * X).sum(axis=1) > 0).all()


@pytest.mark.parametrize("tau", [0.5, 2])
def test_frank_wolfe_descends_within_the_schatten_ball(tau):
    X = union(0, 100, 8, count=3, dim=2)
    model = SpectralAutoencoder(3, solver="frank-wolfe", affine=False, tau=tau, random_state=0)
    model.fit(X)
    assert model.history_.min() < model.history_[0]
    assert model.code_length_ == 3 + model.history_.argmin()
    R = model.decoder_.reshape(-1, 64).T @ model.encoder_.reshape(-1, 64)
    assert np.linalg.norm(R, "nuc") <= 3 * tau + 1e-9
    squares = solvers.outer_products(X)
    residuals = (squares.reshape(-1, 64) @ R.T).reshape(-1, 8, 8) - squares
    assert np.linalg.norm(residuals, 2, axis=(1, 2)).mean() == pytest.approx(model.history_.min())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("model", [TensorPowerPCA(), SpectralAutoencoder(max_iter=1)])
def test_rows_whose_norms_overflow_are_refused_without_a_warning(model):
    X = union(0, 20, 6)
    with pytest.raises(ValueError, match="norm 1"):
        model.fit(X).transform(np.full_like(X, 1e308))


def test_rows_that_cannot_be_coded_are_refused():
    X = union(0, 20, 6)
    for model in (TensorPowerPCA(), SpectralAutoencoder(max_iter=1)):
        with pytest.raises(ValueError, match="norm 1"):
            model.fit(X).transform(2 * X)
    codes = model.transform(X)
    with pytest.raises(ValueError, match="row 3 of X is zero"):
        model.fit(X * (np.arange(20) != 3)[:, None])
    assert np.array_equal(model.transform(X), codes)
