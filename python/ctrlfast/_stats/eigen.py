"""The leading eigenpairs of a Gram matrix, and the principal axes of rows."""

import numpy as np
import scipy.linalg

from ctrlfast._arrays import Array, namespace, on_device
from ctrlfast._stats.products import gram
from ctrlfast._stats.ranks import ROUNDING, numerical_rank


def leading_eigenpairs(
    matrix: Array, count: int | None = None, floor: float | None = None
) -> tuple[Array, Array]:
    """Eigenvalues of a symmetric matrix, largest first, and its eigenvectors as rows.

    At most `count` are returned. With a `floor`, only those above that share of the largest are.
    The matrix may be on the host or on a device.
    """
    xp, order = namespace(matrix), len(matrix)
    # LAPACK's partial solver pays only for a small part of the spectrum.
    few = count if count and 4 * count <= order and not on_device(matrix) else 0
    if few:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(order - few, order - 1))
    # It also comes back short when its range cuts through equal eigenvalues.
    if not few or len(values) < few:
        values, vectors = xp.linalg.eigh(matrix)
    values = values[::-1][:count]
    if floor is not None:
        values = values[: numerical_rank(values, floor)]
    return values, xp.ascontiguousarray(vectors.T[::-1][: len(values)])


def principal_rows(rows: Array, count: int | None = None, floor: float = ROUNDING) -> Array:
    """Orthogonal float64 rows L, longest first, with LᵀL = rowsᵀrows. `rows` may be sparse.

    For the SVD rows = UΣVᵀ this is ΣVᵀ, found from the Gram matrix on the smaller side. So
    `principal_rows(X.T).T` is UΣ, the principal coordinates of the rows of X. `count` and `floor`
    are those of `leading_eigenpairs`.
    """
    if rows.shape[0] > rows.shape[1]:
        values, axes = leading_eigenpairs(gram(rows.T), count, floor)
        return axes * values[:, None] ** 0.5
    return leading_eigenpairs(gram(rows), count, floor)[1] @ rows


def pivoted_cholesky(matrix: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows L with LᵀL = `matrix`, as many as its rank, and the columns where L is triangular.

    What is below the rounding errors of a matrix with the diagonal `sizes` is dropped.
    """
    scales = np.sqrt(np.where(sizes > 0, sizes, 1))
    scaled = matrix / scales / scales[:, None]
    triangle, order, rank, _ = scipy.linalg.lapack.dpstrf(scaled, tol=ROUNDING)
    # LAPACK accepts any first pivot that is positive.
    rank *= scaled.diagonal().max() > ROUNDING
    return np.triu(triangle[:rank])[:, np.argsort(order)] * scales, order[:rank] - 1


def with_fixed_signs(rows: Array) -> Array:
    """The rows, each multiplied in place by the sign of its largest entry."""
    xp = namespace(rows)
    rows *= xp.sign(rows[xp.arange(len(rows)), xp.abs(rows).argmax(axis=1)])[:, None]
    return rows


def squares(rows: np.ndarray) -> np.ndarray:
    """Each row's squared length."""
    return np.einsum("ij,ij->i", rows, rows)


def row_norms(rows: Array) -> Array:
    """(n, 1) each row's length."""
    return namespace(rows).linalg.norm(rows, axis=1, keepdims=True)


def unit_rows(rows: Array) -> Array:
    """The rows, scaled to length 1. A zero row stays zero."""
    norms = row_norms(rows)
    return rows / namespace(rows).where(norms > 0, norms, 1.0)
