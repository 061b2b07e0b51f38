"""Each class's count, mean and scatter, in float64 on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ctrlfast._data.rows import class_members
from ctrlfast._stats.eigen import leading_eigenpairs, principal_rows, squares
from ctrlfast._stats.ranks import ROUNDING


@dataclass(frozen=True)
class ClassStatistics:
    counts: np.ndarray  # (k,) all positive
    means: np.ndarray  # (k, p)
    scatters: list[np.ndarray]  # (r_j, p) rows L with LᵀL = Σ (z - mean)ᵀ(z - mean)

    @classmethod
    def of_blocks(cls, blocks: Iterable[tuple[np.ndarray, np.ndarray]], k: int, p: int) -> Self:
        """From blocks of points and their class indices. Every class must occur."""
        counts, means = np.zeros(k, np.int64), np.zeros((k, p))
        scatters = [np.zeros((0, p))] * k
        for points, labels in blocks:
            for j, members in class_members(labels):
                own, n = points[members].astype(np.float64), len(members)
                step = own.mean(axis=0) - means[j]
                between = step * np.sqrt(counts[j] * n / (counts[j] + n))
                stacked = np.vstack([scatters[j], own - own.mean(axis=0), between])
                scatters[j] = principal_rows(stacked) if len(stacked) > 8 * p else stacked
                counts[j] += n
                means[j] += step * n / counts[j]
        return cls(counts, means, list(map(principal_rows, scatters)))

    @property
    def freedom(self) -> int:
        """The degrees of freedom within classes."""
        return max(int(self.counts.sum()) - len(self.counts), 1)

    def mapped(self, matrix: np.ndarray) -> "ClassStatistics":
        """The statistics of the points times `matrix`ᵀ, or times its entries if it is a vector."""
        rows = np.concatenate([self.means, *self.scatters])
        return self.with_rows(rows * matrix if matrix.ndim == 1 else rows @ matrix.T)

    def with_rows(self, rows: np.ndarray) -> "ClassStatistics":
        """These statistics with new rows: first the means, then each class's scatter."""
        ends = np.cumsum([len(self.means), *map(len, self.scatters)])
        means, *scatters = np.split(rows, ends[:-1])
        return ClassStatistics(self.counts, means, scatters)

    def within(self) -> np.ndarray:
        """The pooled covariance about the class means."""
        stacked = np.concatenate(self.scatters)
        return stacked.T @ stacked / self.freedom

    def variances(self) -> np.ndarray:
        """The diagonal of `within`."""
        return sum((np.einsum("ij,ij->j", L, L) for L in self.scatters), np.zeros(1)) / self.freedom

    def variance(self) -> float:
        """The mean eigenvalue of `within`, or a stand-in if no class varies."""
        inside, size = float(self.variances().mean()), float((self.means**2).mean())
        return (
            inside
            if inside > ROUNDING * size
            else float(self.means.var(axis=0).mean()) or size or 1
        )

    def least_variance(self) -> float:
        """The least `variance` of a single class that varies."""
        energies = np.array([np.vdot(L, L) for L in self.scatters])
        own = energies / np.maximum(self.counts - 1, 1) / self.means.shape[1]
        return float(own[own > 0].min(initial=np.inf))

    def pooled_rows(self) -> np.ndarray:
        """Rows L whose LᵀL is the second moment of all points."""
        rows = np.concatenate([*self.scatters, self.means * np.sqrt(self.counts[:, None])])
        rows /= np.sqrt(self.counts.sum())
        return rows

    def moment_rows(self) -> Iterator[np.ndarray]:
        """Rows L with LᵀL = Σ zᵀz / n, for each class."""
        parts = zip(self.scatters, self.counts, self.means, strict=True)
        return (np.vstack([L / np.sqrt(n), mean]) for L, n, mean in parts)

    def moment_factors(self) -> list[np.ndarray]:
        """`moment_rows`, made orthogonal."""
        return list(map(principal_rows, self.moment_rows()))

    def energies(self) -> np.ndarray:
        """(k,) each class's mean squared length."""
        return np.array([np.vdot(L, L) for L in self.scatters]) / self.counts + squares(self.means)


class Eigenbasis:
    """Statistics along the axes of their pooled covariance, where every ridge is diagonal."""

    def __init__(self, statistics: ClassStatistics) -> None:
        variances, self.axes = leading_eigenpairs(statistics.within())
        self.variances = np.maximum(variances, ROUNDING * variances[0])
        self.statistics, self.centre = statistics, statistics.means.mean(axis=0)
        self.means = self.apply(statistics.means)

    def apply(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) @ self.axes.T

    @cached_property
    def scatters(self) -> list[np.ndarray]:
        return [L @ self.axes.T for L in self.statistics.scatters]
