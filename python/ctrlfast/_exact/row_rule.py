"""The Gaussian rule that does best on the rows of X themselves, before there is an encoder."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from ctrlfast._classifier.points import Points
from ctrlfast._classifier.validation import best_gaussians
from ctrlfast._data.rows import take_rows
from ctrlfast._stats.eigen import pivoted_cholesky, principal_rows, unit_rows
from ctrlfast._stats.products import gram
from ctrlfast._stats.ranks import ROUNDING
from ctrlfast._stats.statistics import ClassStatistics, Eigenbasis

# Classes have covariances of their own along this many principal axes.
_SHAPED = 128
# Columns are taken to have unlike units if their variances differ by this factor.
_UNLIKE, _TABLE_WIDTH = 30, 128


class RowRule:
    """A rule, and the coordinates that it works in.

    The columns are multiplied by `scales`. Where there are fewer rows than columns, the rows are
    then written in an orthonormal basis of their span. `statistics` and `points` are in those
    coordinates, and so are `axes`, the `n_axes` leading principal axes of all rows.
    """

    def __init__(
        self, statistics: ClassStatistics, points: Points, scales: np.ndarray | None, n_axes: int
    ) -> None:
        k, D = statistics.means.shape
        self.by_column, self.scales = scales is not None, np.ones(D) if scales is None else scales
        self._span: tuple[np.ndarray, np.ndarray] | None = None
        if scales is not None:
            statistics, points = statistics.mapped(scales), points.mapped(scales)
        if max(_SHAPED, k + sum(map(len, statistics.scatters))) < D:
            statistics = self._into_span(statistics)
        self.statistics, self.points = statistics, replace(points, rows=self._located(points.rows))
        eigenbasis = Eigenbasis(statistics)
        self.axes = np.eye(D) if D <= _SHAPED else _principal_axes(eigenbasis, n_axes)
        shaped = self.axes[:_SHAPED] if len(self.axes) > _SHAPED else None
        self.trial = best_gaussians(eigenbasis, self.points, shaped)

    def _into_span(self, statistics: ClassStatistics) -> ClassStatistics:
        """The Cholesky factor of the rows' Gram matrix holds their coordinates.

        The basis is T⁻ᵀ times the pivot rows, for the factor's triangle T, and is never formed.
        """
        # Means that share a large offset would lose their differences in the Gram matrix.
        centre = statistics.means.mean(axis=0)
        rows = np.vstack([centre, statistics.means - centre, *statistics.scatters])
        products = gram(rows)
        sizes = np.maximum(products.diagonal(), statistics.variance() * len(centre))
        factor, pivots = pivoted_cholesky(products, sizes)
        self._span = factor[:, pivots], rows[pivots]
        factor[:, 1 : len(statistics.means) + 1] += factor[:, :1]
        return statistics.with_rows(factor.T[1:])

    def _located(self, rows: Any) -> np.ndarray:
        """The coordinates of scaled rows, which may be sparse."""
        if not self._span:
            return take_rows(rows, slice(None))
        return solve_triangular(self._span[0], (rows @ self._span[1].T).T, trans="T").T

    def restrict(self, F: np.ndarray) -> np.ndarray:
        """An encoder of the rows, as one of these coordinates."""
        return self._located(F / self.scales)

    def lift(self, F: np.ndarray) -> np.ndarray:
        """An encoder of these coordinates, as one of the rows."""
        if self._span:
            F = solve_triangular(self._span[0], F.T).T @ self._span[1]
        return F * self.scales


def _principal_axes(eigenbasis: Eigenbasis, count: int) -> np.ndarray:
    """Orthonormal rows, strongest first, from the class means and the main axes within classes."""
    statistics = eigenbasis.statistics
    within = eigenbasis.axes[:count] * np.sqrt(eigenbasis.variances[:count, None])
    between = (statistics.means - eigenbasis.centre) * np.sqrt(statistics.counts[:, None])
    rows = np.vstack([within * np.sqrt(statistics.freedom), between])
    # The mean must be among them, and must not drown the rest however large it is.
    mean = eigenbasis.centre * (
        np.linalg.norm(rows) / (np.linalg.norm(eigenbasis.centre) or 1) or 1
    )
    return unit_rows(principal_rows(np.vstack([rows, mean]), count))


def column_scales(statistics: ClassStatistics, points: Points) -> np.ndarray | None:
    """Factors that give the columns one variance within classes, if their units seem to differ."""
    within, sizes = statistics.variances(), (statistics.means**2).mean(axis=0)
    total = within + statistics.means.var(axis=0)
    varying = total > ROUNDING * sizes
    # A column that is constant in each class still gets a finite factor.
    variances = within + 1e-3 * total
    # A column that is mostly zero, as a rare word's is, has little variance in any unit.
    telling = variances[varying & (10 * (points.rows != 0).sum(axis=0) >= len(points.labels))]
    usual = np.min if len(total) <= _TABLE_WIDTH else np.median
    if len(telling) < 2 or telling.max() < _UNLIKE * usual(telling):
        return None
    return np.where(varying, variances, np.where(sizes > 0, sizes, 1)) ** -0.5
