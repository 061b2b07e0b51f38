"""Dask arrays. Blocks stay on the workers: only `Moments` and the set of labels reach the client.

Every task is a pure function of its block, so the scheduler may repeat it after losing a worker.
This module imports Dask, and so is itself imported only once a Dask array has come.
"""

import functools
import operator
from typing import Any

import dask.array
import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._data.kinds import dask_array, is_dask
from ctrlfast._data.rows import whole_rows
from ctrlfast._data.validation import check_matrix, comparable_labels, host_labels
from ctrlfast._exact.moments import Moments

_FAN_IN = 4


def align(X: Any, y: Any) -> tuple[Any, Any]:
    """X in blocks of whole rows, and y as a Dask array with the same blocks."""
    X = whole_rows(X)
    y = dask_array(y) if is_dask(y) else dask.array.from_array(host_labels(y), chunks=-1)
    if np.isnan(X.shape[0] + y.shape[0]):
        X, y = X.copy().compute_chunk_sizes(), y.copy().compute_chunk_sizes()
    if X.shape[0] != y.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows but y has {y.shape[0]} labels")
    return X, y.rechunk((X.chunks[0], *[-1] * (y.ndim - 1)))


def distinct_labels(y: Any) -> np.ndarray:
    found = dask.compute(*map(dask.delayed(_distinct), y.to_delayed().ravel()))
    return np.unique(np.concatenate(comparable_labels(*found)))


def sum_moments(empty: Moments, X: Any, y: Any, classes: np.ndarray | None) -> Moments:
    """The sums over all blocks. X and y come from `align`; with no y there is one class."""
    blocks = whole_rows(X).to_delayed().ravel()
    labels = [None] * len(blocks) if y is None else y.to_delayed().ravel()
    summed = dask.delayed(functools.partial(_sum_block, empty, classes))
    parts = list(map(summed, blocks, labels))
    while len(parts) > 1:
        groups = (parts[start : start + _FAN_IN] for start in range(0, len(parts), _FAN_IN))
        parts = [dask.delayed(functools.reduce)(operator.add, group) for group in groups]
    return parts[0].compute()


def _distinct(labels: Array) -> np.ndarray:
    return np.unique(host_labels(labels) if len(labels) else labels)


def _sum_block(empty: Moments, classes: np.ndarray | None, block: Array, labels: Array) -> Moments:
    if block.shape[0] == 0:
        return empty
    if classes is None:
        indices = np.zeros(block.shape[0], np.intp)
    else:
        known, found = comparable_labels(classes, host_labels(labels))
        indices = np.searchsorted(known, found)
    return empty.add_rows(check_matrix(block, large=True), indices)
