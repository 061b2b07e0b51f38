"""Trying rules on validation points, each left out in turn, and calibrating their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ctrlfast._classifier.points import Points
from ctrlfast._classifier.subspaces import Subspaces
from ctrlfast._stats.rda import RDA
from ctrlfast._stats.statistics import Eigenbasis

# Ridges are in units of the mean variance within classes. Of like results the first wins.
_RIDGES = (3.0, 1.0, 15.0, 0.25, 0.05, 1e-2, 1e-3, 1e-5, 1e-7)
# With covariances of their own, the search stops at the first ridge that brings no gain.
_OWN_RIDGES = (20.0, 1.0, 0.02, 1e-4, 1e-6)
_POOLINGS = (0.7, 0.1, 0.01)
_OWN_POINTS = 500
_NARROW_CLASS, _LEAST_POOLING = 0.1, 1e-10
# A point's probabilities are calibrated on its own class and its strongest rivals.
_RIVALS = 31
_BISECTIONS = 9
# In standard errors: results this close are alike, and one this far ahead is clearly better.
_LIKE, CLEAR = 0.5, 1.5

Rule = TypeVar("Rule", Subspaces, RDA)


@dataclass(frozen=True)
class RuleTrial(Generic[Rule]):
    """A rule, and how it did on validation points, each left out in turn."""

    rule: Rule
    ridge: float  # λ, if the rule is Gaussian
    familiarity: np.ndarray  # what the rule adds to each point's `score_samples`
    weights: np.ndarray  # of the points
    inverse_temperature: float  # the factor on the scores that calibrates them
    losses: np.ndarray  # each point's Brier score, once calibrated
    right: np.ndarray  # whether each point was classified rightly
    balanced: float  # the mean of the classes' accuracies, had they equal priors

    def beats(self, other: "RuleTrial", errors: float = 0.0) -> bool:
        """Whether the loss is lower by more than a trifle, and by `errors` standard errors."""
        n = min(len(self.losses), len(other.losses))
        gains, weights = other.losses[:n] - self.losses[:n], self.weights[:n]
        total = weights.sum() or 1
        gain, trifle = weights @ gains / total, 0.002 * weights @ other.losses[:n] / total + 1e-6
        return bool(gain > max(trifle, errors * np.sqrt(weights @ (gains - gain) ** 2) / total))


def try_subspaces(rule: Subspaces, counts: np.ndarray, points: Points) -> RuleTrial:
    """A trial of the subspace rule of classes with these counts."""
    points = points.affordable(rule.width)
    scores = rule.left_out(points.rows, points.labels, points.copies / counts[points.labels])
    [result] = _calibrate([_leads(scores, np.zeros(len(counts)), points.labels)], points)
    return RuleTrial(rule, 0.0, rule.familiarity(scores), points.weights, *result)


def try_gaussians(
    eigenbasis: Eigenbasis, points: Points, ridges: Sequence[float], poolings: Sequence[float]
) -> list[RuleTrial[RDA]]:
    """A trial of every pair of a ridge and a pooling."""
    rules: list[tuple[RDA, float, np.ndarray]] = []
    leads, priors = [], np.log(eigenbasis.statistics.counts)
    for ridge in ridges:
        candidate, scales = RDA.at_ridge(eigenbasis, ridge, own=min(poolings) < 1)
        if not rules:
            points = points.affordable(candidate.width)
            rows = eigenbasis.apply(points.rows)
        left_out = candidate.left_out(rows * scales, points.labels, points.copies, poolings)
        for rule, scores, distances in left_out:
            rules.append((rule, ridge, rule.familiarity(distances)))
            leads.append(_leads(scores, priors, points.labels))
    pairs = zip(rules, _calibrate(leads, points), strict=True)
    return [
        RuleTrial(rule, ridge, familiarity, points.weights, *result)
        for (rule, ridge, familiarity), result in pairs
    ]


def best_gaussians(
    eigenbasis: Eigenbasis, points: Points, leading: np.ndarray | None = None
) -> RuleTrial[RDA]:
    """One covariance for all classes, unless their own do clearly better.

    Their own are tried along the rows `leading` alone, if given.
    """
    statistics = eigenbasis.statistics
    unit = statistics.variance()
    shared = _first_of_best(try_gaussians(eigenbasis, points, [unit * r for r in _RIDGES], [1.0]))
    if leading is not None:
        eigenbasis, points = Eigenbasis(statistics.mapped(leading)), points.mapped(leading)
    points = points[:_OWN_POINTS]
    by_ridge = (try_gaussians(eigenbasis, points, [unit * r], _POOLINGS) for r in _OWN_RIDGES)
    own = _first_of_best(next(by_ridge))
    for latest in map(_first_of_best, by_ridge):
        if not latest.beats(own):
            break
        own = latest
    # Even a hundredth of the pooled covariance drowns a class whose variance is far below the rest.
    if (least := statistics.least_variance() / unit) < _NARROW_CLASS:
        poolings = [max(least * share, _LEAST_POOLING) for share in (0.1, 1e-3)]
        own = _first_of_best([own, *try_gaussians(eigenbasis, points, [own.ridge], poolings)])
    return own if own.beats(shared, errors=CLEAR) else shared


def _first_of_best(trials: list[RuleTrial]) -> RuleTrial:
    best = min(trials, key=lambda trial: trial.weights @ trial.losses / (trial.weights.sum() or 1))
    return next(trial for trial in trials if not best.beats(trial, errors=_LIKE))


def _leads(scores: np.ndarray, priors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(2, rivals, n): by how much each point's rivals lead its class, in score and in log-prior."""
    columns = np.arange(len(labels))
    leads = scores - scores[labels, columns]
    if len(priors) > _RIVALS + 1:
        leads[labels, columns] = -np.inf
        rivals = np.argpartition(leads.T.copy(), -_RIVALS, axis=1)[:, -_RIVALS:].T
    else:
        rivals = (labels + np.arange(1, len(priors))[:, None]) % len(priors)
    return np.array([leads[rivals, columns], priors[rivals] - priors[labels]])


