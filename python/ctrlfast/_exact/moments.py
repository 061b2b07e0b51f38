"""All that a linear game needs to know about the data, in a form that adds up.

A class of few rows keeps them. Any other keeps XᵀX or, where that is too large, the sketch (XΩᵀ)ᵀX
with its core (XΩᵀ)ᵀ(XΩᵀ), for a random Ω of few rows. What is kept depends only on which rows were
seen, so chunks may come in any order and from any machine.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, asarray_like, float_type, namespace, to_host
from ctrlfast._classifier.sample import ValidationSample
from ctrlfast._data.rows import as_dense, class_members, slabs, spans, stacked, take_rows
from ctrlfast._data.validation import check_finite
from ctrlfast._exact.probes import FOLDED_FROM, Omega
from ctrlfast._stats.products import TILE_ROWS, column_tiles, gram, row_energies
from ctrlfast._util.memory import check_memory

# Float64 sums up to this size are cheap. Past it we sketch, and sum float32 input in float32.
_BUDGET_BYTES = 2**30
# In place of sketches, rows are kept up to this many entries, and this order of their Gram matrix.
_KEPT_ENTRIES, _KEPT_ORDER = 2**25, 2048
# The sketch reads each slab of rows twice, so a slab of a memory map must stay in the page cache.
_SLAB_BYTES = 2**31
_CHUNK_ENTRIES = 2**20
_MIN_CHUNK_ROWS = 256
# Above this share of non-zero entries a dense product is the faster one.
_DENSE_ENOUGH = 0.02
_PER_CLASS = ("sums", "cores", "rows", "totals")


@dataclass(frozen=True)
class Moments:
    """Per-class sums. No public method changes an instance or its arrays. The fields are saved.

    A list has None for a class that keeps nothing of that kind.
    """

    width: int | None  # rows of Ω, or None for full moments
    most_rows: int  # a class of up to this many keeps its rows, and has no sums
    seed: int  # of Ω
    folds: bool  # whether the Ω of very wide rows is folded. In format 1 it is not
    precision: float  # machine epsilon of the products
    counts: np.ndarray  # (k,) rows
    energies: np.ndarray  # (k,) sums of squared entries
    sums: list[Array]  # (D, D) or (width, D)
    cores: list[Array]  # (width, width)
    rows: list[Array]  # (n_j, D) dense or CSR, in their own type
    totals: list[Array]  # (D,) the sum of the rows that are in `sums`
    sample: ValidationSample | None  # of those rows. With None, `totals` are unknown too

    @classmethod
    def empty(
        cls, k: int, width: int | None, most_rows: int, seed: int, sample: ValidationSample | None
    ) -> "Moments":
        lists: list[list[Any]] = [[None] * k for _ in _PER_CLASS]
        precision, counts = float(np.finfo(np.float64).eps), np.zeros(k, np.int64)
        return cls(width, most_rows, seed, True, precision, counts, np.zeros(k), *lists, sample)  # type: ignore

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Moments":
        """From `state()`."""
        known = {field.name: state[field.name] for field in fields(cls)}
        known["sample"] = state["sample"] and ValidationSample(**state["sample"])
        return cls(**known)

    def state(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"sample": self.sample and dict(vars(self.sample))}

    def blank(self) -> "Moments":
        """No rows, to be summed in the same way."""
        sample = self.sample and ValidationSample.empty(self.sample.rows.shape[1])
        blank = self.empty(len(self.counts), self.width, self.most_rows, self.seed, sample)
        return replace(blank, folds=self.folds)

    def omega(self, width: int, n_features: int) -> Omega:
        return Omega(self.seed, width, n_features, self.folds and n_features >= FOLDED_FROM)

    def kept(self, j: int) -> Array:
        """What class j has: its rows or its sums."""
        return self.sums[j] if self.rows[j] is None else self.rows[j]

    @property
    def mean_square(self) -> float:
        """The mean squared entry of X."""
        return float(self.energies.sum() / self.counts.sum() / self.n_features)

    @cached_property
    def mean_squares(self) -> np.ndarray:
        """(k,) the squared length of each class's mean. No class may be empty."""
        totals = (
            total if rows is None else rows.sum(axis=0, dtype=np.float64)
            for rows, total in zip(self.rows, self.totals, strict=True)
        )
        return np.array([(to_host(total).ravel() ** 2).sum() for total in totals]) / self.counts**2

    @cached_property
    def n_features(self) -> int:
        return self.kept(int(self.counts.argmax())).shape[1]

    @property
    def sketched(self) -> bool:
        return self.width is not None and any(total is not None for total in self.sums)

    def __add__(self, other: "Moments") -> "Moments":
        sample = self.sample
        if sample and (more := other.sample):
            sample = sample.offered(more.rows, more.labels, more.counts, more.keys)
        result = replace(
            self,
            precision=max(self.precision, other.precision),
            counts=self.counts + other.counts,
            energies=self.energies + other.energies,
            sums=list(map(_add, self.sums, other.sums)),
            cores=list(map(_add, self.cores, other.cores)),
            rows=list(map(_join, self.rows, other.rows)),
            totals=list(map(_add, self.totals, other.totals)),
            sample=sample,
        )
        return result._settled([])

    def select(self, sources: np.ndarray) -> "Moments":
        """The classes at the indices `sources`, which omit none with rows. -1 is an empty one."""
        places = np.zeros(len(self.counts) + 1, int)
        places[sources] = np.arange(len(sources))
        picked = self._changed(lambda parts: [parts[j] if j >= 0 else None for j in sources])
        counts, energies = (np.append(x, 0)[sources] for x in (self.counts, self.energies))
        sample = self.sample and replace(self.sample, labels=places[self.sample.labels])
        return replace(picked, counts=counts, energies=energies, sample=sample)

    def _changed(self, change: Callable[[list], list]) -> "Moments":
        """These moments with `change` applied to each list that has an array for every class."""
        lists: Any = {name: change(getattr(self, name)) for name in _PER_CLASS}
        return replace(self, **lists)

    def narrowed(self, width: int | None) -> "Moments":
        """What a sketch of only `width` rows would have summed. Never widens."""
        if width is None or (self.width is not None and width >= self.width):
            return self
        sums, cores = list(self.sums), list(self.cores)
        for j, total in enumerate(self.sums):
            if total is not None and self.width is None:
                omega = asarray_like(self.omega(width, len(total)).matrix, total, np.float64)
                sums[j] = omega @ total
                cores[j] = sums[j] @ omega.T
            elif total is not None:
                sums[j], cores[j] = total[:width].copy(), cores[j][:width, :width].copy()
        return replace(self, width=width, sums=sums, cores=cores)

    def planned(self, width: int | None, most_rows: int) -> "Moments":
        """These moments under a new `plan`, as far as it keeps less than the old one."""
        return replace(self.narrowed(width), most_rows=min(most_rows, self.most_rows))

    def add_rows(self, X: Array, labels: np.ndarray, buffers: list | None = None) -> "Moments":
        """These moments plus the rows of X, whose class indices are `labels`, beside X.

        A stream passes the same list as `buffers` each time, and keeps only the latest sums. The
        arrays of earlier ones are then reused, since fresh pages can cost more than the products.
        """
        added = np.bincount(labels, minlength=len(self.counts))
        like = take_rows(X, slice(0))
        moved = self._changed(lambda parts: [_moved_like(part, like) for part in parts])
        result = replace(moved, counts=self.counts + added, energies=self.energies.copy())
        small = result.counts <= self.most_rows
        if not sparse.issparse(X):
            size = int(result.counts[small].sum()) * X.shape[1] * X.dtype.itemsize
            check_memory(2 * size, "the rows of the small classes", "pass a sketch_size", like)
        with np.errstate(over="ignore", invalid="ignore"):
            result = result._settled([] if buffers is None else buffers, added > 0, like)
            for span, slab in slabs(X):
                result._keep(slab, np.where(small[labels[span]], labels[span], -1))
                result = result._summed(slab, np.where(small[labels[span]], -1, labels[span]))
        check_finite(result.energies, X)
        for j in np.flatnonzero(added * ~small):
            check_finite(result.sums[j], X)
        return result

    def _settled(self, buffers: list, growing: Any = False, like: Array = None) -> "Moments":
        """These moments, with sums of their own for the large classes that are about to change.

        A failure then leaves the old sums intact. Rows that a class has outgrown are summed.
        """
        large = self.counts > self.most_rows
        outgrown = large & np.array([rows is not None for rows in self.rows])
        changing = np.flatnonzero(outgrown | (large & growing))
        if not len(changing):
            return self
        if like is None:
            like = take_rows(self.rows[changing[0]], slice(0))
        self._allocate(like, changing, int(large.sum()), buffers)
        result, energies = self, self.energies.copy()
        for j in np.flatnonzero(outgrown):
            rows, self.rows[j] = self.rows[j], None
            if namespace(rows) is not namespace(like):
                rows = asarray_like(as_dense(rows), like)
            result = result._summed(rows, np.full(rows.shape[0], j))
        return replace(result, energies=energies)

    def _allocate(self, like: Array, classes: np.ndarray, k: int, buffers: list) -> None:
        xp, D = namespace(like), like.shape[1]
        shape = (self.width or D, D)
        entries = len(self.counts) * shape[0] * D
        large = 8 * entries > _BUDGET_BYTES
        own_type = self.width is not None and (large or self.omega(self.width, D).folded)
        stored = float_type(like) if own_type else np.dtype(np.float64)
        check_memory(
            k * shape[0] * D * stored.itemsize,
            f"the sums of {k} classes with {D} features",
            "pass a smaller sketch_size or n_components",
            like,
        )
        buffers[:] = [b for b in buffers if (b.shape, b.dtype, namespace(b)) == (shape, stored, xp)]
        in_use, known = set(map(id, self.sums)), set(map(id, buffers))
        spare = [buffer for buffer in buffers if id(buffer) not in in_use]
        for j in classes:
            total = spare.pop() if spare and self.sums[j] is not None else xp.zeros(shape, stored)
            if id(total) not in known:
                buffers.append(total)
            if self.sums[j] is not None:
                total[...] = asarray_like(self.sums[j], like)
            self.sums[j] = total
            if self.width is not None:
                self.cores[j] = _add(self.cores[j], xp.zeros((self.width, self.width)))
            if self.sample is not None:
                self.totals[j] = _add(self.totals[j], xp.zeros(D))

    def _keep(self, X: Array, labels: np.ndarray) -> None:
        """Add to `rows` those whose label is not -1."""
        for j, members in class_members(labels):
            rows = X[members] if sparse.issparse(X) else namespace(X).asarray(X[members], order="C")
            self.energies[j] += row_energies(rows, np.float64).sum()
            self.rows[j] = _join(self.rows[j], rows)

    def _summed(self, X: Array, labels: np.ndarray) -> "Moments":
        """These moments, whose arrays have gained the rows whose label is not -1."""
        if labels.max() < 0:
            return self
        dtype = np.dtype(np.float64) if self.width is None else float_type(X)
        if self.width is None:
            self._sum_moments(X, labels)
        else:
            self._sum_sketches(X, labels, self.width, dtype)
        precision = max(self.precision, float(np.finfo(dtype).eps))
        sample = self.sample and self.sample.offered(X, labels)
        return replace(self, precision=precision, sample=sample)

    def _sum_moments(self, X: Any, labels: np.ndarray) -> None:
        thin = sparse.issparse(X) and X.nnz < _DENSE_ENOUGH * X.shape[0] * X.shape[1]
        step = len(labels) if thin else max(_MIN_CHUNK_ROWS, _CHUNK_ENTRIES // X.shape[1])
        for j, members in class_members(labels):
            for chunk in spans(len(members), step):
                rows: Any = X[members[chunk]] if thin else take_rows(X, members[chunk])
                rows = rows.astype(np.float64, copy=False)
                self.sums[j] += (rows.T @ rows).toarray() if thin else rows.T @ rows
                if self.sample is not None:
                    self.totals[j] += rows.T @ namespace(rows).ones(rows.shape[0])
            self.energies[j] = float(self.sums[j].trace())

    def _sum_sketches(self, X: Array, labels: np.ndarray, width: int, dtype: np.dtype) -> None:
        omega = self.omega(width, X.shape[1])
        row_bytes = width * 64 + (0 if sparse.issparse(X) else X.shape[1] * X.dtype.itemsize)
        for slab in spans(len(labels), max(1, _SLAB_BYTES // row_bytes)):
            rows = X if slab.stop - slab.start >= len(labels) else X[slab]
            projected, energies = omega.project(rows, dtype)
            for j, members in class_members(labels[slab]):
                own = projected[members]
                self.cores[j] += gram(own.T)
                self.energies[j] += energies[members].sum()
                _add_product(self.sums[j], self.totals[j], own, rows, members)


def plan(sketch_size: Any, k: int, D: int, n_components: int) -> tuple[int | None, int]:
    """`width` and `most_rows`. Neither grows with the number of classes."""
    if sketch_size != "auto":
        return (None, D) if sketch_size is None or sketch_size >= D else (int(sketch_size), 0)
    width = 2 * -(-n_components // max(k, 2)) + 10
    if 8 * k * D**2 <= _BUDGET_BYTES or width >= D:
        return None, D
    rows = _KEPT_ENTRIES // D if D <= _KEPT_ORDER else min(_KEPT_ENTRIES // D, _KEPT_ORDER)
    return width, min(max(rows // k, width), D)


def _moved_like(part: Array | None, like: Array) -> Array | None:
    return part if part is None or sparse.issparse(part) else asarray_like(part, like)


def _add(left: Array | None, right: Array | None) -> Array | None:
    if left is None or right is None:
        return right if left is None else left
    return asarray_like(left, right) + right


def _join(left: Array | None, right: Array | None) -> Array | None:
    parts = [part for part in (left, right) if part is not None]
    return stacked(parts) if parts else None


def _add_product(
    sketch: Array, total: Array | None, left: Array, X: Array, members: np.ndarray
) -> None:
    """Add leftᵀ X[members] to `sketch`, and those rows to `total`."""
    xp = namespace(X)
    left = xp.concatenate([left, xp.ones((len(left), 1), left.dtype)], axis=1)

    def add(product: Array, columns: slice) -> None:
        sketch[:, columns] += product[:-1]
        if total is not None:
            total[columns] += product[-1]

    if sparse.issparse(X):
        add((X[members].astype(left.dtype, copy=False).T @ left).T, slice(None))
        return
    for chunk in spans(len(members), TILE_ROWS):
        rows, weights = members[chunk], left[chunk].T
        # BLAS reads consecutive rows where they lie. Others are gathered a tile at a time.
        consecutive = X.flags.c_contiguous and rows[-1] - rows[0] < len(rows)
        indices = slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else xp.asarray(rows)
        copied = 0 if consecutive and X.dtype == left.dtype else len(rows)
        for columns in column_tiles(X, copied + 2 * len(sketch)):
            add(weights @ X[indices, columns].astype(left.dtype, copy=False), columns)
