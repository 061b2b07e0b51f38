"""Where a rate can run. The `place` fixture takes a test through all of them."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from ctrlfast import _native
from ctrlfast._arrays import to_host
from ctrlfast._rates import native
from device_standin import STANDIN, ndarray, real_cupy

CPU_PLACES = _native.cpu_isas()
DEVICE_PLACES = ["shim", pytest.param("cuda", marks=pytest.mark.gpu)]
PLACES = ["reference", *CPU_PLACES, *DEVICE_PLACES]


@functools.cache
def shim_module():
    """The bindings over the CUDA sources as built for the host, from the folder CTRLFAST_SHIM."""
    named = os.environ.get("CTRLFAST_SHIM")
    folder = named or str(Path(__file__).parents[1] / "build" / "dev")
    spec = importlib.machinery.PathFinder.find_spec("_shim", [folder])
    if spec is None and named:
        pytest.fail(f"CTRLFAST_SHIM is {named}, which holds no _shim module")
    if spec is None:
        pytest.skip("the host shim is not built; `make test` builds it")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass
class Place:
    name: str
    xp: Any = np

    @property
    def is_device(self):
        return self.xp is not np

    @property
    def backend(self):
        return "reference" if self.name == "reference" else "native"

    def put(self, x):
        """A NumPy array as an array of this place. The shim keeps its strides."""
        if not isinstance(x, np.ndarray) or not self.is_device:
            return x
        return ndarray(x) if self.xp is STANDIN else self.xp.asarray(x)

    def get(self, result):
        if isinstance(result, tuple):
            return tuple(map(self.get, result))
        assert isinstance(result, self.xp.ndarray | np.generic)
        return to_host(result)

    def __call__(self, rate, *args, **options):
        """Call a public rate here, with NumPy arrays in and out."""
        options = {name: self.put(value) for name, value in options.items()}
        return self.get(rate(*map(self.put, args), backend=self.backend, **options))


def enter(name, monkeypatch, request):
    """The place of this name, set up until the test ends."""
    if name == "cuda":
        if real_cupy() is None:
            pytest.skip("needs CuPy and a CUDA device")
        return Place(name, real_cupy())
    if name == "shim":
        monkeypatch.setattr(native, "_native", shim_module())
        monkeypatch.setattr(native, "missing_cuda", lambda: None)
        monkeypatch.setitem(sys.modules, "cupy", STANDIN)
        return Place(name, STANDIN)
    if name != "reference":
        request.addfinalizer(functools.partial(_native.set_cpu_isa, _native.cpu_isa()))
        _native.set_cpu_isa(name)
    return Place(name)


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    return enter(request.param, monkeypatch, request)


@pytest.fixture(params=CPU_PLACES)
def cpu_place(request, monkeypatch):
    return enter(request.param, monkeypatch, request)


@pytest.fixture(params=DEVICE_PLACES)
def device_place(request, monkeypatch):
    return enter(request.param, monkeypatch, request)
