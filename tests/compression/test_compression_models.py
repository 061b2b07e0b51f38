"""What holds for every compression model, and the measures of them."""

import io

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.utils.estimator_checks import parametrize_with_checks

from bench.compression import union
from ctrlfast import compression
from ctrlfast.compression import GroupCoder, SpectralAutoencoder, TensorPowerPCA, _max_norm

MODELS = [
    TensorPowerPCA(4),
    TensorPowerPCA(4, degree=3),
    SpectralAutoencoder(4, max_iter=10, random_state=0),
    SpectralAutoencoder(4, "spectral", affine=False, pre_components=5, max_iter=10, random_state=0),
    SpectralAutoencoder(4, solver="frank-wolfe", max_iter=3, random_state=0),
    GroupCoder(2.0, 0.5, smoothing=0.3, random_state=0),
]
X = union(0, 40, 8, count=2, dim=2) * np.linspace(1, 3, 40)[:, None]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def expected_failures(estimator):
    if isinstance(estimator, SpectralAutoencoder):
        return {"check_estimators_dtypes": "its integer data has a zero row, which is refused"}
    return {}


@parametrize_with_checks(
    [TensorPowerPCA(), SpectralAutoencoder(max_iter=3), GroupCoder(2.0, smoothing=1.0)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check, monkeypatch):
    monkeypatch.setattr(_max_norm, "STAGE_STEPS", 20)
    check(estimator)


@each_model
def test_device_input_stays_on_the_device(model, cupy):
    host, device = clone(model).fit(X), clone(model).fit(cupy.asarray(X))
    expected = host.inverse_transform(host.transform(X))
    for fitted in (host, device):
        decoded = fitted.inverse_transform(fitted.transform(cupy.asarray(X)))
        assert isinstance(decoded, cupy.ndarray)
        assert abs(decoded.get() - expected).max() < 1e-3
    assert device.score(cupy.asarray(X)) == pytest.approx(device.score(X), abs=1e-6)


@each_model
def test_layout_and_container_change_nothing(model):
    pandas = pytest.importorskip("pandas")
    strided = np.asfortranarray(np.repeat(X, 2, axis=0))[::2]
    strided.flags.writeable = False
    expected = clone(model).fit_transform(X)
    for rows in (strided, pandas.DataFrame(X, columns=list("abcdefgh")), X.tolist()):
        assert np.array_equal(clone(model).fit_transform(rows), expected)


@each_model
def test_codes_have_the_stated_length_and_type(model):
    model = clone(model).fit(np.ceil(10 * X).astype(int))
    codes = model.transform(X.astype(np.float32))
    assert codes.shape == (len(X), compression.code_length(model))
    assert codes.dtype == model.inverse_transform(codes).dtype == np.float32
    with pytest.raises(ValueError, match="encoder produces"):
        model.inverse_transform(codes[:, 1:])


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (TensorPowerPCA(), (10_001, 2), "at most 10,000 rows"),
        (TensorPowerPCA(5), (4, 8), "n_samples=4"),
        (TensorPowerPCA(degree=0), (4, 8), "degree"),
        (TensorPowerPCA(degree=400), (4, 8), "overflow"),
        (SpectralAutoencoder(pre_components=None), (4, 257), "at most 256"),
        (SpectralAutoencoder(pre_components=300), (4, 400), "at most 256"),
        (SpectralAutoencoder(800, pre_components=256), (800, 256), "n_components × D²"),
        (SpectralAutoencoder(solver="frank-wolfe"), (5001, 100), "n_samples × D²"),
        (SpectralAutoencoder(solver="frank-wolfe", max_iter=5000), (9, 100), "max_iter"),
        (SpectralAutoencoder(loss="l2"), (4, 8), "loss"),
        (SpectralAutoencoder(affine="no"), (4, 8), "affine"),
        (GroupCoder(), (10_001, 1000), "at most 10,000,000"),
        (GroupCoder(solver="cvxpy"), (81, 20), "at most 100"),
        (GroupCoder(degree=4, n_atoms=2, sparsity=1), (5, 4), "side above 160"),
        (GroupCoder(degree=4, n_atoms=2, sparsity=1), (4, 4), "degree=2 only"),
        (GroupCoder(degree=4), (4, 4), "n_atoms and sparsity"),
        (GroupCoder(degree=3), (4, 4), "even"),
        (GroupCoder(sampling_rate=30), (4, 4), "sampling_rate"),
    ],
)
def test_limits_and_bad_settings_are_refused(model, shape, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.broadcast_to(1.0, shape))
    assert not hasattr(model, "n_features_in_")


def test_loss_of_pca_is_its_discarded_spectrum():
    values = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2 / len(X)
    models = [PCA(k).fit(X) for k in (3, 1, 2)]
    lengths, losses = compression.rate_distortion_curve(models, X)
    assert lengths.tolist() == [1, 2, 3]
    assert losses == pytest.approx([values[k:].sum() for k in lengths])
    assert compression.empirical_bias(models[2], models[1], X) == pytest.approx(-values[1])
    residual = X - models[0].inverse_transform(models[0].transform(X))
    absolute = compression.reconstruction_loss(models[0], X, loss="absolute")
    assert absolute == pytest.approx(abs(residual).mean())
    assert compression.code_length(TruncatedSVD(3).fit(X)) == 3


def test_plot_shows_names_as_written():
    pytest.importorskip("matplotlib")
    names = [r"$\cost$", "_hidden"]
    figure = compression.plot_rate_distortion(dict.fromkeys(names, ([1, 2], [0.5, 0.0])))
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names
    assert figure.axes[0].lines[0].get_ydata().tolist() == [0.5, 0.0]
