"""What follows from an encoder: the second moments of each class's codes, and the decoder."""

import numpy as np

from ctrlfast._arrays import Array, namespace
from ctrlfast._stats.eigen import leading_eigenpairs, principal_rows
from ctrlfast._util.memory import check_memory

NEGLIGIBLE = 1e-10


def moment_factor(moment: Array) -> Array:
    """Orthogonal rows L, longest first, with LᵀL = `moment`, less what is negligible."""
    values, axes = leading_eigenpairs(moment, floor=NEGLIGIBLE)
    return axes * values[:, None] ** 0.5


def rows_factor(rows: Array) -> Array:
    """The `moment_factor` of rowsᵀrows."""
    return principal_rows(rows, floor=NEGLIGIBLE)


def padded(factors: list[Array], counts: np.ndarray, d: int) -> Array:
    """(k, q, d) the factors of the classes whose count is not 0, filled up with zeros."""
    k, q = len(counts), max(1, *map(len, factors))
    check_memory(8 * k * q * d, f"the codes of {k} classes", "lower n_components", factors[0])
    result = namespace(factors[0]).zeros((k, q, d))
    for j, factor in zip(np.flatnonzero(counts).tolist(), factors, strict=True):
        result[j, : len(factor), : factor.shape[1]] = factor
    return result


def pseudo_inverse(moment: Array) -> Array:
    """Of the codes' pooled moment F S Fᵀ. The least-squares decoder is S Fᵀ times this."""
    values, axes = leading_eigenpairs(moment, floor=NEGLIGIBLE)
    return axes.T / values @ axes
