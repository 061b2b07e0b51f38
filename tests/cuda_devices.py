"""Places to run the CUDA kernels: the host shim, posing as several GPUs, and a real one."""

import contextlib
import ctypes
from collections import namedtuple

import numpy as np
import pytest

from ctrlfast import _native
from ctrlfast._arrays import to_host
from ctrlfast._arrays.base import DTYPE_CODES
from ctrlfast._arrays.cupy import CUPY
from ctrlfast._arrays.numpy import NUMPY, NumPy
from ctrlfast._rates import native, reference
from ctrlfast._rates.terms import Request, Source, Wanted
from places import enter, shim_module
from svd_oracle import assert_close, low_rank, unit_rows

EVERYTHING = Wanted(True, True, True, True)

# Thread order, multiprocessors and shared KiB. With two multiprocessors, small inputs take the
# routes of large ones: a warp per term, large tiles, and blocks that loop over their work.
SHIMS = {
    "h100": ("forward", 132, 227),
    "crowded": ("reverse", 2, 227),
    "h100-reverse": ("reverse", 132, 227),
    "crowded-forward": ("forward", 2, 227),
    "sm_75": ("forward", 2, 64),
    "sm_86": ("reverse", 2, 99),
}
# Settings that force each route.
STAGED = {"fused_work": 0, "fused_batch_percent": 10**9}
FUSED = {"fused_work": 10**12, "warp_terms": 10**9}
ROUTES = {
    "warp": {**FUSED, "warp_terms": 0},
    "block": FUSED,
    "staged": {**STAGED, "sharing_work": 10**12},
    "shared": {**STAGED, "sharing_work": 1, "factor_parts": 0},
}
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def on(*names):
    """Run a test on each of these devices, through the `device` fixture."""
    return pytest.mark.parametrize("device", names, indirect=True)


everywhere = on("h100", "crowded", GPU)
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


class ShimMemory(NumPy):
    """NumPy arrays as device memory. Fresh memory is NaN, and uint16 stands for bfloat16."""

    def empty(self, shape, like, dtype=None):
        array = super().empty(shape, like, dtype)
        array.reshape(-1).view(np.uint8).fill(0xFF)
        return array

    def address(self, x):
        return self.view(x)[0]

    def view(self, x):
        code = DTYPE_CODES["bfloat16" if x.dtype == np.uint16 else x.dtype.name]
        return x.ctypes.data, code, x.shape, tuple(s // x.itemsize for s in x.strides)

    def stream(self, like):
        return 0, 0


Launched = namedtuple("Launched", "kernel blocks threads shared_bytes")


class Device:
    """Runs a function of `ctrlfast._rates.native` on host arrays, by way of a device."""

    def __init__(self, library, module, upload):
        self.library, self.module, self._upload = library, module, upload

    def put(self, x):
        if isinstance(x, Source):
            return Source(*map(self.put, x))
        return self._upload(x) if isinstance(x, np.ndarray) else x

    def run(self, job, *arguments):
        results = getattr(native, job)(self.library, *map(self.put, arguments))
        return [None if x is None else to_host(x) for x in results]

    def rates(self, request, wanted=EVERYTHING):
        return self.run("rates", Request(*map(self.put, request)), wanted)

    def launches(self):
        """How many kernels the shim has run so far."""
        return ctypes.CDLL(self.module.__file__).shim_launches()

    @contextlib.contextmanager
    def recording(self):
        """A list, which afterwards holds the shim's launches."""
        first, launches = self.launches(), []
        yield launches
        for number in range(first, self.launches()):
            fields = (ctypes.c_uint64 * 4)()
            ctypes.CDLL(self.module.__file__).shim_launched(number, fields)
            launches.append(Launched(*fields))

    def queries(self):
        """How many other calls of the CUDA runtime the shim has served so far."""
        return ctypes.CDLL(self.module.__file__).shim_queries()

    def set(self, **settings):
        """Change settings until the test ends."""
        for name, value in settings.items():
            self.module.cuda_set_setting(0, name, value)


def pose_as(name, monkeypatch, request):
    """Make the shim a fresh device of this kind, with default settings, until the test ends."""
    order, processors, kibibytes = SHIMS[name]
    monkeypatch.setenv("CTRLFAST_SHIM_ORDER", order)
    monkeypatch.setenv("CTRLFAST_SHIM_PROCESSORS", str(processors))
    monkeypatch.setenv("CTRLFAST_SHIM_SHARED_BYTES", str(kibibytes << 10))
    reset = ctypes.CDLL(shim_module().__file__).shim_reset
    reset()
    request.addfinalizer(reset)


@pytest.fixture
def device(request, monkeypatch):
    if request.param == "gpu":
        device = Device(CUPY, _native, enter("cuda", monkeypatch, request).xp.asarray)
        before = {name: facts[0] for name, facts in _native.cuda_settings(0).items()}
        yield device
        device.set(**before)
        return
    pose_as(request.param, monkeypatch, request)
    library = ShimMemory()
    monkeypatch.setattr(native, "_native", shim_module())
    monkeypatch.setattr(native, "library_of", lambda _: library)
    yield Device(library, shim_module(), lambda x: x)


def seeded_rows(*shape, dtype=np.float32, rank=None, seed=0):
    random = np.random.default_rng([seed, *shape])
    if rank is None:
        return unit_rows(random, *shape, dtype=dtype)
    return low_rank(random, *shape, rank, 1, dtype)


def raw_rows(*shape, dtype=np.float32):
    """Rows of differing norms."""
    norms = np.random.default_rng(shape).uniform(0.3, 3, (*shape[:-1], 1))
    return (seeded_rows(*shape, dtype=dtype) * norms).astype(dtype)


def padded(request):
    """The request with about a third of its rows masked, and garbage in their place."""
    changes = {}
    for s, soft in (("1", request.membership), ("2", None)):
        Z, y = getattr(request, "rows" + s), getattr(request, "labels" + s)
        if Z is None:
            continue
        mask = changes["mask" + s] = np.random.default_rng(Z.shape).random(Z.shape[:-1]) < 0.7
        changes["rows" + s] = np.where(mask[..., None], Z, np.nan)
        if y is not None:
            changes["labels" + s] = np.where(mask, y, -100)
        if soft is not None:
            changes["membership"] = np.where(mask[..., None], soft, -np.inf)
    return request._replace(**changes)


def shuffled_labels(*sizes):
    return np.random.default_rng(sizes).permutation(np.repeat(np.arange(len(sizes)), sizes))


def request_of(terms, Z1, y1=None, Z2=None, y2=None, *, k=1, membership=None, **changes):
    request = Request(terms, Z1, Z2, y1, y2, membership, k, 0.5, "auto", "native")
    return request._replace(**changes)


def assert_all_close(actual, expected, tolerance):
    """Each array within `tolerance` of its counterpart, relative to that one's norm."""
    for a, e in zip(actual, expected, strict=True):
        assert (a is None) == (e is None)
        if e is not None:
            assert a.dtype == e.dtype
            assert_close(a, e, tolerance)


def check_rates(device, request, wanted=EVERYTHING, tolerance=None):
    tolerance = tolerance or (1e-11 if request.rows1.dtype == np.float64 else 5e-5)
    actual = device.rates(request, wanted)
    assert_all_close(actual, reference.rates(NUMPY, request, wanted), tolerance)
    return actual
