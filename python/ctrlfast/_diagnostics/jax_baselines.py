"""The baselines of torch_baselines.py in JAX, to be called under `jax.jit`.

Z is (batch, n, d). `sizes` are those of its sorted classes, and a plain rate has none.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from ctrlfast._diagnostics.cases import Case, equal_runs

METHODS = ("triangular_solves", "triangular_inverse")


def _blocks(Z: Array, sizes: Sequence[int]) -> list[Array]:
    """For each run of equal classes, an array (batch, classes, size, d)."""
    batch, _, d = Z.shape
    return [Z[:, rows].reshape(batch, -1, size, d) for rows, size in equal_runs(sizes)]


def _rows(blocks: list[Array]) -> Array:
    return jnp.concatenate([b.reshape(len(b), -1, b.shape[-1]) for b in blocks], 1)


def _inverse_lengths(squares: Array) -> Array:
    return jax.lax.rsqrt(jnp.maximum(squares, 1e-24))


def _row_dots(A: Array, B: Array) -> Array:
    return jnp.einsum("bnd,bnd->bn", A, B)[..., None]


def usual(Z: Array, case: Case) -> tuple[Array, Array]:
    def rate(Z: Array) -> Array:
        n, d = Z.shape[-2:]
        shifted = jnp.eye(d, dtype=Z.dtype) + d / (n * case.eps_sq) * Z.mT @ Z
        return jnp.linalg.slogdet(shifted)[1] / 2

    def loss(Z: Array) -> tuple[Array, Array]:
        Z = Z * _inverse_lengths(_row_dots(Z, Z)) if case.normalize else Z
        value = rate(Z)
        for block in _blocks(Z, case.sizes):
            value -= block.shape[2] / Z.shape[1] * jax.lax.map(rate, block.swapaxes(0, 1)).sum(0)
        return value.sum(), value

    gradient, value = jax.grad(loss, has_aux=True)(Z)
    return value, gradient


def _factor(scaled_gram: Array) -> tuple[Array, Array]:
    identity = jnp.eye(scaled_gram.shape[-1], dtype=scaled_gram.dtype)
    lower = jax.lax.linalg.cholesky(identity + scaled_gram, symmetrize_input=False)
    return jnp.log(lower.diagonal(axis1=-2, axis2=-1)).sum(-1), lower


def _inverse(lower: Array, method: str) -> Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    if method == "triangular_solves":
        return cho_solve((lower, True), identity)
    half = solve_triangular(lower, identity, lower=True)
    return half.mT @ half


def _rate(Z: Array, eps_sq: float, method: str) -> tuple[Array, Array]:
    n, d = Z.shape[-2:]
    alpha = d / (n * eps_sq)
    value, lower = _factor(alpha * (Z @ Z.mT if n < d else Z.mT @ Z))
    if method == "triangular_solves":
        solved = alpha * cho_solve((lower, True), Z if n < d else Z.mT)
        return value, solved if n < d else solved.mT
    operator = alpha * _inverse(lower, method)
    return value, operator @ Z if n < d else Z @ operator


def _normalized_rate(Z: Array, eps_sq: float, method: str) -> tuple[Array, Array]:
    _, n, d = Z.shape
    alpha = d / (n * eps_sq)
    if n < d:
        # The squared lengths are the Gram's diagonal, and u·g is 1 less the inverse's diagonal.
        gram = Z @ Z.mT
        scales = _inverse_lengths(gram.diagonal(axis1=1, axis2=2))
        scales = scales[:, :, None] * scales[:, None]
        value, lower = _factor(alpha * scales * gram)
        inverse = _inverse(lower, method)
        return value, scales * (alpha * inverse + jnp.eye(n, dtype=Z.dtype) * (inverse - 1)) @ Z
    W = Z * _inverse_lengths(_row_dots(Z, Z)) ** 2
    value, lower = _factor(alpha * (W.mT @ Z))
    gradient = W @ (alpha * _inverse(lower, method))
    return value, gradient - _row_dots(Z, gradient) * W


def tuned(Z: Array, case: Case, method: str) -> tuple[Array, Array]:
    sizes, eps_sq, normalize = case.sizes, case.eps_sq, case.normalize
    if not sizes:
        return (_normalized_rate if normalize else _rate)(Z, eps_sq, method)
    if not normalize:
        return _reduction(Z, sizes, eps_sq, method)
    scales = _inverse_lengths(_row_dots(Z, Z))
    U = Z * scales
    value, gradient = _reduction(U, sizes, eps_sq, method)
    return value, scales * (gradient - _row_dots(U, gradient) * U)


def _reduction(Z: Array, sizes: Sequence[int], eps_sq: float, method: str) -> tuple[Array, Array]:
    _, n, d = Z.shape
    blocks, gradients = _blocks(Z, sizes), []
    if min(sizes) < d:
        value, gradient = _rate(Z, eps_sq, method)
        for block in blocks:
            parts, by_class = _rate(block, eps_sq, method)
            value -= block.shape[2] / n * parts.sum(1)
            gradients.append(block.shape[2] / n * by_class)
        return value, gradient - _rows(gradients)

    counts = jnp.array([n, *sizes], Z.dtype)
    grams = jnp.concatenate([block.mT @ block for block in blocks], 1)
    grams = jnp.concatenate([grams.sum(1, keepdims=True), grams], 1)
    values, lower = _factor((d / eps_sq / counts)[:, None, None] * grams)
    inverses, start = _inverse(lower, method), 1
    for block in blocks:
        own = inverses[:, start : start + block.shape[1]]
        gradients.append(block @ (d / (n * eps_sq) * (inverses[:, :1] - own)))
        start += block.shape[1]
    return values[:, 0] - values[:, 1:] @ counts[1:] / n, _rows(gradients)
