"""A sample of distinct rows for validation, with how often each one came.

A hash of a row's direction decides whether it is kept. So the sample depends neither on the order
and the chunks in which rows came, nor on their units.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, to_host
from ctrlfast._data.rows import as_dense, row_blocks, spans, stacked

MAX_ROWS = 1024
_MAX_ENTRIES = 2**22
# A row past `_WIDE` is hashed on `_PROBED` columns, unless fewer than `_VARIED` of those differ.
_WIDE, _PROBED, _VARIED = 1024, 256, 32
_CACHED_ENTRIES = 2**15


@dataclass(frozen=True)
class ValidationSample:
    """Distinct pairs of a row and a label, on the host. The fields are saved."""

    rows: Array  # (m, D) dense or CSR
    labels: np.ndarray  # (m,) class indices
    keys: np.ndarray  # (m,) hashes of the directions. The rows with the least are kept
    hashes: np.ndarray  # (m,) hashes that tell different rows apart
    counts: np.ndarray  # (m,) how often each pair came

    @classmethod
    def empty(cls, n_features: int) -> Self:
        integers, hashes = np.zeros(0, int), np.zeros(0, np.uint64)
        return cls(np.zeros((0, n_features), np.float32), integers, hashes, hashes, integers)

    def offered(
        self, X: Array, labels: np.ndarray, counts: Any = 1, keys: np.ndarray | None = None
    ) -> "ValidationSample":
        """This sample, with the rows of X that belong in it. A label of -1 keeps a row out."""
        keys, size = _row_keys(X) if keys is None else keys, capacity(X.shape[1])
        last = np.unique(np.append(self.keys, keys[labels >= 0]))[:size].max(initial=0)
        pool = np.flatnonzero((labels >= 0) & (keys <= last))
        if not len(pool):
            return self
        counts = np.append(self.counts, np.broadcast_to(counts, len(keys))[pool])
        keys, labels = np.append(self.keys, keys[pool]), np.append(self.labels, labels[pool])
        blocks = (X[pool[span]] for span in row_blocks(len(pool), X.shape[1]))
        hashes = np.concatenate([self.hashes, *(_mixed(np.add(*_hash(block))) for block in blocks)])

        kept, counts = _least_distinct(keys, hashes, labels, counts, size)
        old = kept[kept < len(self.keys)]
        rows = X[pool[kept[len(old) :] - len(self.keys)]]
        rows = rows if sparse.issparse(rows) else to_host(rows)
        rows = stacked([self.rows[old], rows]) if len(old) else rows
        return ValidationSample(rows, labels[kept], keys[kept], hashes[kept], counts)


def _least_distinct(
    keys: np.ndarray, hashes: np.ndarray, labels: np.ndarray, counts: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted positions of `size` distinct entries with the least keys, and their counts.

    Multiples of a row share its key. Those past a quarter of the sample wait for all other rows.
    """
    order = np.lexsort((labels, hashes, keys))
    changes = [np.append(True, np.diff(column[order]) != 0) for column in (keys, hashes, labels)]
    starts = np.flatnonzero(np.any(changes, axis=0))
    ordered = keys[order[starts]]
    place_in_key = np.arange(len(starts)) - np.searchsorted(ordered, ordered)
    best = np.argsort(4 * place_in_key // max(size, 1), kind="stable")[:size]
    best = best[np.argsort(order[starts[best]])]
    return order[starts[best]], np.add.reduceat(counts[order], starts)[best]


def capacity(n_features: int) -> int:
    """How many rows are kept: at most 32 MiB of float64."""
    return min(MAX_ROWS, _MAX_ENTRIES // n_features)


def _row_keys(X: Array) -> np.ndarray:
    """A hash of each row's direction, whatever its type and layout. That of a zero row is 0."""
    n, D = X.shape
    if D <= _WIDE:
        keys = _hash(X)[0]
    else:
        keys = np.empty(n, np.uint64)
        for span in row_blocks(n, 4 * _PROBED):
            probed = to_host(as_dense(X[span, :: -(-D // _PROBED)]))
            keys[span] = _hash(probed)[0]
            changes = (probed[:, 1:] != probed[:, :-1]).sum(axis=1)
            flat = span.start + np.flatnonzero(changes < _VARIED)
            for part in [slice(None)] if sparse.issparse(X) else row_blocks(len(flat), 4 * D):
                keys[flat[part]] = _hash(X[flat[part]])[0]
    return _mixed(keys)


def _mixed(keys: np.ndarray) -> np.ndarray:
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(multiplier)
    return keys


def _hash(rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """Σ weight(column)·bits(entry / peak) modulo 2⁶⁴, and the bits of the peak, max |entry|."""
    weights = _weights(rows.shape[1])
    if sparse.issparse(rows):
        rows = sparse.csr_array(rows, dtype=np.float64, copy=True)
        rows.sum_duplicates()
        peaks = abs(rows).max(axis=1).toarray()
        bits = _bits(rows.data, np.repeat(peaks, np.diff(rows.indptr)))
        running = np.append(np.uint64(0), np.cumsum(bits * weights[rows.indices]))
        return np.diff(running[rows.indptr]), peaks.view(np.uint64)
    keys, peaks = np.empty(len(rows), np.uint64), np.empty(len(rows))
    for block in row_blocks(*rows.shape):
        on_host, out, sizes = to_host(rows[block]), keys[block], peaks[block]
        for span in spans(len(out), max(1, _CACHED_ENTRIES // len(weights))):
            values = on_host[span].astype(np.float64, copy=False)
            sizes[span] = abs(values).max(axis=1)
            out[span] = np.einsum("ij,j->i", _bits(values, sizes[span, None]), weights)
    return keys, peaks.view(np.uint64)


@lru_cache(2)
def _weights(n_columns: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(n_columns) | np.uint64(1)


def _bits(values: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    # Rounding to float32 hides the errors of a change of units, and adding 0 turns -0 into 0.
    ratios = (values / np.where(peaks > 0, peaks, 1)).astype(np.float32) + 0
    return ratios.view(np.uint32).astype(np.uint64)
