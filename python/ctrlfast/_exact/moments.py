"""All that a linear game needs to know about the data, as sums over rows.

For each class this is XᵀX or, where that is too large, the sketch (XΩᵀ)ᵀX with its core
(XΩᵀ)ᵀ(XΩᵀ), for a random Ω of few rows. Sums add up, so chunks may come in any order and from any
machine.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace
from ctrlfast._exact.products import TILE_ROWS, column_tiles, inner
from ctrlfast._memory import check_memory
from ctrlfast._rows import class_members, spans
from ctrlfast._validation import beside, check_finite, float_type

# Float64 sums up to this size are cheap. Past it we sketch, and sum float32 input in float32.
_BUDGET_BYTES = 2**30
# The sketch reads each slab of rows twice, so a slab of a memory map must stay in the page cache.
_SLAB_BYTES = 2**31
_CHUNK_ENTRIES = 2**20
_MIN_CHUNK_ROWS = 256
# Above this share of non-zero entries a dense product is the faster one.
_DENSE_ENOUGH = 0.02


@dataclass(frozen=True)
class Moments:
    """Per-class sums. No method changes an instance or its arrays. The fields are saved."""

    width: int | None  # rows of Ω, or None for full moments
    seed: int  # of Ω
    precision: float  # machine epsilon of the products
    counts: np.ndarray  # (k,) rows
    energies: np.ndarray  # (k,) sums of squared entries
    sums: list[Array | None]  # (D, D) or (width, D); None for a class with no rows
    cores: list[Array | None]  # (width, width); None for full moments too

    @classmethod
    def empty(cls, n_classes: int, width: int | None, seed: int) -> "Moments":
        counts, energies = np.zeros(n_classes, np.int64), np.zeros(n_classes)
        precision = float(np.finfo(np.float64).eps)
        return cls(width, seed, precision, counts, energies, [None] * n_classes, [None] * n_classes)

    def __add__(self, other: "Moments") -> "Moments":
        return replace(
            self,
            precision=max(self.precision, other.precision),
            counts=self.counts + other.counts,
            energies=self.energies + other.energies,
            sums=list(map(_add, self.sums, other.sums)),
            cores=list(map(_add, self.cores, other.cores)),
        )

    def select(self, sources: np.ndarray) -> "Moments":
        """The classes at the indices `sources`. An index of -1 gives an empty class."""
        return replace(
            self,
            counts=np.append(self.counts, 0)[sources],
            energies=np.append(self.energies, 0)[sources],
            sums=[self.sums[j] if j >= 0 else None for j in sources],
            cores=[self.cores[j] if j >= 0 else None for j in sources],
        )

    def narrowed(self, width: int | None) -> "Moments":
        """What a sketch of only `width` rows would have summed. Never widens."""
        if width is None or (self.width is not None and width >= self.width):
            return self
        sums, cores = list(self.sums), list(self.cores)
        for j in np.flatnonzero(self.counts):
            total: Array = sums[j]
            core: Array = cores[j]
            if self.width is None:
                omega = beside(probes(self.seed, width, len(total)), total, np.float64)
                sums[j] = omega @ total
                cores[j] = sums[j] @ omega.T
            else:
                sums[j], cores[j] = total[:width].copy(), core[:width, :width].copy()
        return replace(self, width=width, sums=sums, cores=cores)

    def add_rows(self, X: Array, labels: np.ndarray, buffers: list | None = None) -> "Moments":
        """These sums plus the rows of X, whose class indices are `labels`, beside X.

        A stream passes the same list as `buffers` each time, and keeps only the latest sums. The
        arrays of earlier ones are then reused, since fresh pages can cost more than the products.
        """
        k = len(self.counts)
        counts = np.bincount(labels, minlength=k)
        dtype = np.dtype(np.float64) if self.width is None else float_type(X)
        result = replace(
            self,
            precision=max(self.precision, float(np.finfo(dtype).eps)),
            counts=self.counts + counts,
            energies=self.energies.copy(),
            sums=[None if part is None else beside(part, X) for part in self.sums],
            cores=[None if part is None else beside(part, X) for part in self.cores],
        )
        result._allocate(X, np.flatnonzero(counts), dtype, [] if buffers is None else buffers)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.width is None:
                result._sum_moments(X, labels)
            else:
                result._sum_sketches(X, labels, self.width, dtype)
        for j in np.flatnonzero(counts):
            check_finite(result.sums[j], X)
        check_finite(result.energies, X)
        return result

    def _allocate(self, X: Array, classes: np.ndarray, dtype: np.dtype, buffers: list) -> None:
        """Give `classes` arrays of their own, so that a failure leaves the old sums intact."""
        xp = namespace(X)
        shape = (self.width or X.shape[1], X.shape[1])
        entries = len(self.counts) * shape[0] * shape[1]
        stored = dtype if 8 * entries > _BUDGET_BYTES else np.dtype(np.float64)
        check_memory(
            entries * stored.itemsize,
            f"the sums of {len(self.counts)} classes with {X.shape[1]} features",
            "pass a smaller sketch_size or n_components",
        )
        buffers[:] = [b for b in buffers if (b.shape, b.dtype, namespace(b)) == (shape, stored, xp)]
        in_use = set(map(id, self.sums))
        spare = [buffer for buffer in buffers if id(buffer) not in in_use]
        for j in classes:
            if not spare:
                spare.append(xp.empty(shape, stored))
                buffers.append(spare[0])
            total, core = spare.pop(), self.cores[j]
            total[...] = 0 if self.sums[j] is None else self.sums[j]
            self.sums[j] = total
            if self.width is not None:
                self.cores[j] = xp.zeros((self.width, self.width)) if core is None else core.copy()

    def _sum_moments(self, X: Array, labels: np.ndarray) -> None:
        step = max(_MIN_CHUNK_ROWS, _CHUNK_ENTRIES // X.shape[1])
        for j, members in class_members(labels):
            total: Array = self.sums[j]
            if sparse.issparse(X) and X.nnz < _DENSE_ENOUGH * X.shape[0] * X.shape[1]:
                rows = X[members].astype(np.float64, copy=False)
                total += (rows.T @ rows).toarray()
            else:
                for chunk in spans(len(members), step):
                    rows = X[members[chunk]].astype(np.float64, copy=False)
                    rows = rows.toarray() if sparse.issparse(rows) else rows
                    total += rows.T @ rows
            self.energies[j] = float(total.trace())

    def _sum_sketches(self, X: Array, labels: np.ndarray, width: int, dtype: np.dtype) -> None:
        omega = beside(probes(self.seed, width, X.shape[1]), X)
        row_bytes = width * 64 + (0 if sparse.issparse(X) else X.shape[1] * X.dtype.itemsize)
        for slab in spans(len(labels), max(1, _SLAB_BYTES // row_bytes)):
            rows = X if slab.stop - slab.start >= len(labels) else X[slab]
            projected = inner(rows, omega, dtype)
            for j, members in class_members(labels[slab]):
                own = projected[members]
                wide = own.astype(np.float64)
                self.cores[j] += wide.T @ wide
                self.energies[j] += _add_product(self.sums[j], own, rows, members)


def plan_width(sketch_size: Any, n_classes: int, n_features: int, n_components: int) -> int | None:
    """The number of rows in Ω, or None to keep full moments."""
    if sketch_size == "auto":
        if 8 * n_classes * n_features**2 <= _BUDGET_BYTES:
            return None
        sketch_size = 2 * -(-n_components // max(n_classes, 2)) + 10
    return None if sketch_size is None or sketch_size >= n_features else int(sketch_size)


def probes(seed: int, width: int, n_features: int) -> np.ndarray:
    """Ω, as uniform random bytes. A narrower Ω is the first rows of a wider one.

    Saved sketches depend on these values. NumPy freezes a bit generator's raw stream, and not
    its distributions.
    """
    size = width * n_features
    words = np.random.PCG64(seed).random_raw(-(-size // 8)).astype("<u8", copy=False)
    return words.view(np.int8)[:size].reshape(width, n_features)


def _add(left: Array | None, right: Array | None) -> Array | None:
    if left is None or right is None:
        return right if left is None else left
    return beside(left, right) + right


def _add_product(total: Array, left: Array, X: Array, members: np.ndarray) -> float:
    """Add leftᵀ X[members] to `total`, and return the sum of the squares of those rows."""
    if sparse.issparse(X):
        rows = X[members].astype(left.dtype, copy=False)
        rows.sum_duplicates()
        total += (rows.T @ left).T
        return float(np.square(rows.data, dtype=np.float64).sum())
    xp = namespace(X)
    energy = xp.zeros(())
    for chunk in spans(len(members), TILE_ROWS):
        rows, weights = members[chunk], left[chunk].T
        # BLAS reads consecutive rows where they lie. Others are gathered a tile at a time.
        consecutive = X.flags.c_contiguous and rows[-1] - rows[0] < len(rows)
        indices = slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else xp.asarray(rows)
        for columns in column_tiles(X, len(rows) + len(total)):
            tile = X[indices, columns].astype(left.dtype, copy=False)
            total[:, columns] += weights @ tile
            energy += (tile[:, None] @ tile[:, :, None]).sum(dtype=np.float64)
    return float(energy)
