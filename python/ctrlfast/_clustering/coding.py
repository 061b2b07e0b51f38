"""The coding length of a partition, and moving rows to shorten it. Both run on the kernels."""

import numpy as np

from ctrlfast._clustering.sample import Coordinates, unit_rows
from ctrlfast._rates.api import class_rates, logdet

_MOST_DIRECTIONS = 128
# The median principal variance stands for the noise. Directions count from this multiple of it.
_ABOVE_NOISE = 5
_MOST_MOVES = 50
# In units of the noise: what keeps the covariance of an exact subspace invertible.
_LEAST_VARIANCE = 1e-4


class Coder:
    """Codes rows by their leading principal coordinates, with a Gaussian for each cluster."""

    def __init__(self, Z: Coordinates, eps_sq: float | None, backend: str) -> None:
        self.rows, self.backend = unit_rows(Z.rows[:, :_MOST_DIRECTIONS]), backend
        self.whole = Z.rows.shape[1] <= _MOST_DIRECTIONS
        width = self.rows.shape[1]
        self.eps_sq = eps_sq or _ABOVE_NOISE * width * float(np.median(Z.variances))
        self.noise = self.eps_sq / (_ABOVE_NOISE * width)

    def length(self, labels: np.ndarray) -> float:
        """Nats per row, Σⱼ πⱼ(R(Zⱼ) - log πⱼ), for labels that leave no cluster empty."""
        shares = np.bincount(labels) / len(labels)
        centred = self.rows - _means(self.rows, labels)[labels]
        rates = class_rates(centred, labels, eps_sq=self.eps_sq, backend=self.backend)
        return float(shares @ (rates - np.log(shares)))

    def refine(self, labels: np.ndarray) -> np.ndarray:
        """Move each row to the cluster that codes its direction best, until none moves.

        This mends what a graph gets wrong where subspaces intersect. It needs clusters with more
        rows than there are directions: in a smaller one every row explains itself.
        """
        rows, k = self.rows, labels.max() + 1
        n, width = rows.shape
        if not self.whole or n <= k * width:
            return labels
        ridge = np.eye(width) * self.noise * _LEAST_VARIANCE
        for _ in range(_MOST_MOVES):
            means = _means(rows, labels)
            centred = (rows[labels == j] - means[j] for j in range(k))
            moments = np.stack([own.T @ own / len(own) + ridge for own in centred])
            volumes, inverses = logdet(moments, return_grad=True, backend=self.backend)
            costs = np.empty((k, n))
            for j, (mean, inverse) in enumerate(zip(means, inverses, strict=True)):
                offsets = rows - mean
                distances = np.einsum("ij,ij->i", offsets @ inverse, offsets)
                costs[j] = volumes[j] + (width + 1) * np.log1p(distances)
            moved = costs.argmin(axis=0)
            if (moved == labels).all() or len(np.unique(moved)) < k:
                break
            labels = moved
        return labels


def _means(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    members = labels == np.arange(labels.max() + 1)[:, None]
    return members @ rows / members.sum(axis=1, keepdims=True)
