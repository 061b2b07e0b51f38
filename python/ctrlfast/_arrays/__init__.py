"""The one place that tells array types apart. It imports no library that the caller has not."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ctrlfast._arrays.base import Array as Array
from ctrlfast._arrays.base import Library
from ctrlfast._arrays.cupy import CUPY
from ctrlfast._arrays.numpy import NUMPY


def _is_instance(x: Any, module: str, name: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(x, getattr(loaded, name))


def on_device(x: Any) -> bool:
    """Whether `x` is a CuPy array."""
    return _is_instance(x, "cupy", "ndarray")


def namespace(x: Any) -> Any:
    """The `cupy` module for a CuPy array, otherwise `numpy`."""
    return CUPY.xp if on_device(x) else np


def to_host(x: Any) -> np.ndarray:
    """`x` as a NumPy array."""
    if is_tensor(x):
        return x.numpy(force=True)
    return x.get() if on_device(x) else np.asarray(x)


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def needs_jax(first: object, others: Iterable[object]) -> bool:
    """Whether a call is JAX's. Where it traces another input, the first may be NumPy's."""
    jax = sys.modules.get("jax")
    if jax is None or isinstance(first, jax.Array):
        return jax is not None
    return any(isinstance(x, jax.core.Tracer) for x in others if hasattr(x, "aval"))


def library_of(x: Any) -> Library:
    """The library that `x` belongs to. NumPy takes whatever no other claims."""
    if type(x) is np.ndarray:
        return NUMPY
    if is_tensor(x):
        import ctrlfast._arrays.torch as tensors

        return tensors.TORCH
    if on_device(x):
        return CUPY
    if _is_instance(x, "jax", "Array"):
        import ctrlfast._arrays.jax as arrays

        return arrays.JAX
    return NUMPY
