"""Held-out coding length, which decides between partitions that were found in different ways."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctrlfast._stats.eigen import principal_rows
from ctrlfast._stats.rda import RDA
from ctrlfast._stats.statistics import ClassStatistics, Eigenbasis

DIRECTIONS = 40
# β, the share of the pooled covariance in each cluster's: for any shapes, and for similar ones.
ANY_SHAPES, SIMILAR_SHAPES = (0.05, 0.7), (0.7,)
# λ, in units of the mean variance within clusters. The larger makes clusters nearly round.
_RIDGES = (0.01, 10)
# Lengths are coded as they are, or raised to a small power, which suits lengths that vary widely.
_POWERS = (1, 0.1)
_FOLDS = 4
_MOST_ROWS_PER_FOLD = 500
_DEGREES = 4


def length(rows: np.ndarray, labels: np.ndarray, poolings: Sequence[float] = ANY_SHAPES) -> float:
    """Nats per row, but for a constant, when each row is coded by a mixture of the other rows.

    Each cluster has its own mean and share, and the covariance of regularised discriminant
    analysis (Friedman, 1989). The best λ, β and power of the lengths count. Rows with the label -1
    are coded but not fitted.
    """
    points = principal_rows(rows.T, DIRECTIONS).T
    (n, width), totals = points.shape, []
    sizes = np.maximum(np.linalg.norm(points, axis=1), 1e-30)
    for power in _POWERS:
        moved, folds = points * sizes[:, None] ** (power - 1), []
        jacobians = np.log(power) + width * (power - 1) * np.log(sizes)
        for fold in range(_FOLDS):
            held = np.arange(fold, n, _FOLDS)[:_MOST_ROWS_PER_FOLD]
            rest = (np.arange(n) % _FOLDS != fold) & (labels >= 0)
            folds.append(
                _nats(moved[rest], labels[rest], moved[held], poolings) - jacobians[held].mean()
            )
        totals.append(np.mean(folds, axis=0).min())
    return float(min(totals))


def _nats(
    points: np.ndarray, labels: np.ndarray, held: np.ndarray, poolings: Sequence[float]
) -> np.ndarray:
    """The mean nats of `held` for each λ and β.

    The clusters get Student's tails, or a partition would gain by sorting noisy rows from others.
    """
    labels, width, nats = np.unique_inverse(labels).inverse_indices, points.shape[1], []
    statistics = ClassStatistics.of_blocks([(points, labels)], labels.max() + 1, width)
    basis, shares = Eigenbasis(statistics), np.log(statistics.counts / len(labels))[:, None]
    rules = [RDA.at_ridge(basis, each * statistics.variance(), own=True)[0] for each in _RIDGES]
    for rule, pooling in itertools.product(rules, poolings):
        model = replace(rule, pooling=pooling)
        peaks = shares + model.log_peaks()
        distances = model.distances(held)
        # A ridge inflates every covariance, and one common factor takes that back.
        spread = max(np.median(distances.min(axis=0)) / width, 1e-3)
        tails = (_DEGREES + width) / 2 * np.log1p(distances / spread / _DEGREES)
        nats.append(width / 2 * np.log(spread) - np.logaddexp.reduce(peaks - tails).mean())
    return np.array(nats)
