"""A density for unit rows: per cluster a mean, a few principal directions, and even noise.

Each cluster is a Student t, because scaling a row to length 1 scales its noise too: short rows lie
further from their subspace than any Gaussian would allow.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace
from ctrlfast._clustering import shape
from ctrlfast._clustering.sample import Coordinates, row_entries, unit_rows
from ctrlfast._data.rows import spans, stack_rows
from ctrlfast._data.validation import beside

_DEGREES = 4
_SPECTRUM_KEPT = 128
_MOST_RANK_WITHOUT_EDGE = 48
_THINNEST = 1e-4
_ENTRIES_AT_ONCE = 2**19
_LEAST_ROWS_AT_ONCE = 64


class Mixture(NamedTuple):
    """Cluster j owns `ranks[j]` rows of `components` and of `variances`, in turn."""

    weights: np.ndarray
    means: np.ndarray
    ranks: np.ndarray
    components: np.ndarray
    variances: np.ndarray
    noise_variances: np.ndarray
    spectra: np.ndarray

    def select(self, order: np.ndarray) -> "Mixture":
        """The clusters in `order`."""
        owned = np.split(np.arange(len(self.variances)), np.cumsum(self.ranks)[:-1])
        rows = np.concatenate([owned[j] for j in order])
        return Mixture(
            self.weights[order] / self.weights[order].sum(),
            self.means[order],
            self.ranks[order],
            self.components[rows],
            self.variances[rows],
            self.noise_variances[order],
            self.spectra[order],
        )


def fit(rows: Any, Z: Coordinates, labels: np.ndarray, rank: int | None) -> Mixture:
    """Fit to unit `rows`, whose principal coordinates are Z. The label -1 is left out."""
    width, spanned = rows.shape[1], Z.rows.shape[1]
    parts = []
    for j, weight in enumerate(np.bincount(labels[labels >= 0]) / (labels >= 0).sum()):
        members, variances, left, edge = shape.describe(Z, np.flatnonzero(labels == j))
        above = int(np.clip((variances > Z.noise).sum(), 1, _MOST_RANK_WITHOUT_EDGE))
        kept, count = min(rank or edge or above, len(variances)), len(members)
        # The same sums of the rows themselves give the directions among the features.
        sums = np.column_stack([np.full(count, 1 / count), left[:, :kept]]).astype(np.float32)
        mean, *directions = (sums.T @ rows[members]).astype(np.float64)
        components = np.linalg.qr(np.transpose(directions))[0].T
        beyond = variances[kept:].sum() + max(1 - (Z.rows[members] ** 2).sum() / count, 0)
        # Only a subspace with a clear edge is trusted to be thinner than the noise of all rows.
        floor = Z.noise * spanned / width * (_THINNEST if edge else 1)
        level = max(beyond / max(width - kept, 1), floor)
        spectrum = np.pad(variances, (0, spanned))[: min(_SPECTRUM_KEPT, width, spanned + 1)] ** 0.5
        along = np.maximum(variances[:kept], level)
        parts.append((weight, mean, kept, components, along, level, spectrum))
    weights, means, ranks, bases, alongs, levels, spectra = zip(*parts, strict=True)
    return Mixture(
        *map(np.array, (weights, means, ranks)),
        *map(np.concatenate, (bases, alongs)),
        *map(np.array, (levels, spectra)),
    )


class Scorer:
    """A mixture's terms that do not depend on the row, beside the rows that it is to score."""

    def __init__(self, mixture: Mixture, like: Array) -> None:
        weights, means, ranks, components, variances, levels, _ = mixture
        owners, width = np.repeat(np.arange(len(ranks)), ranks), means.shape[1]
        members = owners[:, None] == np.arange(len(ranks))
        volumes = np.log(variances) @ members + (width - ranks) * np.log(levels)
        self.power = (_DEGREES + width) / 2
        scale = math.lgamma(self.power) - math.lgamma(_DEGREES / 2)
        scale -= width / 2 * math.log(_DEGREES * math.pi)
        terms = (
            np.ascontiguousarray(np.concatenate([components, means]).T),
            np.array([row @ means[j] for row, j in zip(components, owners, strict=True)]),
            members * (1 - levels[owners] / variances)[:, None],
            1 + np.einsum("ij,ij->i", means, means),
            _DEGREES * levels,
            np.log(weights) + scale - volumes / 2,
        )
        self.terms = [beside(term, like) for term in terms]

    def log_densities(self, X: Array) -> Array:
        """(n, k): the logarithm of each cluster's weight times its density. -inf for a zero row."""
        axes, centres, shares, lengths, spreads, constants = self.terms
        rows: Any = unit_rows(X)
        xp, products = namespace(axes), rows @ axes
        along = products[:, : len(centres)] - centres
        along *= along
        # The Mahalanobis distance, squared and times the noise variance.
        distances = lengths - 2 * products[:, len(centres) :] - along @ shares
        densities = constants - self.power * xp.log1p(xp.maximum(distances, 0) / spreads)
        empty = np.diff(rows.indptr) == 0 if sparse.issparse(rows) else ~rows.any(axis=1)
        densities[empty] = -np.inf
        return densities


def _map(X: Array, mixture: Mixture, reduce: Any) -> Array:
    if X.shape[0] == 0:
        return reduce(beside(np.zeros((0, 1)), X))
    scorer = Scorer(mixture, X)
    width = len(mixture.variances) + row_entries(X)
    blocks = spans(X.shape[0], max(_LEAST_ROWS_AT_ONCE, _ENTRIES_AT_ONCE // width))
    return stack_rows((reduce(scorer.log_densities(X[rows])) for rows in blocks), X.shape[0])


def assign(X: Array, mixture: Mixture) -> Array:
    """Each row's likeliest cluster, or -1 for a zero row."""

    def likeliest(densities: Array) -> Array:
        return namespace(densities).where(densities[:, 0] > -np.inf, densities.argmax(axis=1), -1)

    return _map(X, mixture, likeliest)


def score(X: Array, mixture: Mixture) -> Array:
    """Each row's log-density."""

    def total(densities: Array) -> Array:
        xp, largest = namespace(densities), densities.max(axis=1)
        shifted = densities - xp.where(largest > -np.inf, largest, 0)[:, None]
        return largest + xp.log(xp.maximum(xp.exp(shifted).sum(axis=1), 1))

    return _map(X, mixture, total)