def _calibrate(
    every_lead: list[np.ndarray], points: Points
) -> list[tuple[float, np.ndarray, np.ndarray, float]]:
    """For the `_leads` of each rule, the last four fields of its `RuleTrial`."""
    stacked, labels = np.array(every_lead), points.labels
    if not stacked.size:  # There are no points, or one class and so no rivals.
        return [(1.0, np.zeros(len(labels)), np.ones(len(labels), bool), 1.0)] * len(every_lead)
    margins = np.sort(np.abs(stacked[:, 0].max(axis=1)), axis=1)
    unit = np.maximum(margins[:, margins.shape[1] // 2], 1e-6 * margins[:, -1])
    unit[unit == 0] = 1
    leads = np.clip(stacked[:, 0] / unit[:, None, None], -1e12, 1e12).astype(np.float32)
    priors = stacked[:, 1].astype(np.float32)
    # A few wild points must not flatten the probabilities of all the others.
    pulls = np.clip(leads, -10, 10) * points.weights.astype(np.float32)

    def rival_chances(log_factor: np.ndarray) -> np.ndarray:
        logits = leads * np.exp(log_factor, dtype=np.float32)[:, None, None] + priors
        top = np.maximum(logits.max(axis=1, keepdims=True), 0)
        # The floor keeps subnormal numbers, which are slow, out of the sums.
        weights = np.exp(np.maximum(logits - top, -40))
        return weights / (weights.sum(axis=1, keepdims=True) + np.exp(-np.minimum(top, 40)))

    # The log-loss is convex in the factor, so bisect on the sign of its slope. A little doubt
    # keeps the factor finite where every point is right.
    log_factor, step = np.zeros(len(leads)), 3.0
    for _ in range(_BISECTIONS):
        slope = (rival_chances(log_factor) * pulls).sum(axis=(1, 2))
        log_factor += np.where(slope < -0.25, step, -step)
        step /= 2
    chances, factor = rival_chances(log_factor), np.exp(log_factor)
    losses = (chances**2).sum(axis=1) + chances.sum(axis=1) ** 2
    right = (leads * factor[:, None, None] + priors).max(axis=1) < 0
    weights = points.weights / np.bincount(labels, points.weights)[labels]
    balanced = (leads.max(axis=1) < 0) @ weights / weights.sum()
    return list(zip((factor / unit).tolist(), losses, right, balanced.tolist(), strict=True))
