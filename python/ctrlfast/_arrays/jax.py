"""JAX arrays and tracers. They have no addresses: _rates/jax reaches them through XLA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrlfast._arrays.base import Array, Library
from ctrlfast._arrays.numpy import NUMPY

_FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))


def is_concrete(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer)


def platform_of(x: Any) -> str | None:
    """Where an array lies, such as "cpu" or "gpu". A traced one lies nowhere yet."""
    return next(iter(x.devices())).platform if hasattr(x, "devices") and is_concrete(x) else None


def _is_real(x: Array) -> bool:
    return any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))


class Jax(Library):
    xp = jnp

    def floats(self, x: Any, name: str, like: Array = None) -> Array:
        if not isinstance(x, jax.Array):
            x = jnp.asarray(NUMPY.floats(x, name))
        if x.dtype in _FLOATS:
            return x
        if not _is_real(x):
            raise TypeError(f"{name} must hold real numbers, not {x.dtype}; convert it to a float")
        # `float` is float64 where JAX allows it.
        return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else float)

    def labels(self, y: Any, name: str, like: Array, is_mask: bool = False) -> Array:
        if not isinstance(y, jax.Array):
            # JAX may narrow them to int32, which must not turn a bad label into a good one.
            y = NUMPY.labels(y, name, None).clip(-1, np.iinfo(np.int32).max)
            with jax.ensure_compile_time_eval():
                return jnp.asarray(y)
        if y.dtype in (jnp.int32, jnp.int64) or (is_mask and y.dtype == jnp.bool):
            return y
        if not _is_real(y):
            raise TypeError(f"{name} must hold integer labels, not {y.dtype}; use astype(int)")
        if jnp.issubdtype(y.dtype, jnp.floating):
            y = jnp.where(y % 1 == 0, y, -1)
        return y.astype(int)

    def scalar(self, x: Array, name: str, like: Array) -> Array:
        x = self.floats(x, name).reshape(())
        return x.astype(self.result_dtype(x))

    def for_sums(self, x: Array) -> Array:
        # JAX has no float64 by default.
        return NUMPY.floats(x, "Z")

    def count_classes(self, y: Array, mask: Array = None) -> int:
        if not is_concrete(y) or not is_concrete(mask):
            raise ValueError("pass n_classes: under jit or vmap the classes cannot be counted")
        return super().count_classes(np.asarray(y), None if mask is None else np.asarray(mask))


JAX = Jax()
