"""JAX's spelling of the operations that second derivatives are written in."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ctrlfast._rates.derivatives import Arrays, Operations


def count(y: Array, k: int) -> Array:
    """The size of each class (..., k), from labels (..., n). A label of k is not counted."""
    return jnp.vectorize(functools.partial(jnp.bincount, length=k), signature="(n)->(k)")(y)


def _sum_over(part: Callable[[Array | int], Arrays], parts: int) -> Arrays:
    """Under a checkpoint, so that a further derivative keeps no part's intermediates either."""
    if parts == 1:
        return part(0)
    part = jax.checkpoint(part)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
    return jax.lax.fori_loop(
        0, parts, lambda i, total: jax.tree.map(jnp.add, total, part(i)), zeros
    )


OPERATIONS = Operations(
    xp=jnp,
    promote=lambda x: x.astype(float),
    constant=jax.lax.stop_gradient,
    arange=lambda stop, _: jnp.arange(stop),
    take=functools.partial(jnp.take_along_axis, mode="clip"),
    class_sizes=count,
    triangle=functools.partial(jnp.linalg.qr, mode="r"),
    solve=functools.partial(jax.lax.linalg.triangular_solve, left_side=True),
    cholesky=jnp.linalg.cholesky,
    vjp=jax.vjp,
    sum_over=_sum_over,
)
