"""Regularised discriminant analysis (Friedman, 1989): a Gaussian for each class or cluster.

The model also scores points that it was fitted on as if those had been left out. Leaving out a
point changes every matrix by rank one, so Sherman and Morrison's formula does it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, asarray_like, namespace, on_device
from ctrlfast._stats.eigen import principal_rows, squares
from ctrlfast._stats.statistics import Eigenbasis

# What is left of a determinant when a point that alone had some direction is left out.
LEAST_REMAINDER = 1e-10


@dataclass(frozen=True)
class RDA:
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
    excess: np.ndarray  # (k,) what the error of each mean adds to every squared distance from it
    pooling: float = 1.0  # β of a class of the mean size. Smaller classes lean more on W
    typical: float = 1.0  # the squared distance of a new point from its class's true mean

    @classmethod
    def at_ridge(cls, eigenbasis: Eigenbasis, ridge: float, own: bool) -> tuple[Self, np.ndarray]:
        """The rule for one λ, and its scales. Only `own` allows a pooling below 1."""
        scales, counts = (eigenbasis.variances + ridge) ** -0.5, eigenbasis.statistics.counts
        axes = [principal_rows(L * scales) for L in eigenbasis.scatters] if own else []
        ranks = np.array(list(map(len, axes))) if own else np.zeros_like(counts)
        means = eigenbasis.means * scales
        whiten, stacked = eigenbasis.axes * scales[:, None], np.concatenate([means[:0], *axes])
        return cls(eigenbasis.centre, whiten, means, stacked, ranks, counts, 0.0 * counts), scales

    @property
    def width(self) -> int:
        """The numbers that scoring one code takes."""
        return len(self.axes) + len(self.means) + len(self.whiten)

    def scores(self, Z: Array) -> Array:
        """(k, n) log-densities, up to a constant."""
        odds, _, volumes = self._shapes(self.pooling)
        return self._density(
            self.distances(Z) - asarray_like(self.excess[:, None], Z), volumes, odds
        )

    def log_peaks(self) -> np.ndarray:
        """(k, 1) each Gaussian's log-density at its mean, plus p/2·log 2π.

        Less half the `distances`, they give densities that compare across ridges and poolings,
        as a mixture needs. `scores` are corrected for small classes, and classify better.
        """
        odds, _, volumes = self._shapes(self.pooling)
        volumes = volumes[:, None] - len(self.whiten) * np.log(self._sizes(odds))
        return (np.log(squares(self.whiten)).sum() - volumes) / 2

    def distances(self, Z: Array) -> Array:
        """(k, n) squared Mahalanobis distances."""
        distances, along = self._offsets(
            (Z - asarray_like(self.centre, Z)) @ asarray_like(self.whiten, Z).T
        )
        odds, weights, _ = self._shapes(self.pooling)
        if odds:
            distances -= class_sums(along**2, self.ranks, weights)
            distances *= asarray_like(self._sizes(odds), Z)
        return distances

    def familiarity(self, distances: Array) -> Array:
        """(n,) from `distances`: 0 at a class's mean, and less the further the nearest one is."""
        xp = namespace(distances)
        return -2 * xp.log1p(xp.maximum(distances.min(axis=0), 0) / self.typical)

    def left_out(
        self, U: np.ndarray, labels: np.ndarray, copies: np.ndarray, poolings: Sequence[float]
    ) -> Iterator[tuple[Self, np.ndarray, np.ndarray]]:
        """For each pooling, the finished rule, and each point's `scores` and `distances`.

        U holds the points, centred and whitened. Each is scored with `copies` of it left out.
        Volumes stay as they are: a class of few points would gain by the direction that it lost.
        """
        own, n = (labels, np.arange(len(labels))), self.counts[labels]
        counts = np.repeat(1.0 * self.counts[:, None], len(labels), axis=1)
        counts[own] -= copies
        # With u = z - mean_j and v = z - own mean, a scatter loses `lost` times vvᵀ.
        # Products with v follow from those with u, since u - v is a difference of two means.
        uu, u_along = self._offsets(U)
        present, column = np.unique(labels, return_inverse=True)
        between, means_along = self._offsets(self.means[present])
        lost, vv = copies * n / (n - copies), squares(U - self.means[labels])
        uu[own] = vv
        uv, v_along = (uu + vv - between[:, column]) / 2, u_along - means_along[:, column]
        mixed = u_along * v_along
        products = np.square(u_along, out=u_along), mixed, np.square(v_along, out=v_along)
        for pooling in poolings:
            odds, weights, volumes = self._shapes(pooling)
            forms = [uu, uv, vv]
            if pooling < 1:
                pairs = zip(forms, products, strict=True)
                forms = [form - class_sums(along, self.ranks, weights) for form, along in pairs]
            steps = np.zeros_like(uu) + lost / max(self.counts.sum() - len(self.counts), 1)
            steps[own] += lost * odds
            remainders = 1 - steps * forms[2]
            distances = forms[0] + steps * forms[1] ** 2 / np.maximum(remainders, LEAST_REMAINDER)
            distances[own] *= (n / (n - copies)) ** 2
            distances *= self._sizes(odds)
            usual = distances[own] / (1 + 1 / counts[own])
            typical = max(float(np.median(usual)), LEAST_REMAINDER) if len(usual) else 1.0
            excess = typical / self.counts if odds else self._excess(typical)
            rule = replace(self, pooling=pooling, typical=typical, excess=excess)
            scores = rule._density(distances - typical / counts, volumes, odds)
            # Copies that are only near cannot be left out under a ridge that tells them apart.
            # More than the whole scatter would go, and such a point counts as a guess.
            scores[:, remainders[own] < 0] = 0
            yield rule, scores, distances

    def _offsets(self, U: Array) -> tuple[Array, Array]:
        """Of whitened points, the squared distances (k, n) and the offsets along axes (R, n)."""
        distances, along = asarray_like(-2 * self.means, U) @ U.T, asarray_like(self.axes, U) @ U.T
        distances += namespace(U).einsum("ij,ij->i", U, U)
        distances += asarray_like(squares(self.means)[:, None], U)
        origins = np.einsum("ij,ij->i", self.axes, np.repeat(self.means, self.ranks, axis=0))
        along -= asarray_like(origins[:, None], U)
        return distances, along

    def _shapes(self, pooling: float) -> tuple[float, np.ndarray, np.ndarray]:
        """ω, the axes' weights in the inverse of I + ω·scatter, and its log-determinants."""
        odds = (1 / pooling - 1) / max(self.counts.mean() - 1, 1)
        gains = odds * squares(self.axes)
        owners = np.repeat(np.arange(len(self.ranks)), self.ranks)
        return odds, odds / (1 + gains), np.bincount(owners, np.log1p(gains), len(self.ranks))

    def _sizes(self, odds: float) -> np.ndarray:
        """(k, 1) 1/β_j, which divides I + ω·scatter."""
        return 1 + odds * (self.counts[:, None] - 1)

    def _excess(self, typical: float) -> np.ndarray:
        errors, k = typical / self.counts, len(self.counts)
        # As far as the means are noise, so are the differences of their lengths (James and Stein).
        lengths = squares(self.means) - errors * (k - 1) / k
        usual = max(float(lengths.mean()), 0)
        return errors + errors / (errors + usual) * (lengths - usual)

    def _density(self, lengths: Array, volumes: np.ndarray, odds: float) -> Array:
        xp, p = namespace(lengths), len(self.whiten)
        if odds:
            freedom = p / 2 + 2
            lengths = (freedom + p) * xp.log(freedom + xp.maximum(lengths * (p / self.typical), 0))
        return (
            -(lengths + asarray_like(volumes[:, None] - p * np.log(self._sizes(odds)), lengths)) / 2
        )


def class_sums(values: Array, ranks: np.ndarray, weights: np.ndarray) -> Array:
    """(k, n) weighted sums of the rows of `values`, of which class j has the next `ranks[j]`."""
    ends = np.append(0, np.cumsum(ranks))
    if not on_device(values) and len(ranks) > 16:
        return (
            sparse.csr_array((weights, np.arange(ends[-1]), ends), (len(ranks), ends[-1])) @ values
        )
    weights, edges = asarray_like(weights, values), ends.tolist()
    parts = map(slice, edges, edges[1:])
    return namespace(values).stack([weights[own] @ values[own] for own in parts])


def logsumexp(values: Array) -> Array:
    """(n, 1) log Σ exp(values) over each row, on the host or a device. A row of -inf gives -inf."""
    xp, largest = namespace(values), values.max(axis=1, keepdims=True)
    shifted = values - xp.where(largest > -np.inf, largest, 0)
    return largest + xp.log(xp.maximum(xp.exp(shifted).sum(axis=1, keepdims=True), 1))
