"""What follows from an encoder: the second moments of each class's codes, and the decoder."""

import numpy as np

from ctrlfast._arrays import Array, namespace
from ctrlfast._exact.products import combine, eigh_descending
from ctrlfast._util.memory import check_memory

NEGLIGIBLE = 1e-10


def moment_factor(moment: Array) -> Array:
    """Orthogonal rows L, longest first, with LᵀL = `moment`, less what is negligible."""
    values, axes = eigh_descending(moment)
    rank = int((values > NEGLIGIBLE * values[0]).sum())
    return axes[:rank] * namespace(moment).sqrt(values[:rank, None])


def rows_factor(rows: Array) -> Array:
    """The `moment_factor` of rowsᵀrows."""
    if len(rows) > rows.shape[1] or not len(rows):
        return moment_factor(rows.T @ rows)
    values, turn = eigh_descending(rows @ rows.T)
    return turn[: int((values > NEGLIGIBLE * values[0]).sum())] @ rows


def padded(factors: list[Array], counts: np.ndarray, d: int) -> Array:
    """(k, q, d) the factors of the classes whose count is not 0, filled up with zeros."""
    k, q = len(counts), max(1, *map(len, factors))
    check_memory(8 * k * q * d, f"the codes of {k} classes", "lower n_components")
    result = namespace(factors[0]).zeros((k, q, d))
    for j, factor in zip(np.flatnonzero(counts).tolist(), factors, strict=True):
        result[j, : len(factor), : factor.shape[1]] = factor
    return result


def decoder(pooled: Array, weights: Array, basis: Array, d: int, dtype: np.dtype) -> Array:
    """S Fᵀ(F S Fᵀ)⁺ with d columns, from `pooled` = F S Fᵀ and `weights` @ `basis` = F S."""
    values, axes = eigh_descending(pooled)
    rank = int((values > NEGLIGIBLE * values[0]).sum())
    inverse = axes[:rank].T / values[:rank] @ axes[:rank]
    transposed = namespace(pooled).zeros((d, basis.shape[1]), dtype)
    combine(inverse @ weights, basis, transposed[: len(pooled)], basis.dtype)
    return transposed.T
