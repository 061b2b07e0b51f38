"""Reading any matrix that `check_matrix` returns, a few rows at a time."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, asarray_like, namespace, on_device
from ctrlfast._data.kinds import is_dask
from ctrlfast._data.stored import StoredRows
from ctrlfast._data.validation import check_matrix, encode_labels
from ctrlfast._util.memory import check_memory

_BLOCK_ENTRIES = 2**22


def gather_rows(X: Any, rows: np.ndarray | slice) -> Array:
    """Some rows of X, in any order, in memory. Sparse rows stay sparse."""
    if is_dask(X):
        return check_matrix(_sized(X)[rows].compute(), large=True)
    return X[rows]


def take_rows(X: Array, rows: np.ndarray | slice) -> Array:
    """Some rows of X, as a dense array on its device."""
    return as_dense(gather_rows(X, rows))


def as_dense(rows: Any) -> Array:
    return rows.toarray() if sparse.issparse(rows) else rows


def spans(length: int, step: int) -> list[slice]:
    """Slices of `step` entries that cover `length`."""
    return [slice(start, start + step) for start in range(0, length, step)]


def row_blocks(n_rows: int, width: int) -> list[slice]:
    """Spans of rows that hold a few million entries each."""
    return spans(n_rows, max(1, _BLOCK_ENTRIES // width))


def local(X: Any) -> Array:
    """X, or for a Dask array `StoredRows` that computes the rows as they are asked for."""
    if not is_dask(X):
        return X
    X = _sized(X)

    def read(rows: slice) -> Array:
        block = X[rows].compute()
        return block.get() if on_device(block) else block

    return StoredRows(read, X.shape, X.dtype, max(X.chunks[0]))


def _sized(X: Any) -> Any:
    """A Dask array whose blocks have known sizes, which those of a frame have not."""
    if not np.isnan(X.shape).any():
        return X
    return check_matrix(X.copy().compute_chunk_sizes(), large=True)


def in_memory_if_it_fits(X: Array) -> Array:
    """Stored rows as a NumPy array if there is room for two copies, and otherwise X."""
    if not isinstance(X, StoredRows):
        return X
    try:
        check_memory(2 * X.size * X.dtype.itemsize, "", "")
    except ValueError:
        return X
    return map_rows(np.asarray, X)


def slabs(X: Array) -> Iterator[tuple[slice, Array]]:
    """One pass over X, as spans and their rows in memory. What is in memory is one slab."""
    X = local(X)
    return X.slabs() if isinstance(X, StoredRows) else iter([(slice(0, X.shape[0]), X)])


def dense_blocks(X: Array, n_rows: int | None = None) -> Iterator[Array]:
    """One pass over X, in its own type, as dense blocks of `n_rows` or a few million entries."""
    for _, slab in slabs(X):
        for rows in spans(slab.shape[0], n_rows) if n_rows else row_blocks(*slab.shape):
            yield take_rows(slab, rows)


def map_rows(function: Callable[..., Array], X: Array, *args: Any, dense: bool = False) -> Array:
    """`function(X, *args)`, for a function that gives one row of results for each row of X.

    The function gets one of the `slabs` at a time, or with `dense` one of the `dense_blocks`. A
    Dask array gives a lazy Dask array: pass `local(X)` to have the results in memory.
    """
    if not is_dask(X):
        pieces = dense_blocks(X) if dense else (slab for _, slab in slabs(X))
        return stack_rows((function(piece, *args) for piece in pieces), X.shape[0])
    X = whole_rows(X)
    like = function(np.zeros((0, X.shape[1]), X.dtype), *args)
    # As nodes of the graph the arguments are sent once, and not with each block.
    nodes = [sys.modules["dask"].delayed(arg, traverse=False) for arg in args]
    return X.map_blocks(
        function,
        *nodes,
        chunks=(X.chunks[0], *like.shape[1:]),
        drop_axis=[1] if like.ndim == 1 else None,
        dtype=like.dtype,
        meta=like,
    )


def by_blocks(function: Callable[[Array], Array], rows: Array, entries_per_row: int) -> Array:
    """`function(rows)`, a block at a time, for a function that needs that much space per row."""
    blocks = row_blocks(len(rows), entries_per_row) or [slice(0)]
    return stack_rows((function(rows[block]) for block in blocks), len(rows))


def whole_rows(X: Any) -> Any:
    """A Dask array in blocks that hold whole rows."""
    if X.numblocks[1] == 1:
        return X
    return X.rechunk({1: -1} if np.isnan(X.shape[0]) else {0: "auto", 1: -1})


def stack_rows(blocks: Iterator[Array], n_rows: int) -> Array:
    """Blocks of results, with `n_rows` in all, as one array."""
    first = next(blocks)
    if first.shape[0] == n_rows:
        return first
    check_memory(
        n_rows * first[:1].nbytes, f"the results for {n_rows} rows", "pass fewer at once", first
    )
    result = namespace(first).empty((n_rows, *first.shape[1:]), first.dtype)
    done = 0
    for block in itertools.chain([first], blocks):
        result[done : done + len(block)] = block
        done += len(block)
    return result


def stacked(parts: Sequence[Array]) -> Array:
    """Blocks of rows as one, where the last one is. It is sparse only if they all are."""
    if len(parts) == 1:
        return parts[0]
    if all(map(sparse.issparse, parts)):
        return sparse.vstack(parts, format="csr")
    parts = [as_dense(part) for part in parts]
    return namespace(parts[-1]).concatenate([asarray_like(part, parts[-1]) for part in parts])


def class_members(labels: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each class index that occurs, with the indices of its rows. The label -1 is no class."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return [(labels[group[0]], group) for group in groups if labels[group[0]] >= 0]


def split_classes(y: Any, n_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted classes in y, and each one's row indices, on the host. No y is one class."""
    classes, labels = encode_labels(np.zeros(n_rows, np.int64) if y is None else y, n_rows)
    return classes, [rows for _, rows in class_members(labels)]
