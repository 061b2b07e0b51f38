"""The Gaussian rule that does best on the rows of X themselves, before there is an encoder."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from ctrlfast._arrays import to_host
from ctrlfast._classifier.points import Points
from ctrlfast._classifier.validation import best_gaussians
from ctrlfast._data.rows import as_dense, take_rows
from ctrlfast._exact.moments import Moments
from ctrlfast._stats.eigen import leading_eigenpairs, pivoted_cholesky, principal_rows, unit_rows
from ctrlfast._stats.products import gram
from ctrlfast._stats.ranks import ROUNDING
from ctrlfast._stats.statistics import ClassStatistics, Eigenbasis
from ctrlfast._util.memory import check_memory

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
            return as_dense(rows)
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


def class_statistics(moments: Moments) -> ClassStatistics:
    """Each class's mean and scatter. That of a sketch is its Nyström approximation.

    The validation rows count in full, or leaving one out would not remove all of it.
    """
    k, D = len(moments.counts), moments.n_features
    sample = moments.sample
    assert sample is not None
    rows = sum(moments.kept(j).shape[0] + 1 for j in range(k)) + len(sample.keys) * moments.sketched
    size = 8 * (5 * rows * D + 4 * min(rows, D) ** 2)
    check_memory(
        size, f"validating {k} classes", "pass a sketch_size, or classifier='subspace' and a ridge"
    )
    omega = None
    if moments.sketched:
        omega = moments.omega(moments.width or 0, D).matrix.astype(np.float64)
    means, scatters = np.empty((k, D)), []
    for j, n in enumerate(moments.counts.tolist()):
        kept = to_host(as_dense(moments.kept(j))).astype(np.float64, copy=False)
        if moments.rows[j] is not None:
            means[j] = kept.mean(axis=0)
            scatters.append(kept - means[j])
            continue
        means[j] = mean = to_host(moments.totals[j]) / n
        if omega is None:
            scatters.append(pivoted_cholesky(kept - n * np.outer(mean, mean), kept.diagonal())[0])
            continue
        members = np.flatnonzero(sample.labels == j)
        own = (take_rows(sample.rows, members) - mean) * np.sqrt(sample.counts[members, None])
        removed, core = np.vstack([own, np.sqrt(n) * mean]), to_host(moments.cores[j])
        seen = omega @ removed.T
        scales, axes = leading_eigenpairs(core - seen @ seen.T)
        strong = scales > max(moments.precision, ROUNDING) * core.trace()
        whiten = axes[strong] / np.sqrt(scales[strong, None])
        scatters.append(np.vstack([whiten @ (kept - seen @ removed), own]))
    return ClassStatistics(moments.counts, means, scatters)
