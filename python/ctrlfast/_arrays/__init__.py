"""The one place that tells array types apart. It imports no library that the caller has not."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ctrlfast._arrays.base import Array as Array
from ctrlfast._arrays.base import Library
from ctrlfast._arrays.cupy import CUPY
from ctrlfast._arrays.numpy import NUMPY


def on_device(x: Any) -> bool:
    """Whether `x` is a CuPy array."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(x, cupy.ndarray)


def namespace(x: Any) -> Any:
    """The `cupy` module for a CuPy array, otherwise `numpy`."""
    return CUPY.xp if on_device(x) else np


def to_host(x: Any) -> np.ndarray:
    """`x` as a NumPy array."""
    if is_tensor(x):
        return x.numpy(force=True)
    return x.get() if on_device(x) else np.asarray(x)


def asarray_like(array: Array, X: Array, dtype: Any = None) -> Array:
    """`array` in the memory that holds X, copied only if it must be."""
    if on_device(X):
        return namespace(X).asarray(array, dtype=dtype)
    return np.asarray(to_host(array), dtype=dtype)


def float_type(X: Array) -> np.dtype:
    """The type of results for X: float32 for floats of up to 32 bits, otherwise float64."""
    return np.dtype(np.float32 if X.dtype.kind == "f" and X.dtype.itemsize <= 4 else np.float64)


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
    if needs_jax(x, ()):
        import ctrlfast._arrays.jax as arrays

        return arrays.JAX
    return NUMPY
