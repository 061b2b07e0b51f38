"""The rules against their formulas, and leaving a point out against fitting without it."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from ctrlfast._classifier.model import Classifier, fit_classifier
from ctrlfast._classifier.subspaces import Subspaces
from ctrlfast._stats.rda import RDA
from ctrlfast._stats.statistics import ClassStatistics, Eigenbasis
from planted import assert_close


def clouds(counts, p=6, seed=0):
    rng = np.random.default_rng(seed)
    shapes, means = rng.standard_normal((len(counts), p, p)), rng.standard_normal((len(counts), p))
    y = np.repeat(np.arange(len(counts)), counts)
    return np.einsum("ij,ijk->ik", rng.standard_normal((len(y), p)), shapes[y]) + means[y], y


def scatter(rows):
    return (rows - rows.mean(axis=0)).T @ (rows - rows.mean(axis=0))


def test_statistics_add_up_over_blocks():
    Z, y = clouds([70, 3, 20], p=4)
    order = np.random.default_rng(0).permutation(len(y))
    statistics = ClassStatistics.of_blocks([(Z[i], y[i]) for i in np.array_split(order, 9)], 3, 4)
    for j, L in enumerate(statistics.scatters):
        assert_close(statistics.means[j], Z[y == j].mean(axis=0))
        assert_close(L.T @ L, scatter(Z[y == j]))


@pytest.mark.parametrize("k", [3, 20])
@pytest.mark.parametrize("pooling", [1.0, 0.2])
def test_gaussians_leave_out_copies_of_a_point(pooling, k):
    Z, y = clouds([4, 12] + [5] * (k - 2))
    Z[1] = Z[0]
    counts, p = np.bincount(y), Z.shape[1]
    eigenbasis = Eigenbasis(ClassStatistics.of_blocks([(Z, y)], k, p))
    rule, scales = RDA.at_ridge(eigenbasis, 0.3, own=True)
    U = eigenbasis.apply(Z[[0, 9]]) * scales
    [(rule, scores, _)] = rule.left_out(U, y[[0, 9]], np.array([2, 1]), [pooling])
    odds = (1 / pooling - 1) / (counts.mean() - 1)

    def covariances(kept):
        own = [scatter(Z[kept & (y == j)]) for j in range(k)]
        shared = sum(own) / (len(y) - k) + 0.3 * np.eye(p)
        return [
            (shared + odds * M) / (1 + odds * (n - 1)) for M, n in zip(own, counts, strict=True)
        ]

    def expected(z, kept):
        offsets = [z - Z[kept & (y == j)].mean(axis=0) for j in range(k)]
        pairs = zip(offsets, covariances(kept), strict=True)
        lengths = [u @ np.linalg.solve(C, u) for u, C in pairs]
        lengths = np.array(lengths) - (
            rule.excess if kept.all() else rule.typical / np.bincount(y[kept])
        )
        if pooling < 1:
            lengths = (1.5 * p + 2) * np.log(p / 2 + 2 + lengths.clip(0) * p / rule.typical)
        return -(lengths + np.linalg.slogdet(covariances(y >= 0))[1]) / 2

    for found, row in zip(scores.T, (0, 9), strict=True):
        wanted = expected(Z[row], (Z[row] != Z).any(axis=1))
        assert_close(found - found[0], wanted - wanted[0])
    found, wanted = rule.scores(Z[:1] + 1)[:, 0], expected(Z[0] + 1, y >= 0)
    assert_close(found - found[0], wanted - wanted[0])


def test_subspaces_leave_out_a_point():
    Z, y = clouds([4, 9])
    rule = Subspaces.of(ClassStatistics.of_blocks([(Z, y)], 2, 6).moment_factors(), 7.0)
    moments = Z[1:4].T @ Z[1:4] / 4, Z[4:].T @ Z[4:] / 9
    costs = np.array([Z[0] @ np.linalg.solve(np.eye(6) + 7 * S, Z[0]) for S in moments])
    assert_close(rule.left_out(Z[:1], y[:1], np.array([1 / 4]))[:, 0], 1 - costs / (Z[0] @ Z[0]))


@pytest.mark.parametrize("pooling", [1.0, 0.2])
def test_log_densities_are_those_of_gaussians(pooling):
    Z, y = clouds([20, 20])
    rule, _ = RDA.at_ridge(Eigenbasis(ClassStatistics.of_blocks([(Z, y)], 2, 6)), 0.3, own=True)
    own = [np.cov(Z[y == j].T) for j in range(2)]
    shared = sum(own) / 2 + 0.3 * np.eye(6)
    expected = [
        multivariate_normal(Z[y == j].mean(axis=0), pooling * shared + (1 - pooling) * C).logpdf(Z)
        for j, C in enumerate(own)
    ]
    rule = replace(rule, pooling=pooling)
    found = rule.log_peaks() - rule.distances(Z) / 2
    assert_close(found - 3 * np.log(2 * np.pi), np.array(expected))


def test_any_codes_get_a_calibrated_classifier():
    Z, y = clouds([1500] * 4, p=3)
    blocks = [(Z[start::12], y[start::12]) for start in range(3)]
    fitted = fit_classifier(blocks, (4, 3), 3.0, "auto")
    assert fitted["choice_"]["classifier"] == "gaussian"
    classifier = Classifier.from_state(fitted["classifier_"])
    chances = np.exp(classifier.log_probabilities(Z[5::6]))
    accuracy = np.mean(chances.argmax(axis=1) == y[5::6])
    assert chances.max(axis=1).mean() == pytest.approx(accuracy, abs=0.04)
    assert fitted["choice_"]["validation_accuracy"] == pytest.approx(accuracy, abs=0.05)
    padded = replace(classifier, counts=np.insert(classifier.counts, 1, 0))
    assert_close(np.exp(padded.log_probabilities(Z[5::6])), np.insert(chances, 1, 0, axis=1))
