"""The coding length of a partition, and ways to shorten it. All run on the kernels."""

import math

import numpy as np
from scipy.special import xlogy

from ctrlfast._clustering.sample import Coordinates
from ctrlfast._data.rows import class_members
from ctrlfast._rates.api import class_rates, logdet
from ctrlfast._stats.eigen import unit_rows

_MOST_DIRECTIONS = 128
# Directions count from this multiple of the noise variance.
_ABOVE_NOISE = 5
_MOST_MOVES = 50
# In units of the noise: what keeps the covariance of an exact subspace invertible.
_LEAST_VARIANCE = 1e-4
_PARTNERS = 6
# A cut seeks out lopsided parts, so even within one subspace it saves some nats.
_CLUSTER_NATS = 30


class CodingLength:
    """Codes rows by their leading principal coordinates, with a Gaussian for each cluster."""

    def __init__(self, Z: Coordinates, backend: str) -> None:
        self.Z, self.backend = Z._replace(rows=Z.rows[:, :_MOST_DIRECTIONS]), backend
        self.rows = unit_rows(self.Z.rows)
        self.width = self.rows.shape[1]

    def on(self, kept: np.ndarray) -> "CodingLength":
        """The same for some of the rows."""
        return CodingLength(self.Z._replace(rows=self.Z.rows[kept]), self.backend)

    def precision(self, noise: float) -> float:
        """The ε² that ignores noise of this variance in each direction."""
        return _ABOVE_NOISE * self.width * noise

    def length(self, labels: np.ndarray, eps_sq: float) -> float:
        """Nats per row, Σⱼ πⱼ(R(Zⱼ) - log πⱼ), where cluster j holds the share πⱼ of the rows."""
        shares = np.bincount(labels) / len(labels)
        rates = class_rates(self.rows, labels, eps_sq=eps_sq, backend=self.backend)
        # An exact sum, so that two numberings of one partition tie, and rounding picks neither.
        return math.fsum(shares * rates - xlogy(shares, shares))

    def refine(self, labels: np.ndarray) -> np.ndarray:
        """Move each row to the cluster that codes it best, until none moves.

        This mends what a graph gets wrong where subspaces intersect. It needs clusters with more
        rows than there are directions: in a smaller one every row explains itself.
        """
        k = labels.max() + 1
        if self.width < len(self.Z.variances) or len(labels) <= k * self.width:
            return labels
        for _ in range(_MOST_MOVES):
            moved = self._row_costs(labels).argmin(axis=1)
            if (moved == labels).all() or len(np.unique(moved)) < k:
                break
            labels = moved
        return labels

    def _row_costs(self, labels: np.ndarray) -> np.ndarray:
        """(n, k): each row's nats, but for a constant, under a heavy-tailed law per cluster."""
        clusters = [self.rows[members] for _, members in class_members(labels)]
        ridge = _LEAST_VARIANCE * self.Z.noise * np.eye(self.width)
        moments = [np.cov(own.T, bias=True) + ridge for own in clusters]
        volumes, inverses = logdet(np.stack(moments), return_grad=True, backend=self.backend)
        distances = np.empty((len(labels), len(clusters)))
        for j, own in enumerate(clusters):
            offsets = self.rows - own.mean(axis=0)
            distances[:, j] = np.einsum("ij,ij->i", offsets @ inverses[j], offsets)
        return (volumes + (self.width + 1) * np.log1p(distances)) / 2

    def merge(self, labels: np.ndarray, eps_sq: float, least: int, most: int) -> np.ndarray:
        """Join the pair that saves most, again and again, and return the cheapest stage.

        Only stages with `least` to `most` clusters count. A join that costs may open the way to
        others that save, as among the caps of one sphere.
        """
        grams, counts, labels = self._grams(labels), np.bincount(labels), labels.copy()
        costs, inverses = self._costs(grams, counts, eps_sq)
        savings = np.full((len(counts),) * 2, -np.inf)

        def compare(a: int) -> None:
            # Only the few clusters that stray least from this one's subspace are worth a logdet.
            others = np.setdiff1d(np.flatnonzero(counts), a)
            distances = np.tensordot(grams, inverses[a])[others] / counts[others]
            near = others[np.argsort(distances)[:_PARTNERS]]
            joined = self._costs(grams[near] + grams[a], counts[near] + counts[a], eps_sq)[0]
            savings[a, near] = savings[near, a] = costs[a] + costs[near] - joined

        for a in range(len(counts) if len(counts) > least else 0):
            compare(a)
        cheapest, best = costs.sum() if len(counts) <= most else np.inf, labels.copy()
        for left in range(len(counts) - 1, least - 1, -1):
            a, b = divmod(int(savings.argmax()), len(savings))
            labels[labels == b] = a
            grams[a] += grams[b]
            counts[a], counts[b] = counts[a] + counts[b], 0
            costs[[a]], inverses[[a]] = self._costs(grams[[a]], counts[[a]], eps_sq)
            costs[b] = 0
            if left <= most and costs.sum() < cheapest:
                cheapest, best = costs.sum(), labels.copy()
            savings[[a, b]] = savings[:, [a, b]] = -np.inf
            if left > 1:
                compare(a)
        return np.unique_inverse(best).inverse_indices

    def cost(self, labels: np.ndarray, eps_sq: float) -> float:
        """What `merge` lowers. Unlike `length`, it compares different numbers of clusters."""
        return math.fsum(self._costs(self._grams(labels), np.bincount(labels), eps_sq)[0])

    def _grams(self, labels: np.ndarray) -> np.ndarray:
        clusters = (self.rows[members] for _, members in class_members(labels))
        return np.stack([own.T @ own for own in clusters])

    def _costs(
        self, grams: np.ndarray, counts: np.ndarray, eps_sq: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each cluster's nats, for its rows and its directions; its inverse."""
        scaled = np.eye(self.width) + grams * (self.width / eps_sq / counts)[:, None, None]
        volumes, inverses = logdet(scaled, return_grad=True, backend=self.backend)
        directions = self.width - np.trace(inverses, axis1=1, axis2=2)
        # What fitting gains by chance: within those directions, and by tilting them to the noise.
        chance = directions * (directions + 1 + self.width / _ABOVE_NOISE) / 2
        return counts * (volumes / 2 - np.log(counts)) + chance + _CLUSTER_NATS, inverses
