"""The two rules that score a code against each class. Their fields are saved.

Both also score points that they were fitted on as if those had been left out. Leaving out the
copies of one point changes every matrix by rank one, so Sherman and Morrison's formula does it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace, on_device
from ctrlfast._classifier.statistics import ZERO, Statistics, principal_rows, squares
from ctrlfast._validation import beside

# What is left of a determinant when a point that alone had some direction is left out.
_LEAST_REMAINDER = 1e-10


@dataclass(frozen=True)
class Subspaces:
    """The class with the least zᵀ(I + αS_j)⁻¹z, for second moments S_j."""

    weights: np.ndarray  # (R, d) by Woodbury's identity that is ‖z‖² - ‖weights_j z‖²
    ranks: np.ndarray  # (k,) each class's number of those rows

    @classmethod
    def of(cls, factors: Sequence[np.ndarray], alpha: float) -> Self:
        """From rows L_j, orthogonal or zero, with L_jᵀL_j = S_j."""
        rows = np.concatenate(factors, dtype=np.float64)
        owners = np.repeat(np.arange(len(factors)), list(map(len, factors)))
        variances = squares(rows)
        real = variances > 0
        weights = rows[real] / np.sqrt(variances[real, None] + 1 / alpha)
        return cls(weights, np.bincount(owners[real], minlength=len(factors)))

    @property
    def width(self) -> int:
        """The numbers that scoring one code takes."""
        return len(self.weights) + len(self.ranks)

    def scores(self, Z: Array) -> Array:
        """(k, n) the share of each code's energy that each class describes."""
        xp = namespace(Z)
        peaks = xp.abs(Z).max(axis=1, keepdims=True)
        Z = Z / xp.where(peaks > 0, peaks, 1.0)
        shares = class_sums((beside(self.weights, Z) @ Z.T) ** 2, self.ranks)
        shares /= xp.maximum((Z**2).sum(axis=1), 1.0)
        # Classes with equal moments tie, whatever the rounding.
        best = shares.max(axis=0)
        return xp.where(shares >= (1 - 1e-12) * best, best, shares)

    def left_out(self, Z: np.ndarray, labels: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """`scores`, where each point's class has lost `losses` times its zzᵀ from αS."""
        scores, own = self.scores(Z), (labels, np.arange(len(labels)))
        costs = 1 - scores[own]
        remainders = np.maximum(1 - losses * squares(Z) * costs, _LEAST_REMAINDER)
        scores[own] = np.maximum(1 - costs / remainders, 0)
        return scores


@dataclass(frozen=True)
class Gaussians:
    """Class j has its mean, and the covariance β_j(W + λI) + (1 - β_j)C_j.

    W is the pooled covariance, and C_j the class's own. A score is minus a coding length. Classes
    with covariances of their own get Student's tails, or the widest would take every odd point.
    """

    centre: np.ndarray  # (d,)
    whiten: np.ndarray  # (p, d) makes W + λI the identity. All below is in its coordinates
    means: np.ndarray  # (k, p)
    axes: np.ndarray  # (R, p) each class's scatter, as orthogonal rows
    ranks: np.ndarray  # (k,) each class's number of those
    counts: np.ndarray  # (k,)
    pooling: float = 1.0  # β of a class of the mean size. Smaller classes lean more on W
    typical: float = 1.0  # the squared distance of a new point from its class's true mean
    error: float = 0.0  # the same before encoding. Over a count, it is the squared error of a mean

    @classmethod
    def at_ridges(
        cls, statistics: Statistics, ridges: Sequence[float], own: bool
    ) -> Iterator[Self]:
        """The rule for each λ, from one decomposition of W. Only `own` allows a pooling below 1."""
        values, vectors = np.linalg.eigh(statistics.within())
        counts, centre = statistics.counts, statistics.means.mean(axis=0)
        means = (statistics.means - centre) @ vectors
        turned = [L @ vectors for L in statistics.scatters] if own else []
        for ridge in ridges:
            scales = (np.maximum(values, ZERO * values[-1]) + ridge) ** -0.5
            axes = [principal_rows(L * scales) for L in turned]
            ranks = np.array(list(map(len, axes))) if own else np.zeros_like(counts)
            stacked = np.concatenate([means[:0], *axes])
            yield cls(centre, (vectors * scales).T, means * scales, stacked, ranks, counts)

    @property
    def width(self) -> int:
        """The numbers that scoring one code takes."""
        return len(self.axes) + len(self.means) + len(self.whiten)

    def scores(self, Z: Array) -> Array:
        """(k, n) log-densities, up to a constant."""
        _, distances, along = self._offsets(Z)
        odds, weights, volumes = self._shapes(self.pooling)
        if self.pooling < 1:
            distances -= class_sums(along**2, self.ranks, weights)
        return self._density(distances, volumes, self.counts[:, None], odds)

    def left_out(
        self, Z: np.ndarray, labels: np.ndarray, copies: np.ndarray, poolings: Sequence[float]
    ) -> Iterator[tuple[Self, np.ndarray]]:
        """For each pooling, the rule with `typical` set, and `scores` less `copies` of each point.

        Volumes stay as they are: a class of few points would gain by the direction that it lost.
        """
        own, n = (labels, np.arange(len(labels))), self.counts[labels]
        counts = np.repeat(self.counts[:, None], len(labels), axis=1)
        counts[own] -= copies
        # With u = z - mean_j and v = z - own mean, a scatter loses `lost` times vvᵀ.
        U, uu, u_along = self._offsets(Z)
        V, lost = U - self.means[labels], copies * n / (n - copies)
        uv, vv, v_along = (
            np.einsum("ij,ij->i", U, V) - self.means @ V.T,
            squares(V),
            self.axes @ V.T,
        )
        uu[own] = vv
        products = u_along * u_along, u_along * v_along, v_along * v_along
        for pooling in poolings:
            odds, weights, volumes = self._shapes(pooling)
            forms = [uu, uv, vv]
            if pooling < 1:
                pairs = zip(forms, products, strict=True)
                forms = [form - class_sums(along, self.ranks, weights) for form, along in pairs]
            steps = np.tile(lost / max(self.counts.sum() - len(self.counts), 1), (len(uu), 1))
            steps[own] += lost * odds
            remainders = np.maximum(1 - steps * forms[2], _LEAST_REMAINDER)
            distances = forms[0] + steps * forms[1] ** 2 / remainders
            distances[own] *= (n / (n - copies)) ** 2
            usual = distances[own] * (1 + odds * (n - 1)) / (1 + 1 / counts[own])
            typical = max(float(np.median(usual)), _LEAST_REMAINDER)
            rule = replace(self, pooling=pooling, typical=typical, error=typical)
            yield rule, rule._density(distances, volumes, counts, odds)

    def _offsets(self, Z: Array) -> tuple[Array, Array, Array]:
        """The whitened points, their squared distances (k, n), and offsets along axes (R, n)."""
        centre, whiten, means, axes = (
            beside(array, Z) for array in (self.centre, self.whiten, self.means, self.axes)
        )
        U = (Z - centre) @ whiten.T
        distances = (U**2).sum(axis=1) - 2 * means @ U.T + (means**2).sum(axis=1, keepdims=True)
        origins = np.einsum("ij,ij->i", self.axes, np.repeat(self.means, self.ranks, axis=0))
        return U, distances, axes @ U.T - beside(origins[:, None], Z)

    def _shapes(self, pooling: float) -> tuple[float, np.ndarray, np.ndarray]:
        """ω, the axes' weights in the inverse of I + ω·scatter, and its log-determinants."""
        odds = (1 / pooling - 1) / max(self.counts.mean() - 1, 1)
        gains = odds * squares(self.axes)
        owners = np.repeat(np.arange(len(self.ranks)), self.ranks)
        return odds, odds / (1 + gains), np.bincount(owners, np.log1p(gains), len(self.ranks))

    def _density(
        self, distances: Array, volumes: np.ndarray, counts: np.ndarray, odds: float
    ) -> Array:
        xp, p = namespace(distances), len(self.whiten)
        sizes = 1 + odds * (self.counts[:, None] - 1)
        # The error of a mean puts every point further from it, most of all in a small class.
        lengths = distances * beside(sizes, distances) - beside(self.error / counts, distances)
        if odds:
            freedom = p / 2 + 2
            lengths = (freedom + p) * xp.log(freedom + xp.maximum(lengths * (p / self.typical), 0))
        return -(lengths + beside(volumes[:, None] - p * np.log(sizes), distances)) / 2


def class_sums(values: Array, ranks: np.ndarray, weights: np.ndarray | None = None) -> Array:
    """(k, n) weighted sums of the rows of `values`, of which class j has the next `ranks[j]`."""
    ends = np.append(0, np.cumsum(ranks))
    weights = np.ones(ends[-1]) if weights is None else weights
    if not on_device(values) and len(ranks) > 16:
        return (
            sparse.csr_array((weights, np.arange(ends[-1]), ends), (len(ranks), ends[-1])) @ values
        )
    weights, edges = beside(weights, values), ends.tolist()
    parts = map(slice, edges, edges[1:])
    return namespace(values).stack([weights[own] @ values[own] for own in parts])
