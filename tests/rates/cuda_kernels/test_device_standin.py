"""The stand-in is only worth having while it refuses what CuPy refuses."""

import inspect
import re

import numpy as np
import pytest

import device_standin as standin


def real_signature(function):
    """CuPy's compiled functions and methods state theirs in the first line of the docstring."""
    try:
        return inspect.signature(function)
    except ValueError:
        listed = re.search(r"\((.*?)\)", function.__doc__)[1].split(", ")
        words = [re.sub("=.*", "?", word.split()[-1]) for word in listed]
        return standin.signature_of(",".join(word.lstrip("\\") for word in words if word != "/"))


def test_every_call_that_it_accepts_binds_to_the_real_signature():
    real = pytest.importorskip("cupy")  # It imports without a driver.
    assert all(hasattr(real, name) for name in standin.CONSTANTS.split())
    for name in standin.UFUNCS.split():
        assert isinstance(getattr(real, name), real.ufunc)
    real_signature(real.add).bind(
        1, 2, **dict.fromkeys(re.findall(r"(\w+)\?", standin.UFUNC_PARAMETERS))
    )

    owners = {standin.FUNCTIONS: real, standin.LINALG: real.linalg, standin.METHODS: real.ndarray}
    for table, owner in owners.items():
        for name, listed in standin.entries(table):
            ours = standin.signature_of("self," * (owner is real.ndarray) + listed).parameters
            theirs = real_signature(getattr(owner, name))
            named = [p for p in ours.values() if p.kind is not p.VAR_POSITIONAL]
            positional = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
            assert positional == list(theirs.parameters)[: len(positional)], name
            theirs.bind(**{p.name: None for p in named})
            theirs.bind(**{p.name: None for p in named if p.default is p.empty})


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, a: xp.clip(a, min=0),
        lambda xp, a: xp.clip(a, 0),
        lambda xp, a: xp.take(a, xp.arange(1), mode="clip"),
        lambda xp, a: a.take(xp.arange(1), mode="clip"),
        lambda xp, a: xp.count_nonzero(a, keepdims=True),
        lambda xp, a: xp.var(a, correction=1),
        lambda xp, a: xp.take_along_axis(a, xp.argsort(a)),
        lambda xp, a: a.max(initial=0),
        lambda xp, a: xp.sqrt(a, where=True),
    ],
)
def test_keywords_that_only_numpy_has_are_refused(cupy, mistake):
    with pytest.raises(TypeError):
        mistake(cupy, cupy.ones((2, 2)))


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
