"""Scores of training rows by cross-validation, from the moments alone.

The encoder is fitted to its rows, and no formula takes one out of it again. So a fold of validation
points is taken out of the moments, and the game is solved without it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import euclidean_distances

from ctrlfast._arrays import asarray_like, to_host
from ctrlfast._classifier.model import Classifier
from ctrlfast._classifier.points import Points, drawn_by_weight
from ctrlfast._classifier.sample import ValidationSample
from ctrlfast._data.rows import as_dense, class_members
from ctrlfast._exact.fit import Fit
from ctrlfast._exact.moments import Moments
from ctrlfast._stats.eigen import squares

_FOLDS, _ENOUGH = 5, 190


def cross_validated_scores(fit: Fit, fitted: dict[str, Any]) -> np.ndarray:
    """`score_samples` of one fold after another, until there are enough for a low quantile."""
    drawn = drawn_by_weight(fit.points.weights)
    drawn, scores = drawn[np.argsort(fit.points.labels[drawn], kind="stable")], np.zeros(0)
    for fold in range(min(_FOLDS, len(drawn))):
        held = fit.points[drawn[fold::_FOLDS]]
        rest = _without(fit.moments, held)
        refit = replace(fit, moments=rest, counts=rest.counts)
        without = _scores(refit.attributes(*refit.solve()), held)
        # A common row scores about the same either way. A threshold must fall below all its
        # repeats, whatever the rounding.
        scores = np.append(scores, np.minimum(without, _scores(fitted, held) - 1e-4))
        if len(scores) >= _ENOUGH:
            break
    return scores


def _scores(fitted: dict[str, Any], points: Points) -> np.ndarray:
    codes = points.rows @ to_host(fitted["encoder_"]).T
    return Classifier.from_state(fitted["classifier_"]).familiarity(codes)


def _without(moments: Moments, held: Points) -> Moments:
    """These moments less the points, and those of their copies that are still known."""
    sample: ValidationSample = moments.sample  # type: ignore[assignment]
    rest = moments.select(np.arange(len(moments.counts)))  # with arrays and lists of its own
    left = sample.counts.copy()
    for j, members in class_members(held.labels):
        summed, entries = moments.rows[j] is None, np.flatnonzero(sample.labels == j)
        known = to_host(as_dense(sample.rows[entries] if summed else moments.rows[j]))
        counts = sample.counts[entries] if summed else np.ones(len(known), int)
        known, gone = known.astype(np.float64), np.zeros_like(counts)
        # A point's copies are the rows nearest to it.
        orders = euclidean_distances(held.rows[members], known).argsort()
        for order, copies in zip(orders, held.copies[members], strict=True):
            shares = (np.cumsum(counts[order]) + 0.5) / counts.sum()
            near = order[: 1 + np.searchsorted(shares, copies / moments.counts[j])]
            gone[near] = counts[near] if copies > 1 else 1
        if gone.sum() == moments.counts[j]:
            continue
        rest.counts[j] -= gone.sum()
        rest.energies[j] -= gone @ squares(known)
        if not summed:
            rest.rows[j] = moments.kept(j)[np.flatnonzero(gone == 0)]
            continue
        left[entries] -= gone
        sums, probed = moments.kept(j), known
        if moments.width:
            probed = known @ moments.omega(moments.width, known.shape[1]).matrix.T
            rest.cores[j] = moments.cores[j] - asarray_like(probed.T * gone @ probed, sums)
        rest.sums[j] = sums - asarray_like(probed.T * gone @ known, sums)
        rest.totals[j] = moments.totals[j] - asarray_like(gone @ known, sums)
    fields = vars(replace(sample, counts=left)).values()
    return replace(rest, sample=ValidationSample(*(field[left > 0] for field in fields)))
