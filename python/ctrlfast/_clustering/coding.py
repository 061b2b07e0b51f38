"""The coding length of a partition, and ways to shorten it. All run on the kernels."""

import numpy as np
from scipy.special import xlogy

from ctrlfast._clustering.sample import Coordinates, unit_rows
from ctrlfast._rates.api import class_rates, logdet
from ctrlfast._rows import class_members

_MOST_DIRECTIONS = 128
# Directions count from this multiple of the noise variance.
_ABOVE_NOISE = 5
_MOST_MOVES = 50
# In units of the noise: what keeps the covariance of an exact subspace invertible.
_LEAST_VARIANCE = 1e-4
_PARTNERS = 6


class Coder:
    """Codes rows by their leading principal coordinates, with a Gaussian for each cluster."""

    def __init__(self, Z: Coordinates, backend: str) -> None:
        self.Z, self.backend = Z, backend
        self.rows = unit_rows(Z.rows[:, :_MOST_DIRECTIONS])
        self.width = self.rows.shape[1]

    def precision(self, noise: float) -> float:
        """The ε² that ignores noise of this variance in each direction."""
        return _ABOVE_NOISE * self.width * noise

    def length(self, labels: np.ndarray, eps_sq: float) -> float:
        """Nats per row, Σⱼ πⱼ(R(Zⱼ) - log πⱼ), with each cluster taken about its mean."""
        shares = np.bincount(labels) / len(labels)
        centred = np.empty_like(self.rows)
        for _, members in class_members(labels):
            own = self.rows[members]
            centred[members] = own - own.mean(axis=0)
        rates = class_rates(centred, labels, eps_sq=eps_sq, backend=self.backend)
        return float(shares @ rates - xlogy(shares, shares).sum())

    def refine(self, labels: np.ndarray) -> np.ndarray:
        """Move each row to the cluster that codes it best, until none moves.

        This mends what a graph gets wrong where subspaces intersect. It needs clusters with more
        rows than there are directions: in a smaller one every row explains itself.
        """
        k = labels.max() + 1
        if self.width < self.Z.rows.shape[1] or len(labels) <= k * self.width:
            return labels
        for _ in range(_MOST_MOVES):
            moved = self._row_costs(labels, self.Z.noise * _LEAST_VARIANCE).argmin(axis=1)
            if (moved == labels).all() or len(np.unique(moved)) < k:
                break
            labels = moved
        return labels

    def regroup(self, labels: np.ndarray, eps_sq: float) -> np.ndarray:
        """Move rows once, at this precision. A cluster of other clusters' strays may vanish."""
        costs = self._row_costs(labels, eps_sq / self.width) - np.log(np.bincount(labels))
        return np.unique_inverse(costs.argmin(axis=1)).inverse_indices

    def _row_costs(self, labels: np.ndarray, ridge: float) -> np.ndarray:
        """(n, k): each row's nats, but for a constant, under a heavy-tailed law per cluster."""
        clusters = [self.rows[members] for _, members in class_members(labels)]
        moments = [np.cov(own.T, bias=True) + ridge * np.eye(self.width) for own in clusters]
        volumes, inverses = logdet(np.stack(moments), return_grad=True, backend=self.backend)
        distances = np.empty((len(labels), len(clusters)))
        for j, own in enumerate(clusters):
            offsets = self.rows - own.mean(axis=0)
            distances[:, j] = np.einsum("ij,ij->i", offsets @ inverses[j], offsets)
        return (volumes + (self.width + 1) * np.log1p(distances)) / 2

    def merge(self, labels: np.ndarray, eps_sq: float, least: int, saving: float) -> np.ndarray:
        """Join the pair that saves most, until `least` are left or none saves `saving` nats."""
        pieces = [self.rows[members] for _, members in class_members(labels)]
        grams = np.stack([own.T @ own for own in pieces])
        counts, labels = np.bincount(labels), labels.copy()
        costs = self._costs(grams, counts, eps_sq)
        savings = np.full((len(counts),) * 2, -np.inf)

        def compare(a: int) -> None:
            # Only the few clusters with the most similar moments can lie in the same subspace.
            others = np.setdiff1d(np.flatnonzero(counts), a)
            likeness = np.tensordot(grams, grams[a])[others] / counts[others]
            near = others[np.argsort(-likeness)[:_PARTNERS]]
            joined = self._costs(grams[near] + grams[a], counts[near] + counts[a], eps_sq)
            savings[a, near] = savings[near, a] = costs[a] + costs[near] - joined

        for a in range(len(counts)):
            compare(a)
        for left in range(len(counts) - 1, least - 1, -1):
            a, b = np.unravel_index(savings.argmax(), savings.shape)
            if savings[a, b] <= saving:
                break
            labels[labels == b] = a
            grams[a] += grams[b]
            counts[a], counts[b] = counts[a] + counts[b], 0
            costs[a] = self._costs(grams[[a]], counts[[a]], eps_sq)[0]
            savings[[a, b]] = savings[:, [a, b]] = -np.inf
            if left > 1:
                compare(int(a))
        return np.unique_inverse(labels).inverse_indices

    def _costs(self, grams: np.ndarray, counts: np.ndarray, eps_sq: float) -> np.ndarray:
        """The nats for each cluster's rows, about the origin, and for the directions it uses."""
        scaled = np.eye(self.width) + grams * (self.width / eps_sq / counts)[:, None, None]
        volumes, inverses = logdet(scaled, return_grad=True, backend=self.backend)
        directions = self.width - np.trace(inverses, axis1=1, axis2=2)
        return counts * (volumes / 2 - np.log(counts)) + directions * self.width / 2
