"""Matrices and labels as users hold them, for the functions that are not estimators."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace, on_device, to_host

_BLOCK_ENTRIES = 2**22


def as_matrix(name: str, value: Any) -> Array:
    """A non-empty real matrix: NumPy, CuPy or CSR. Arrays are not copied."""
    if sparse.issparse(value):
        matrix = value.tocsr()
    else:
        matrix = value if on_device(value) else np.asarray(value)
        if matrix.dtype == object:
            matrix = matrix.astype(np.float64)
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got dtype {matrix.dtype}")
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(
            f"{name} must be a matrix with at least one entry, got shape {matrix.shape}"
        )
    return matrix


def take_rows(X: Array, rows: np.ndarray | slice) -> Array:
    """Some rows of X, as a dense array on its device."""
    return X[rows].toarray() if sparse.issparse(X) else X[rows]


def row_blocks(X: Array) -> Iterator[slice]:
    """Slices that cover X's rows, a few million entries at a time."""
    step = max(1, _BLOCK_ENTRIES // X.shape[1])
    return (slice(start, start + step) for start in range(0, X.shape[0], step))


def as_float64(name: str, rows: Array) -> Array:
    """Dense rows in float64. They must be finite."""
    xp = namespace(rows)
    if not xp.isfinite(rows).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return xp.asarray(rows, dtype=xp.float64)


def split_classes(y: Any, n_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted classes in y, and each one's row indices, on the host. No y is one class."""
    if y is None:
        return np.zeros(1, np.int64), [np.arange(n_rows)]
    labels = to_host(y) if on_device(y) else np.asarray(y)
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"y must hold one label for each of {n_rows} rows, got shape {labels.shape}"
        )
    try:
        missing = bool((labels != labels).any())
        classes, codes, counts = np.unique(labels.ravel(), return_inverse=True, return_counts=True)
    except TypeError as error:
        raise ValueError("y must hold labels of one type, with none missing") from error
    if missing:
        raise ValueError("y holds NaN: drop the rows that have no label")
    return classes, np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
