"""The tuned baseline in JAX: the algorithm of bench.baselines under `jax.jit`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

# TF32 off, as for PyTorch.
jax.config.update("jax_default_matmul_precision", "highest")


def _half_logdet_and_inverse(scaled_gram: Array) -> tuple[Array, Array]:
    identity = jnp.broadcast_to(jnp.eye(scaled_gram.shape[-1]), scaled_gram.shape)
    lower = jax.lax.linalg.cholesky(identity + scaled_gram, symmetrize_input=False)
    half = solve_triangular(lower, identity, lower=True)
    return jnp.log(lower.diagonal(axis1=-2, axis2=-1)).sum(-1), half.mT @ half


def _rate(Z: Array, eps_sq: float) -> tuple[Array, Array]:
    n, d = Z.shape[-2:]
    alpha = d / (n * eps_sq)
    value, inverse = _half_logdet_and_inverse(alpha * (Z @ Z.mT if n < d else Z.mT @ Z))
    return value, (alpha * inverse) @ Z if n < d else Z @ (alpha * inverse)


def _reduction(Z: Array, k: int, eps_sq: float) -> tuple[Array, Array]:
    n, d = Z.shape
    blocks = Z.reshape(k, -1, d)
    if n // k < d:
        (whole, gradient), (parts, by_class) = _rate(Z, eps_sq), _rate(blocks, eps_sq)
        return whole - parts.mean(), gradient - by_class.reshape(n, d) / k
    alpha = d / (n * eps_sq)
    grams = alpha * k * (blocks.mT @ blocks)
    values, inverses = _half_logdet_and_inverse(jnp.concatenate([grams.mean(0)[None], grams]))
    gradient = blocks @ (alpha * (inverses[0] - inverses[1:]))
    return values[0] - values[1:].mean(), gradient.reshape(n, d)


def tuned(rows: object, n_classes: int | None, eps_sq: float) -> Callable[[], object]:
    """The rate of a batch or, given a number of equal and sorted classes, their reduction."""
    Z = jnp.array(jnp.from_dlpack(rows))
    function = _rate if n_classes is None else functools.partial(_reduction, k=n_classes)
    compiled = jax.jit(functools.partial(function, eps_sq=eps_sq))
    return lambda: jax.block_until_ready(compiled(Z))
