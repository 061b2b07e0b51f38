"""Matrix products that convert a large operand one tile at a time, never as a whole."""

from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace, on_device, to_host
from ctrlfast._data.rows import spans

# Entries per tile: within a core's cache on the host, enough to fill a GPU on the device.
_HOST_TILE = 2**18
_DEVICE_TILE = 2**25
_MIN_COLUMNS = 512
_CONVERT_WHOLE = 2**22
TILE_ROWS = 2048


def column_tiles(X: Array, n_rows: int) -> list[slice]:
    """Column ranges of X that make tiles of a good size with `n_rows` rows."""
    entries = _DEVICE_TILE if on_device(X) else _HOST_TILE
    return spans(X.shape[1], max(_MIN_COLUMNS, entries // max(n_rows, 1)))


def inner(A: Array, B: Array, dtype: Any) -> Array:
    """A Bᵀ, computed in `dtype`. A may be sparse."""
    if sparse.issparse(A):
        return (A @ B.T.astype(dtype, order="C")).astype(dtype, copy=False)
    ready = A.dtype == dtype and (A.flags.c_contiguous or A.flags.f_contiguous)
    if ready and (B.dtype == dtype or B.size <= _CONVERT_WHOLE):
        return A @ B.astype(dtype, copy=False).T
    product = namespace(A).zeros((len(A), len(B)), dtype)
    for rows in spans(len(A), TILE_ROWS):
        for columns in column_tiles(A, min(len(A), TILE_ROWS) + len(B)):
            tile = A[rows, columns] if ready else A[rows, columns].astype(dtype)
            product[rows] += tile @ B[:, columns].astype(dtype).T
    return product


def row_energies(X: Any, dtype: Any) -> np.ndarray:
    """Each row's sum of squares, computed in `dtype`, on the host. X may be sparse."""
    if sparse.issparse(X):
        X = X.astype(dtype)
        return np.asarray(X.multiply(X).sum(axis=1, dtype=np.float64)).ravel()
    energies = namespace(X).zeros(len(X))
    for rows in spans(len(X), max(1, (_DEVICE_TILE if on_device(X) else _HOST_TILE) // X.shape[1])):
        tile = X[rows].astype(dtype, order="C", copy=False)
        energies[rows] = (tile[:, None] @ tile[:, :, None]).ravel()
    return to_host(energies)


def gram(A: Array, left: Array | None = None) -> Array:
    """M Mᵀ in float64, for M = A or M = left @ A. Without `left`, A may be sparse."""
    if sparse.issparse(A):
        rows: Any = A.astype(np.float64)
        return (rows @ rows.T).toarray()
    if left is None and A.dtype == np.float64:
        return A @ A.T
    total: Any = 0
    for columns in column_tiles(A, len(A)):
        tile = A[:, columns].astype("float64", copy=False)
        if left is not None:
            tile = left @ tile
        total = total + tile @ tile.T
    return total


def combine(weights: Array, A: Array, out: Array, dtype: Any = "float64") -> Array:
    """Write weights @ A to `out`, computed in `dtype` whatever the types of A and `out`."""
    weights = weights.astype(dtype, copy=False)
    for columns in column_tiles(A, len(A) + len(weights)):
        out[:, columns] = weights @ A[:, columns].astype(dtype, copy=False)
    return out
