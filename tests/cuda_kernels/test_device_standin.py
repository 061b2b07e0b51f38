"""The stand-in is only worth having while it refuses what CuPy refuses."""

import numpy as np
import pytest


def test_host_and_device_arrays_do_not_mix(cupy):
    host = np.ones((2, 2))
    device = cupy.asarray(host)
    for mistake in (
        lambda: np.asarray(device),
        lambda: device + host,
        lambda: host * device,
        lambda: device @ host,
        lambda: cupy.exp(host),
        lambda: cupy.concatenate([device, host]),
        lambda: cupy.linalg.pinv(device, hermitian=True),
    ):
        with pytest.raises(TypeError):
            mistake()
    with pytest.raises(ValueError, match="dtype"):
        cupy.asarray(np.array(["a"]))


def test_results_stay_on_the_device(cupy):
    device = cupy.arange(6.0).reshape(2, 3)
    total = (np.float64(2) * device).sum()
    assert isinstance(total, cupy.ndarray)
    assert (total.shape, float(total)) == ((), 30.0)
    values, vectors = cupy.linalg.eigh(device @ device.T)
    assert cupy.allclose((vectors * values) @ vectors.T, device @ device.T)


def test_views_share_memory_and_uploads_do_not(cupy):
    host = np.zeros((3, 4))
    device = cupy.asarray(host)
    device[np.array([1])] += 1
    view = device[1:, ::2]
    view *= 3
    assert (view.data.ptr - device.data.ptr, view.strides) == (32, (32, 16))
    assert device.get()[1].tolist() == [3, 1, 3, 1]
    assert not host.any()


def test_failed_cholesky_gives_nan(cupy):
    assert cupy.isnan(cupy.linalg.cholesky(-cupy.eye(3))).any()
