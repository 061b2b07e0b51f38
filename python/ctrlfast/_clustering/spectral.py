"""The least eigenpairs of a graph's normalised Laplacian, and the clusters that they show."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from ctrlfast._stats.eigen import unit_rows

_DENSE_ROWS = 200
_SPARE_VECTORS = 8
_MOST_ROUNDS = 12
_MOST_DEGREE = 60
# The filter runs in float32, so it may favour one direction over another by this much at most.
_MOST_GAIN = 1e4
_TOLERANCE = 0.02
_RESTARTS = 4
_ROUNDING = 1e-6
# A graph in pieces has eigenvalues of 0. This keeps its gap from outweighing all else.
_GAP_FLOOR = 1e-3


class Eigenpairs(NamedTuple):
    """Eigenvalues of I - D^-½ A D^-½, least first, and their eigenvectors as columns."""

    values: np.ndarray
    vectors: np.ndarray

    def gap(self, k: int) -> float:
        """How far eigenvalue k + 1 stands above the mean of the first k, relative to that mean."""
        if k >= len(self.values):
            return 0.0
        mean = self.values[:k].mean()
        return float((self.values[k] - mean) / (mean + _GAP_FLOOR))

    def jumps(self) -> np.ndarray:
        """Entry k: how far eigenvalue k + 1 stands above eigenvalue k, relative to that."""
        return np.append(0, np.diff(self.values) / (self.values[:-1] + 3 * _GAP_FLOOR))


def least_eigenpairs(affinity: sparse.csr_array, count: int, seed: int) -> Eigenpairs:
    """The first `count` eigenpairs, by subspace iteration with a Chebyshev filter.

    A graph in pieces has a repeated eigenvalue. A block of vectors finds every copy of it, where
    Lanczos iteration would miss some.
    """
    n = affinity.shape[0]
    scale = sparse.diags_array(np.maximum(affinity.sum(axis=1), 1e-300) ** -0.5)
    walk = (scale @ affinity @ scale).tocsr()
    width = count + max(_SPARE_VECTORS, count // 3)
    if n <= max(_DENSE_ROWS, 5 * width):
        values, vectors = np.linalg.eigh(np.eye(n) - walk.toarray())
        return Eigenpairs(np.maximum(values[:count], 0), vectors[:, :count])

    block = np.random.default_rng(seed).standard_normal((n, width))
    values = np.full(width, 0.5)
    for _ in range(_MOST_ROUNDS):
        block = linalg.qr(_filter(walk, block, values[-1]), mode="economic", check_finite=False)[0]
        before, (values, rotation) = values, np.linalg.eigh(block.T @ (block - walk @ block))
        block = block @ rotation
        if (abs(before - values) <= _TOLERANCE * values + _GAP_FLOOR / 100)[:count].all():
            break
    return Eigenpairs(np.maximum(values[:count], 0), block[:, :count])


def _filter(walk: sparse.csr_array, block: np.ndarray, edge: float) -> np.ndarray:
    """Damp the part of `block` whose Laplacian eigenvalues lie between `edge` and 2."""
    edge = min(max(edge, 1e-4), 1.5)
    shift = sparse.eye_array(walk.shape[0]) * (edge / 2)
    radius = 1 - edge / 2
    twice = ((walk + shift) * (2 / radius)).astype(np.float32)
    degree = math.acosh(_MOST_GAIN) / math.acosh((1 + edge / 2) / radius)
    previous = block.astype(np.float32)
    current = twice @ previous / 2
    for _ in range(min(int(degree), _MOST_DEGREE) - 1):
        following = twice @ current
        following -= previous
        previous, current = current, following
    return current.astype(np.float64)


def cut(spectrum: Eigenpairs, k: int) -> np.ndarray:
    """k-means on the rows' directions among k eigenvectors.

    It starts from the rows that a pivoted QR picks (Damle, Minden and Ying, 2019), which finds
    small clusters.
    """
    vectors = spectrum.vectors[:, :k]
    pivots = linalg.qr(vectors.T, mode="r", pivoting=True, check_finite=False)[1][:k]
    points = unit_rows(vectors)
    return k_means(KMeans(k, init=points[pivots], random_state=0), points)


def commute_cut(spectrum: Eigenpairs, k: int, seed: int) -> np.ndarray:
    """k-means among 2k eigenvectors, scaled as for commute times.

    Where the gap is narrow, the later ones still tell clusters apart.
    """
    values, vectors = spectrum.values[: 2 * k], spectrum.vectors[:, : 2 * k]
    points = unit_rows(vectors / np.sqrt(values + values[:k].mean() / 2 + _ROUNDING))
    return k_means(KMeans(k, n_init=_RESTARTS, random_state=seed), points)


def k_means(model: KMeans, points: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Labels from 0 up with none missing. They may be too few, and then lose to others."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return np.unique_inverse(model.fit_predict(points, sample_weight=weights)).inverse_indices
