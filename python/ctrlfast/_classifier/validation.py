"""Trying rules on validation points, each left out in turn, and calibrating their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np

from ctrlfast._classifier.rules import Subspaces
from ctrlfast._classifier.sample import MAX_ROWS, Sample, row_keys
from ctrlfast._stats.rda import RDA
from ctrlfast._stats.statistics import ClassStatistics, Eigenbasis

# Ridges are in units of the mean variance within classes. Of like results the first wins.
_RIDGES = (3.0, 1.0, 15.0, 0.25, 0.05, 1e-2, 1e-3, 1e-5, 1e-7)
# With covariances of their own, the search stops at the first ridge that brings no gain.
_OWN_RIDGES = (20.0, 1.0, 0.02, 1e-4, 1e-6)
_POOLINGS = (0.7, 0.1, 0.01)
_OWN_POINTS = 500
_QUIET, _LEAST_POOLING = 0.1, 1e-10
# A point's probabilities are calibrated on its own class and its strongest rivals.
_RIVALS = 31
_BISECTIONS = 9
# In standard errors: results this close are alike, and one this far ahead is clearly better.
_LIKE, CLEAR = 0.5, 1.5
_MAX_SCORES, _MIN_POINTS = 2**21, 200

Rule = TypeVar("Rule", Subspaces, RDA)


@dataclass(frozen=True)
class Points:
    """Distinct validation points, and how often each is in the statistics that it tests."""

    rows: np.ndarray  # (m, p)
    labels: np.ndarray  # (m,)
    copies: np.ndarray  # (m,)

    @classmethod
    def of(cls, sample: Sample, counts: np.ndarray, most: int | None = None) -> Self:
        """The rows of a sample that their classes can spare."""
        order = np.lexsort((sample.labels, sample.keys))[:most]
        labels, keys = sample.labels[order], sample.keys[order]
        if (np.diff(keys) == 0).any():
            keys = row_keys(sample.rows[order], whole=True) + labels.astype(np.uint64)
        _, firsts, copies = np.unique(keys, return_index=True, return_counts=True)
        spare = np.flatnonzero(copies < counts[labels[firsts]])
        spare = spare[np.argsort(firsts[spare])]
        return cls(sample.rows[order[firsts[spare]]], labels[firsts[spare]], copies[spare])

    def mapped(self, matrix: np.ndarray) -> "Points":
        """As `ClassStatistics.mapped`."""
        rows = self.rows * matrix if matrix.ndim == 1 else self.rows @ matrix.T
        return Points(rows, self.labels, self.copies)

    def within(self, width: int, most: int = MAX_ROWS) -> "Points":
        """As many of the points as a rule of this width can score at a bounded cost."""
        kept = slice(min(most, max(_MIN_POINTS, _MAX_SCORES // width)))
        return Points(self.rows[kept].astype(np.float64), self.labels[kept], self.copies[kept])


@dataclass(frozen=True)
class Trial(Generic[Rule]):
    """A rule, and how it did."""

    rule: Rule
    sharpness: float  # the factor on the scores that calibrates them
    losses: np.ndarray  # each point's Brier score, once calibrated
    right: np.ndarray  # whether each point was classified rightly
    balanced: float  # the mean of the classes' accuracies, had they equal priors
    ridge: float = 0.0  # λ, of `RDA`

    def beats(self, other: "Trial", errors: float = 0.0) -> bool:
        """Whether the loss is lower by more than a trifle, and by `errors` standard errors."""
        n = min(len(self.losses), len(other.losses))
        if n == 0:
            return False
        gains = other.losses[:n] - self.losses[:n]
        trifle = 0.002 * other.losses[:n].mean() + 1e-6
        return bool(gains.mean() > max(trifle, errors * gains.std() / np.sqrt(n)))


def try_subspaces(rule: Subspaces, counts: np.ndarray, points: Points) -> Trial:
    points = points.within(rule.width)
    scores = rule.left_out(points.rows, points.labels, points.copies / counts[points.labels])
    return Trial(
        rule, *_judge([_contest(scores, np.zeros(len(counts)), points.labels)], points.labels)[0]
    )


def try_gaussians(
    eigenbasis: Eigenbasis, points: Points, ridges: Sequence[float], poolings: Sequence[float]
) -> list[Trial[RDA]]:
    """A trial of every pair of settings."""
    rules: list[tuple[RDA, float]] = []
    contests, priors = [], np.log(eigenbasis.statistics.counts)
    for ridge in ridges:
        candidate, scales = RDA.at_ridge(eigenbasis, ridge, own=min(poolings) < 1)
        if not len(points.labels):
            return [Trial(candidate, 1.0, np.zeros(0), np.zeros(0, bool), 0.0, ridge)]
        if not rules:
            points = points.within(candidate.width)
            rows = eigenbasis.apply(points.rows)
        for rule, scores in candidate.left_out(
            rows * scales, points.labels, points.copies, poolings
        ):
            rules.append((rule, ridge))
            contests.append(_contest(scores, priors, points.labels))
    results = zip(rules, _judge(contests, points.labels), strict=True)
    return [Trial(rule, *result, ridge) for (rule, ridge), result in results]


def best_gaussians(
    statistics: ClassStatistics,
    points: Points,
    leading: int | None = None,
    like_units: bool = False,
) -> Trial[RDA]:
    """One covariance for all classes, unless their own do clearly better.

    Their own are tried on the `leading` coordinates alone. With `like_units`, the coordinates have
    one variance, and the least ridges are not worth a trial.
    """
    unit, eigenbasis = statistics.variance(), Eigenbasis(statistics)
    ridges = [unit * ridge for ridge in _RIDGES[: -2 if like_units else None]]
    shared = _first_of_best(try_gaussians(eigenbasis, points, ridges, [1.0]))
    if leading is not None and leading < len(eigenbasis.axes):
        cut = np.eye(leading, len(eigenbasis.axes))
        eigenbasis, points = Eigenbasis(statistics.mapped(cut)), points.mapped(cut)
    points = points.within(1, _OWN_POINTS)
    trials: list[Trial] = []
    for ridge in _OWN_RIDGES[1:2] if like_units else _OWN_RIDGES:
        latest = try_gaussians(eigenbasis, points, [unit * ridge], _POOLINGS)
        stalled = trials and not _first_of_best(latest).beats(_first_of_best(trials))
        trials += latest
        # Where one covariance needed a lesser ridge, a few large directions hide the others.
        if stalled and unit * ridge < 100 * shared.ridge:
            break
    own = _first_of_best(trials)
    # Even a hundredth of the pooled covariance drowns a class that is far quieter than the rest.
    if (quiet := statistics.quietest() / unit) < _QUIET:
        poolings = [max(quiet * share, _LEAST_POOLING) for share in (0.1, 1e-3)]
        own = _first_of_best([own, *try_gaussians(eigenbasis, points, [own.ridge], poolings)])
    return own if own.beats(shared, errors=CLEAR) else shared


def _first_of_best(trials: list[Trial]) -> Trial:
    best = min(trials, key=lambda trial: trial.losses.sum() / max(len(trial.losses), 1))
    return next(trial for trial in trials if not best.beats(trial, errors=_LIKE))


def _contest(scores: np.ndarray, priors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(2, rivals, n): by how much each point's rivals lead its class, in score and in log-prior."""
    columns = np.arange(len(labels))
    leads = scores - scores[labels, columns]
    if len(priors) > _RIVALS + 1:
        leads[labels, columns] = -np.inf
        rivals = np.argpartition(leads.T.copy(), -_RIVALS, axis=1)[:, -_RIVALS:].T
    else:
        rivals = (labels + np.arange(1, len(priors))[:, None]) % len(priors)
    return np.array([leads[rivals, columns], priors[rivals] - priors[labels]])


