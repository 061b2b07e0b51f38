"""The nearest-subspace rule on codes. Its fields are saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctrlfast._arrays import Array, asarray_like, namespace, to_host
from ctrlfast._stats.eigen import squares
from ctrlfast._stats.rda import LEAST_REMAINDER, class_sums


@dataclass(frozen=True)
class Subspaces:
    """The class with the least zᵀ(I + αS_j)⁻¹z, for second moments S_j."""

    factors: np.ndarray  # (R, d) for each class, orthogonal rows L with LᵀL = S_j
    ranks: np.ndarray  # (k,) each class's number of those
    alpha: float

    @classmethod
    def of(cls, factors: Sequence[Array], alpha: float) -> Self:
        """From each class's factor. Rows of zeros are dropped."""
        rows = np.concatenate(list(map(to_host, factors)))
        owners = np.repeat(np.arange(len(factors)), list(map(len, factors)))
        real = rows.any(axis=1)
        return cls(rows[real], np.bincount(owners[real], minlength=len(factors)), alpha)

    @property
    def width(self) -> int:
        """The numbers that scoring one code takes."""
        return len(self.factors) + len(self.ranks)

    def scores(self, Z: Array) -> Array:
        """(k, n) 1 - zᵀ(I + αS_j)⁻¹z / ‖z‖²: the share of its energy that a class describes."""
        xp = namespace(Z)
        peaks = xp.abs(Z).max(axis=1, keepdims=True)
        Z = Z / xp.where(peaks > 0, peaks, 1.0)
        along = asarray_like(self.factors, Z) @ Z.T
        along *= along
        # Woodbury's identity, for orthogonal rows.
        shares = class_sums(along, self.ranks, 1 / (squares(self.factors) + 1 / self.alpha))
        return shares / xp.maximum((Z**2).sum(axis=1), 1.0)

    @staticmethod
    def familiarity(scores: Array) -> Array:
        """(n,) from `scores`: minus the log of the share of energy that the best class misses."""
        xp = namespace(scores)
        return -xp.log(xp.maximum(1 - scores.max(axis=0), 1e-16))

    def left_out(self, Z: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """`scores`, where each point's class has lost `shares` times its zzᵀ from S."""
        scores, own = self.scores(Z), (labels, np.arange(len(labels)))
        costs = 1 - scores[own]
        remainders = np.maximum(1 - self.alpha * shares * squares(Z) * costs, LEAST_REMAINDER)
        scores[own] = np.maximum(1 - costs / remainders, 0)
        return scores
