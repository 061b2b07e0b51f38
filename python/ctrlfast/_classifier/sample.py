"""Validation rows, picked by a hash of their content so that order and chunks do not matter."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._data.rows import row_blocks, spans, take_rows
from ctrlfast._data.validation import beside

MAX_ROWS = 1024
_MAX_ENTRIES = 2**22
# A row past `_WIDE` is hashed on `_PROBED` columns, unless fewer than `_VARIED` of those differ.
_WIDE, _PROBED, _VARIED = 1024, 256, 32
_CACHED_ENTRIES = 2**14


@dataclass(frozen=True)
class Sample:
    """The rows with the least hashes so far, on the host. The fields are saved."""

    rows: Array  # (m, D) dense or CSR
    labels: np.ndarray  # (m,) class indices
    keys: np.ndarray  # (m,) the hashes

    @classmethod
    def empty(cls, n_features: int) -> Self:
        return cls(np.zeros((0, n_features), np.float32), np.zeros(0, int), np.zeros(0, np.uint64))

    def offered(self, X: Array, labels: np.ndarray, keys: np.ndarray | None = None) -> "Sample":
        """This sample, with the rows of X that belong in it. A label of -1 keeps a row out."""
        pool = np.flatnonzero(labels >= 0)
        keys = np.append(self.keys, (row_keys(X) if keys is None else keys)[pool])
        labels = np.append(self.labels, labels[pool])
        size, order = capacity(X.shape[1]), np.arange(len(keys))
        if len(keys) > size:
            order = np.flatnonzero(keys <= np.partition(keys, size)[size])
            order = np.sort(order[np.lexsort((labels[order], keys[order]))[:size]])
        old, new = np.split(order, [np.searchsorted(order, len(self.keys))])
        if not len(new):
            return self
        rows = X[pool[new - len(self.keys)]]
        rows = rows if sparse.issparse(rows) else to_host(rows)
        return Sample(
            stacked([self.rows[old], rows]) if len(old) else rows, labels[order], keys[order]
        )


def capacity(n_features: int) -> int:
    """How many rows are kept: at most 32 MiB of float64."""
    return min(MAX_ROWS, _MAX_ENTRIES // n_features)


def stacked(parts: list[Array]) -> Array:
    """Blocks of rows as one, beside the last. It is sparse only if they all are."""
    if len(parts) == 1:
        return parts[0]
    if all(map(sparse.issparse, parts)):
        return sparse.vstack(parts, format="csr")
    parts = [take_rows(part, slice(None)) for part in parts]
    return namespace(parts[-1]).concatenate([beside(part, parts[-1]) for part in parts])


def row_keys(X: Array, whole: bool = False) -> np.ndarray:
    """A hash of each row's values, whatever their type and layout. Saved streams depend on it.

    Unless `whole`, wide rows that agree in many columns may share one.
    """
    n, D = X.shape
    if whole or D <= _WIDE:
        keys = _hash(X)
    else:
        keys = np.empty(n, np.uint64)
        for span in row_blocks(n, 4 * _PROBED):
            probed = to_host(take_rows(X[span, :: -(-D // _PROBED)], slice(None)))
            keys[span] = _hash(probed)
            changes = (probed[:, 1:] != probed[:, :-1]).sum(axis=1)
            flat = span.start + np.flatnonzero(changes < _VARIED)
            for part in [slice(None)] if sparse.issparse(X) else row_blocks(len(flat), 4 * D):
                keys[flat[part]] = _hash(X[flat[part]])
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(multiplier)
    return keys


def _hash(rows: Any) -> np.ndarray:
    """Σ weight(column)·bits(entry), modulo 2⁶⁴. Zeros add nothing."""
    weights = _weights(rows.shape[1])
    if not sparse.issparse(rows):
        keys = np.empty(len(rows), np.uint64)
        for block in row_blocks(*rows.shape):
            on_host, out = to_host(rows[block]), keys[block]
            for span in spans(len(out), max(1, _CACHED_ENTRIES // len(weights))):
                out[span] = np.einsum("ij,j->i", _bits(on_host[span]), weights)
        return keys
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    running = np.zeros(rows.nnz + 1, np.uint64)
    np.cumsum(_bits(rows.data[: rows.nnz]) * weights[rows.indices[: rows.nnz]], out=running[1:])
    return np.diff(running[rows.indptr])


@lru_cache(2)
def _weights(n_columns: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(n_columns) | np.uint64(1)


def _bits(values: np.ndarray) -> np.ndarray:
    # Adding 0 turns -0 into 0. Whole numbers differ only in their high bits, so fold those down.
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
    bits ^= bits >> np.uint64(32)
    return bits