def _judge(
    contests: list[np.ndarray], labels: np.ndarray
) -> list[tuple[float, np.ndarray, np.ndarray, float]]:
    """Calibrate each contest. Returns the fields of its `Trial`, from `sharpness` on."""
    stacked = np.array(contests)
    if not stacked.size:
        return [(1.0, np.zeros(0), np.zeros(0, bool), 0.0)] * len(contests)
    margins = np.sort(np.abs(stacked[:, 0].max(axis=1)), axis=1)
    unit = np.maximum(margins[:, margins.shape[1] // 2], 1e-6 * margins[:, -1])
    unit[unit == 0] = 1
    leads = np.clip(stacked[:, 0] / unit[:, None, None], -1e12, 1e12).astype(np.float32)
    priors = stacked[:, 1].astype(np.float32)
    # A few wild points must not flatten the probabilities of all the others.
    pulls = np.clip(leads, -10, 10)

    def rival_chances(log_sharpness: np.ndarray) -> np.ndarray:
        logits = leads * np.exp(log_sharpness, dtype=np.float32)[:, None, None] + priors
        top = np.maximum(logits.max(axis=1, keepdims=True), 0)
        # The floor keeps subnormal numbers, which are slow, out of the sums.
        weights = np.exp(np.maximum(logits - top, -40))
        return weights / (weights.sum(axis=1, keepdims=True) + np.exp(-np.minimum(top, 40)))

    # The log-loss is convex in the sharpness, so bisect on the sign of its slope. A little doubt
    # keeps the sharpness finite where every point is right.
    log_sharpness, step = np.zeros(len(leads)), 3.0
    for _ in range(_BISECTIONS):
        slope = (rival_chances(log_sharpness) * pulls).sum(axis=(1, 2))
        log_sharpness += np.where(slope < -0.25, step, -step)
        step /= 2
    chances, sharpness = rival_chances(log_sharpness), np.exp(log_sharpness)
    losses = (chances**2).sum(axis=1) + chances.sum(axis=1) ** 2
    right = (leads * sharpness[:, None, None] + priors).max(axis=1) < 0
    weights = 1 / np.bincount(labels)[labels]
    balanced = (leads.max(axis=1) < 0) @ weights / weights.sum()
    return list(zip((sharpness / unit).tolist(), losses, right, balanced.tolist(), strict=True))
