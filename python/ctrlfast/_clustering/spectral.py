"""The least eigenpairs of a graph's normalised Laplacian, and the clusters that they show."""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from sklearn.cluster import KMeans

from ctrlfast._clustering.sample import unit_rows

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


class Spectrum(NamedTuple):
    """Eigenvalues of I - D^-½ A D^-½, least first, and their eigenvectors as columns."""

    values: np.ndarray
    vectors: np.ndarray

    def gap(self, k: int) -> float:
        """How far eigenvalue k + 1 stands above the mean of the first k, relative to that mean."""
        if k >= len(self.values):
            return 0.0
        mean = self.values[:k].mean()
        return float((self.values[k] - mean) / (mean + _GAP_FLOOR))

    def likely_counts(self, most: int) -> list[int]:
        """The numbers of clusters, from 2 to `most`, after which the eigenvalues jump furthest."""
        before, after = self.values[1:-1][: most - 1], self.values[2:][: most - 1]
        if not len(before):
            return [1]
        jumps = after / (before + _GAP_FLOOR), after / (before + 30 * _GAP_FLOOR)
        return sorted({int(jump.argmax()) + 2 for jump in jumps})


def least_eigenpairs(affinity: sparse.csr_array, count: int, rng: np.random.Generator) -> Spectrum:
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
        return Spectrum(np.maximum(values[:count], 0), vectors[:, :count])

    block = rng.standard_normal((n, width))
    values = np.full(width, 0.5)
    for _ in range(_MOST_ROUNDS):
        block = linalg.qr(_filter(walk, block, values[-1]), mode="economic", check_finite=False)[0]
        before, (values, rotation) = values, np.linalg.eigh(block.T @ (block - walk @ block))
        block = block @ rotation
        if (abs(before - values) <= _TOLERANCE * values + _GAP_FLOOR / 100)[:count].all():
            break
    return Spectrum(np.maximum(values[:count], 0), block[:, :count])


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


def cuts(spectrum: Spectrum, k: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Two partitions into k clusters, each by k-means on the directions of embedded rows.

    The first takes k eigenvectors, and starts from the rows that a pivoted QR picks (Damle, Minden
    and Ying, 2019), which finds small clusters. The second takes 2k, scaled as for commute times:
    where the gap is narrow, the later ones still tell clusters apart.
    """
    if k in (1, len(spectrum.vectors)):
        return [np.arange(len(spectrum.vectors)) % k]
    values, vectors = spectrum.values[: 2 * k], spectrum.vectors[:, : 2 * k]
    pivots = linalg.qr(vectors[:, :k].T, mode="r", pivoting=True, check_finite=False)[1][:k]
    points = unit_rows(vectors[:, :k])
    commuting = unit_rows(vectors / np.sqrt(values + values[:k].mean() / 2 + _ROUNDING))
    restarted = KMeans(k, n_init=_RESTARTS, random_state=rng.integers(2**31))
    return [KMeans(k, init=points[pivots]).fit_predict(points), restarted.fit_predict(commuting)]
