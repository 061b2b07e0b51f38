"""Validation points: the sampled rows, what each one weighs, and what is left out with it.

A point is scored by a model that has not seen it, as a new row would be. Rows repeat for two
reasons, which call for opposite treatment:

- By chance, as zero, one-hot and other short rows do. New rows will repeat them too. So only one
  is left out, and the point weighs as much as the rows that it stands for.
- By copying, as in oversampled or augmented data. New rows will be different. So all copies are
  left out together, and they weigh as one row.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from ctrlfast._classifier.sample import MAX_ROWS, ValidationSample
from ctrlfast._data.rows import as_dense, class_members
from ctrlfast._stats.eigen import squares

# A row is too long to repeat by chance if more entries than this are a deviation from their mean.
_SHORT = 8
# Near copies are this much closer than the next row, in squared distance.
_NEAR = 0.04
# More near copies than this, or than this share of a class, are a cluster that new rows will join.
_MOST_COPIES, _LARGEST_SHARE = 32, 0.2
# A row that is this many times commoner than most may be in the sample by luck.
_COMMON = 32
_MAX_SCORES, _MIN_POINTS = 2**21, 200


@dataclass(frozen=True)
class Points:
    """Rows that their classes can spare, in an order that makes any first part a fair sample."""

    rows: Any  # (m, p) in float64, dense or CSR
    labels: np.ndarray  # (m,)
    copies: np.ndarray  # (m,) how many rows of its class are left out with each
    weights: np.ndarray  # (m,)

    @classmethod
    def of(cls, sample: ValidationSample, class_counts: np.ndarray) -> Self:
        """The points of a sample from classes of these sizes."""
        rows = sparse.csr_array(sample.rows) if sparse.issparse(sample.rows) else sample.rows
        rows, labels, counts = rows.astype(np.float64), sample.labels, sample.counts
        _, firsts, same_row, n_labels = np.unique(sample.hashes, True, True, True)
        standard = _standardised(as_dense(rows))
        # The margin keeps the entries of an even two-valued column off the boundary.
        long = np.count_nonzero(abs(standard) > 1.001, axis=1) > _SHORT
        near = _near_copies(standard, labels, counts)
        in_class = _in_whole_class(near, counts.sum() / class_counts.sum())
        # Copying gives a row no second label.
        copied = long & (n_labels[same_row] == 1) & (in_class < _MOST_COPIES)
        copies = np.where(copied, counts + in_class, 1)

        # All labels of a common row lose weight alike, which does not bias the calibration.
        totals = np.bincount(same_row, counts)
        surplus = np.maximum(totals - _COMMON * np.median(totals), 0)
        share = (counts.sum() - surplus.sum()) / (class_counts.sum() - surplus.sum())
        discounts = 1 - (1 - share) * surplus / totals
        weights = counts * np.where(copied, 1 / (counts + near), discounts[same_row])

        # Sort along a random line, and jump through by the golden ratio. Unlike the order of the
        # keys, this one survives rounding. Common rows then go first, so that no cut parts
        # their labels.
        places = standard @ np.random.default_rng(0).uniform(-1, 1, standard.shape[1])
        order = np.lexsort((labels, places[firsts[same_row]]))
        order = order[np.argsort(np.arange(len(order)) * 0.618034 % 1)]
        order = order[np.argsort(-totals[same_row[order]], kind="stable")]
        return cls(rows, labels, copies, weights)[order[(copies < class_counts[labels])[order]]]

    def __getitem__(self, which: slice | np.ndarray) -> Self:
        return type(self)(*(field[which] for field in vars(self).values()))

    def mapped(self, matrix: np.ndarray) -> Self:
        """As `ClassStatistics.mapped`."""
        matrix = sparse.diags_array(matrix) if matrix.ndim == 1 else matrix.T
        return replace(self, rows=self.rows @ matrix)

    def affordable(self, width: int) -> Self:
        """As many of the points as a rule of this width can score at a bounded cost."""
        return self[: min(MAX_ROWS, max(_MIN_POINTS, _MAX_SCORES // width))]


def drawn_by_weight(weights: np.ndarray) -> np.ndarray:
    """Up to 1,024 indices, each as often as it weighs, so that plain quantiles come out right."""
    size = min(round(weights.sum()), MAX_ROWS)
    return np.searchsorted(np.cumsum(weights), (np.arange(size) + 0.5) * weights.sum() / size)


def _standardised(rows: np.ndarray) -> np.ndarray:
    """Centred rows in which no column drowns the others, and none of mere jitter is magnified."""
    rows = rows - rows.mean(axis=0)
    deviations = np.sqrt(squares(rows.T) / len(rows))
    rows /= np.maximum(deviations, np.median(deviations[deviations > 0]) if rows.any() else 1)
    return rows


def _near_copies(rows: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How many other rows of its class are far closer to each row than the next one is."""
    near = np.zeros(len(rows))
    for _, members in class_members(labels):
        own = rows[members] - rows[members[0]]
        distances = squares(own) + squares(own)[:, None] - 2 * (own @ own.T)
        # Distances that are lost to rounding all get one small value.
        np.maximum(distances, 1e-12 * distances.max(), out=distances)
        nearest = np.sort(distances)[:, : min(_MOST_COPIES, int(_LARGEST_SHARE * len(own))) + 1]
        gaps = nearest[:, :-1] < _NEAR * nearest[:, 1:]
        radii = (nearest[:, :-1] * gaps).max(axis=1, keepdims=True, initial=0)
        near[members] = np.maximum((distances <= radii) @ counts[members] - counts[members], 0)
    return near


def _in_whole_class(near: np.ndarray, share: float) -> np.ndarray:
    """Each row's near copies, from those in a sample with this share of the rows.

    As far as the binomial law explains why their numbers differ, the mean is the better estimate.
    Too many are safer than too few.
    """
    trust = max(1 - near.mean() * (1 - share) / (near.var() or 1), 0)
    return (near.mean() + trust * (near - near.mean())) * (1.1 / share - 0.1)
