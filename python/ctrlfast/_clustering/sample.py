"""The rows that the graph is built on: distinct, of unit length, and on the host."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics import pairwise_distances_chunked

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._data.rows import gather_rows, stacked
from ctrlfast._data.validation import check_finite
from ctrlfast._stats.eigen import principal_rows, squares

_MOST_DIRECTIONS = 1024
_ENTRIES_AT_ONCE = 2**23
# Principal variances below this share of the largest are the rounding of float32 rows.
_LEAST_VARIANCE = 1e-12
# Two rows are copies if they are closer than this share of the usual distance to the nearest row,
_CLOSE = 0.03
# or than this share of the spread of all rows, which still works when most rows have a copy.
_ROUNDING = 3e-4
_COMPARED_DIRECTIONS = 256
_INSPECTED_ROWS = 50


class DistinctRows(NamedTuple):
    """Rows of X that are not zero, each split into its direction and its length."""

    indices: np.ndarray  # positions in X
    rows: Any  # of length 1, in float32, and sparse if X is
    lengths: np.ndarray
    copies: np.ndarray  # how many of the rows that were read each stands for

    def pick(self, chosen: slice | np.ndarray) -> "DistinctRows":
        return DistinctRows._make(field[chosen] for field in self)

    @staticmethod
    def join(parts: list["DistinctRows"]) -> "DistinctRows":
        return DistinctRows._make(map(stacked, zip(*parts, strict=True)))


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


def polar(X: Array) -> tuple[Array, Array]:
    """X in float64 with rows of length 1, and their lengths. Zero rows stay zero.

    Where squares would overflow or vanish, rows are first divided by their largest entries.
    """
    rows, largest = X.astype(np.float64), 1
    if sparse.issparse(X):
        rows = sparse.csr_array(rows)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        check_finite(rows, rows)
        counts, largest = np.diff(rows.indptr), abs(rows).max(axis=1).toarray()
        rows.data /= np.repeat(largest, counts)
        lengths = rows.power(2).sum(axis=1) ** 0.5
        rows.data /= np.repeat(lengths, counts)
        return rows, lengths * largest
    xp = namespace(rows)
    energies = xp.einsum("ij,ij->i", rows, rows)
    if not ((energies > 1e-200) & (energies < 1e200)).all():
        check_finite(rows, rows)
        largest = abs(rows).max(axis=1)
        rows /= xp.where(largest, largest, 1)[:, None]
        energies = xp.einsum("ij,ij->i", rows, rows)
    rows *= xp.where(energies > 0, energies, 1)[:, None] ** -0.5
    return rows, energies**0.5 * largest


def draw(X: Array, order: np.ndarray, count: int) -> DistinctRows:
    """The first `count` rows in `order` that are not zero and equal no earlier one."""
    parts, copies = [], dict[int, int]()
    for chosen in _rounds(order, count, X):
        block = gather_rows(X, chosen)
        rows, lengths = polar(block if sparse.issparse(block) else to_host(block))
        fresh = []
        for i in np.flatnonzero(lengths).tolist():
            key = hash((lengths[i], _content(rows, i)))
            copies[key] = copies.get(key, 0) + 1
            fresh += [i] * (copies[key] == 1)
            if len(copies) == count:
                break
        part = DistinctRows(chosen, rows.astype(np.float32), lengths, lengths)
        parts.append(part.pick(np.array(fresh, int)))
        if len(copies) == count:
            break
    return DistinctRows.join(parts)._replace(copies=np.array(list(copies.values())))


def _content(rows: Any, i: int) -> bytes:
    if not sparse.issparse(rows):
        return rows[i].tobytes()
    own = slice(*rows.indptr[i : i + 2])
    return rows.indices[own].astype(np.int64).tobytes() + rows.data[own].tobytes()


def without_near_copies(drawn: DistinctRows) -> tuple[DistinctRows, Coordinates]:
    """The first of each group of nearly equal rows, and the coordinates of those.

    Copies would be each other's only neighbours, and so a cluster of their own.
    """
    Z = coordinates(drawn.rows)
    # Among these points a distance is relative to the rows' lengths, whatever those are.
    points = np.column_stack([Z.rows[:, :_COMPARED_DIRECTIONS], np.log(drawn.lengths)])
    points -= points.mean(axis=0)

    def each_row(reduce: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
        chunks = pairwise_distances_chunked(points, reduce_func=reduce, working_memory=4)
        return np.concatenate(list(chunks))

    nearest = each_row(lambda gaps, _: np.partition(gaps, min(1, len(points) - 1))[:, :2].max(1))
    radius = max(_CLOSE * np.median(nearest), _ROUNDING * min(squares(points).mean(), 1) ** 0.5)
    originals = each_row(lambda gaps, _: (gaps <= radius).argmax(axis=1))
    kept = originals == np.arange(len(points))
    drawn = drawn._replace(copies=np.bincount(originals, drawn.copies, len(points))).pick(kept)
    return drawn, Z if kept.all() else coordinates(drawn.rows)


def binary_step(drawn: DistinctRows) -> float:
    """The value of all entries that are not zero, as in one-hot rows. Otherwise 0."""
    rows = sparse.csr_array(drawn.rows[:_INSPECTED_ROWS])
    values = rows.data * np.repeat(drawn.lengths[:_INSPECTED_ROWS], np.diff(rows.indptr))
    return float(values[0]) if np.allclose(values, abs(values[0]), atol=0) else 0.0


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


def coordinates(rows: Any, count: int = _MOST_DIRECTIONS) -> Coordinates:
    """The leading principal coordinates about the origin."""
    along = principal_rows(rows.T, count, _LEAST_VARIANCE)
    thin = len(along) < min(*rows.shape, count)
    return Coordinates(along.T.copy(), squares(along) / rows.shape[0], thin)
