"""The rows that the graph is built on: distinct, of unit length, and on the host."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._data.rows import gather_rows, row_blocks
from ctrlfast._data.validation import check_finite

_MOST_DIRECTIONS = 1024
_ENTRIES_AT_ONCE = 2**23
# Principal variances below this share of the largest are the rounding of float32 rows.
_LEAST_VARIANCE = 1e-12


class Sample(NamedTuple):
    """Positions in X, their unit rows in float32 (sparse if X is), and a hash of each row."""

    indices: np.ndarray
    rows: Any
    keys: list[bytes]

    def pick(self, span: slice) -> "Sample":
        return Sample(self.indices[span], self.rows[span], self.keys[span])


class Coordinates(NamedTuple):
    """Rows along their principal axes, and the mean square along each axis, largest first."""

    rows: np.ndarray
    variances: np.ndarray
    # Whether the rows span less than their number and their width would allow.
    thin: bool

    @property
    def noise(self) -> float:
        """The median variance, which is that of the noise unless subspaces fill the space."""
        return float(np.median(self.variances))


def unit_rows(X: Array) -> Array:
    """X in float64, with rows of length 1. Zero rows stay zero, and no scale overflows."""
    rows = X.astype(np.float64)
    if sparse.issparse(X):
        rows = sparse.csr_array(rows)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        check_finite(rows, rows)
        counts = np.diff(rows.indptr)
        rows.data /= np.repeat(abs(rows).max(axis=1).toarray(), counts)
        rows.data /= np.repeat(rows.power(2).sum(axis=1) ** 0.5, counts)
        return rows
    xp = namespace(rows)
    squares = xp.einsum("ij,ij->i", rows, rows)
    if not ((squares > 1e-200) & (squares < 1e200)).all():
        check_finite(rows, rows)
        largest = abs(rows).max(axis=1, keepdims=True)
        rows /= xp.where(largest > 0, largest, 1)
        squares = xp.einsum("ij,ij->i", rows, rows)
    rows *= xp.where(squares > 0, squares, 1)[:, None] ** -0.5
    return rows


def draw(X: Array, order: np.ndarray, count: int, held: Sample | None = None) -> Sample:
    """`held`, and the first `count` rows in `order` that are not zero and repeat no other."""
    indices, parts = ([held.indices], [held.rows]) if held else ([], [])
    seen = dict.fromkeys(held.keys if held else ())
    size = len(seen) + count
    for chosen in _rounds(order, count, X):
        block = gather_rows(X, chosen)
        block = block if sparse.issparse(block) else to_host(block)
        fresh = []
        for position, key in _fingerprints(block):
            if key not in seen and len(seen) < size:
                seen[key] = None
                fresh.append(position)
        if fresh:
            indices.append(chosen[fresh])
            parts.append(unit_rows(block[fresh]).astype(np.float32))
        if len(seen) == size:
            break
    if not parts:
        raise ValueError("every row of X is zero, so there is nothing to cluster")
    join = sparse.vstack if sparse.issparse(parts[0]) else np.concatenate
    return Sample(np.concatenate(indices), join(parts), list(seen))


def lowest_first(X: Array, indices: np.ndarray, score: Callable[[Array], Array]) -> np.ndarray:
    """`indices` in order of their rows' scores."""
    indices = np.sort(indices)
    scores = [to_host(score(gather_rows(X, some))) for some in _rounds(indices, len(indices), X)]
    return indices[np.argsort(np.concatenate(scores), kind="stable")]


def row_entries(X: Any) -> int:
    """The entries that a row of X holds, on average."""
    return 1 + X.nnz // X.shape[0] if sparse.issparse(X) else X.shape[1]


def _rounds(order: np.ndarray, size: int, X: Array) -> Iterator[np.ndarray]:
    """`order` in pieces that double up to a block, since each may cost a pass over stored rows."""
    most, start = max(1, _ENTRIES_AT_ONCE // row_entries(X)), 0
    while start < len(order):
        step = min(max(size, start, 1), most)
        yield order[start : start + step]
        start += step


def _fingerprints(block: Any) -> Iterator[tuple[int, bytes]]:
    """The position and a hash of each row that is not zero."""
    if sparse.issparse(block):
        block = sparse.csr_array(block, copy=True)
        block.sum_duplicates()
        block.eliminate_zeros()
        for i in np.flatnonzero(np.diff(block.indptr)).tolist():
            own = slice(*block.indptr[i : i + 2])
            yield (
                i,
                _hash(block.indices[own].astype(np.int64).tobytes() + block.data[own].tobytes()),
            )
    else:
        for i in np.flatnonzero(block.any(axis=1)).tolist():
            # Adding zero turns -0.0 into 0.0.
            yield i, _hash((block[i] + 0).tobytes())


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def gram(rows: Any) -> np.ndarray:
    """`rows @ rows.T` in float64, with no float64 copy of all the rows."""
    if sparse.issparse(rows):
        rows = rows.astype(np.float64)
        return (rows @ rows.T).toarray()
    total = np.zeros((len(rows),) * 2)
    for columns in row_blocks(rows.shape[1], len(rows)):
        block = rows[:, columns].astype(np.float64)
        total += block @ block.T
    return total


def coordinates(rows: Any) -> Coordinates:
    """The leading principal coordinates about the origin, from the Gram on the smaller side."""
    n, width = rows.shape
    squares, vectors = np.linalg.eigh(gram(rows if n < width else rows.T))
    kept = np.flatnonzero(squares > _LEAST_VARIANCE * squares[-1])[::-1][:_MOST_DIRECTIONS]
    thin = len(kept) < min(n, width, _MOST_DIRECTIONS)
    squares, vectors = squares[kept], vectors[:, kept]
    return Coordinates(vectors * squares**0.5 if n < width else rows @ vectors, squares / n, thin)
