"""Reading a NumPy, CuPy or CSR matrix a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._validation import encode_labels

_BLOCK_ENTRIES = 2**22


def take_rows(X: Array, rows: np.ndarray | slice) -> Array:
    """Some rows of X, as a dense array on its device."""
    return X[rows].toarray() if sparse.issparse(X) else X[rows]


def row_blocks(n_rows: int, width: int) -> Iterator[slice]:
    """Slices that cover the rows, a few million entries at a time."""
    step = max(1, _BLOCK_ENTRIES // width)
    return (slice(start, start + step) for start in range(0, n_rows, step))


def split_classes(y: Any, n_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted classes in y, and each one's row indices, on the host. No y is one class."""
    classes, labels = encode_labels(np.zeros(n_rows, np.int64) if y is None else y, n_rows)
    return classes, np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
