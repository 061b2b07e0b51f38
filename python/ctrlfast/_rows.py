"""Reading a NumPy, CuPy or CSR matrix a few rows at a time."""

from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._validation import encode_labels

_BLOCK_ENTRIES = 2**22


def take_rows(X: Array, rows: np.ndarray | slice) -> Array:
    """Some rows of X, as a dense array on its device."""
    return X[rows].toarray() if sparse.issparse(X) else X[rows]


def spans(length: int, step: int) -> list[slice]:
    """Slices of `step` entries that cover `length`."""
    return [slice(start, start + step) for start in range(0, length, step)]


def row_blocks(n_rows: int, width: int) -> list[slice]:
    """Spans of rows that hold a few million entries each."""
    return spans(n_rows, max(1, _BLOCK_ENTRIES // width))


def class_members(labels: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each class index that occurs, with the indices of its rows."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return [(labels[group[0]], group) for group in groups]


def split_classes(y: Any, n_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted classes in y, and each one's row indices, on the host. No y is one class."""
    classes, labels = encode_labels(np.zeros(n_rows, np.int64) if y is None else y, n_rows)
    return classes, [rows for _, rows in class_members(labels)]
