"""A sparse graph from the rows' self-expression.

With S = ZᵀZ/n, the coding rate's gradient is a multiple of Z(S + ρI)⁻¹, and that times Zᵀ holds the
weights with which ridge regression writes each row as a sum of rows. Along principal axes S is
diagonal, so the weights, scaled to a unit diagonal, are the cosines between rows of Z/√(S + ρ).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._clustering.sample import Coordinates
from ctrlfast._data.rows import spans
from ctrlfast._stats.eigen import unit_rows

_COSINES_AT_ONCE = 2**19
_LEAST_ROWS_AT_ONCE = 256
# What the weakest neighbour keeps, so that ties give equal weights.
_LEAST_WEIGHT = 1e-6


class Neighbours(NamedTuple):
    """For each row, the rows that express it, strongest first, and their cosines."""

    indices: np.ndarray
    cosines: np.ndarray

    def affinity(self, count: int) -> sparse.csr_array:
        """Each row's first `count`, weighted by their lead over the next, and symmetrised."""
        n, strengths = len(self.indices), abs(self.cosines).astype(np.float64)
        count = min(count, strengths.shape[1])
        following = strengths[:, count : count + 1].sum(axis=1, keepdims=True)
        weights = strengths[:, :count] - following + _LEAST_WEIGHT
        weights /= 2 * weights.sum(axis=1, keepdims=True)
        entries = weights.ravel(), self.indices[:, :count].ravel(), np.arange(n + 1) * count
        half = sparse.csr_array(entries, shape=(n, n))
        return half + half.T


def neighbours(Z: Coordinates, ridge: float, count: int, *, signed: bool) -> Neighbours:
    """Enough for affinities of up to `count`. Unless `signed`, x and -x are alike."""
    n = len(Z.rows)
    count = min(count + 1, n - 1)
    rows = unit_rows(Z.rows / np.sqrt(Z.variances + ridge)).astype(np.float32)
    found = Neighbours(np.empty((n, count), np.int32), np.empty((n, count), np.float32))
    for span in spans(n, max(_LEAST_ROWS_AT_ONCE, _COSINES_AT_ONCE // n)):
        cosines = rows[span] @ rows.T
        strengths = cosines if signed else abs(cosines)
        np.fill_diagonal(strengths[:, span], -2)
        best = np.argpartition(strengths, n - count, axis=1)[:, n - count :]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(strengths, best, 1)), 1)
        found.indices[span] = best
        found.cosines[span] = np.take_along_axis(cosines, best, 1)
    if signed:
        np.maximum(found.cosines, 0, out=found.cosines)
    return found
