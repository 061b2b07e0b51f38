"""A calibrated rule on codes: how it is chosen, what it computes, and how it is stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._classifier.rules import Subspaces
from ctrlfast._classifier.sample import Sample
from ctrlfast._classifier.validation import CLEAR, Points, Trial, best_gaussians, try_subspaces
from ctrlfast._data.validation import beside
from ctrlfast._stats.rda import RDA
from ctrlfast._stats.statistics import ClassStatistics

CLASSIFIERS = ("auto", "subspace", "gaussian")
_DRAWN = 512
# Fewer validation rows than this cannot show that a model is at chance.
_TELLING_ROWS = 20


@dataclass(frozen=True)
class Classifier:
    """Rules for the classes that have rows. They read the leading coordinates of a code."""

    subspaces: Subspaces
    gaussians: RDA | None  # where there are any, they predict
    sharpness: float
    counts: np.ndarray  # (k,) with 0 for a class that was only declared

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        gaussians = state["gaussians"] and RDA(**state["gaussians"])
        return cls(Subspaces(**state["subspaces"]), gaussians, state["sharpness"], state["counts"])

    @property
    def width(self) -> int:
        """The numbers that scoring one code takes."""
        return self.subspaces.width + (self.gaussians.width if self.gaussians else 0)

    def logits(self, Z: Array) -> Array:
        """(n, k) log-probabilities, up to a constant in each row."""
        logits = (self.gaussians or self.subspaces).scores(self._used(Z)) * self.sharpness
        seen = np.flatnonzero(self.counts)
        if self.gaussians:
            logits += beside(np.log(self.counts[seen, None]), Z)
        if len(seen) == len(self.counts):
            return logits.T
        padded = namespace(Z).full((len(self.counts), len(Z)), -np.inf)
        padded[beside(seen, Z)] = logits
        return padded.T

    def log_probabilities(self, Z: Array) -> Array:
        xp, logits = namespace(Z), self.logits(Z)
        logits -= logits.max(axis=1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))

    def familiarity(self, Z: Array) -> Array:
        """(n,) minus the log of the share of a code's energy that its best subspace misses.

        That is blind to length, so the distance from the nearest Gaussian counts too.
        """
        xp, Z = namespace(Z), self._used(Z)
        scores = -xp.log(xp.maximum(1 - self.subspaces.scores(Z).max(axis=0), 1e-16))
        if self.gaussians:
            nearest = xp.maximum(self.gaussians.distances(Z).min(axis=0), 0)
            scores -= 2 * xp.log1p(nearest / self.gaussians.typical)
        return scores

    def _used(self, Z: Array) -> Array:
        return Z[:, : self.subspaces.factors.shape[1]].astype(np.float64)


def describe(subspaces: Subspaces, trial: Trial, counts: np.ndarray) -> dict[str, Any]:
    """`classifier_`, as a tree of arrays, and `choice_`, for the rule of `trial`."""
    gaussians = trial.rule if isinstance(trial.rule, RDA) else None
    return {
        "classifier_": {
            "subspaces": dict(vars(subspaces)),
            "gaussians": gaussians and dict(vars(gaussians)),
            "sharpness": trial.sharpness,
            "counts": counts,
        },
        "choice_": {
            "classifier": "gaussian" if gaussians else "subspace",
            "pooling": gaussians and gaussians.pooling,
            "validation_rows": len(trial.right),
            "validation_accuracy": float(trial.right.mean()) if len(trial.right) else None,
            "balanced_accuracy": trial.balanced if len(trial.right) else None,
        },
    }


def released_classifier(factors: Array, alpha: float, counts: np.ndarray) -> dict[str, Any]:
    """`classifier_` and `choice_` where no row is left, as in format 1.

    `factors` are orthogonal rows L_j, with L_jᵀL_j the second moment of class j's codes. The
    subspace rule is calibrated on Gaussian codes with those moments.
    """
    factors = [to_host(factors[j]) for j in np.flatnonzero(counts).tolist()]
    seen, rng = counts[counts > 0], np.random.default_rng(0)
    labels = rng.choice(len(seen), _DRAWN, p=seen / seen.sum())
    codes = np.array([rng.standard_normal(len(factors[j])) @ factors[j] for j in labels])
    points = Points(codes, labels, np.zeros_like(labels))
    subspaces = Subspaces.of(factors, alpha)
    trial = try_subspaces(subspaces, seen, points)
    return describe(subspaces, replace(trial, right=trial.right[:0]), counts)


def fit_classifier(
    blocks: Iterable[tuple[np.ndarray, np.ndarray]],
    shape: tuple[int, int],
    alpha: float,
    name: str,
    held_out: tuple[np.ndarray, np.ndarray] | None = None,
) -> dict[str, Any]:
    """`classifier_` and `choice_`, from blocks of codes on the host with their class indices.

    `shape` is (k, d), `alpha` is d/ε², and `name` is one of `CLASSIFIERS`. Rules are tried on some
    of those codes, or on others that are `held_out`.
    """
    sample = Sample.empty(shape[1])

    def sampled() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        nonlocal sample
        for block in blocks:
            sample = sample.offered(*block)
            yield block

    statistics = ClassStatistics.of_blocks(sampled(), *shape)
    counts = statistics.counts
    points = Points.of(sample, counts)
    if held_out is not None:
        points = Points(*held_out, np.zeros_like(held_out[1]))
    subspaces = Subspaces.of(statistics.moment_factors(), alpha)
    trial: Trial = try_subspaces(subspaces, counts, points)
    if name != "subspace":
        gaussians = best_gaussians(statistics, points)
        trial = gaussians if name == "gaussian" or gaussians.beats(trial, errors=CLEAR) else trial
    return describe(subspaces, trial, counts)


def at_chance(choice: dict[str, Any], counts: np.ndarray) -> str | None:
    """The start of a warning, if guessing might do as well. A rare class counts like any other."""
    n, balanced, k = choice["validation_rows"], choice["balanced_accuracy"], len(counts)
    if n < _TELLING_ROWS or k < 2:
        return None
    tried = np.maximum(n * counts / counts.sum(), 1)
    error = np.sqrt((1 - 1 / k) / k * np.mean(1 / tried) / min(k, n))
    if balanced - 1 / k > min(3 * error, 0.3 * (1 - 1 / k)):
        return None
    return (
        f"The model is no better than chance: its balanced accuracy on {n} validation rows is "
        f"{balanced:.1%}, and guessing gets {1 / k:.1%}."
    )
