"""A calibrated rule on codes: how it is chosen, what it computes, and how it is stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ctrlfast._arrays import Array, asarray_like, namespace
from ctrlfast._classifier.points import Points, drawn_by_weight
from ctrlfast._classifier.sample import ValidationSample
from ctrlfast._classifier.subspaces import Subspaces
from ctrlfast._classifier.validation import CLEAR, RuleTrial, best_gaussians, try_subspaces
from ctrlfast._stats.rda import RDA, logsumexp
from ctrlfast._stats.statistics import ClassStatistics, Eigenbasis

CLASSIFIERS = ("auto", "subspace", "gaussian")
# Fewer validation rows than this cannot show that a model is at chance.
_TELLING_ROWS = 20


@dataclass(frozen=True)
class Classifier:
    """Rules for the classes that have rows. They read the leading coordinates of a code."""

    subspaces: Subspaces
    gaussians: RDA | None  # where there are any, they predict
    inverse_temperature: float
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
        logits = (self.gaussians or self.subspaces).scores(self._used(Z)) * self.inverse_temperature
        seen = np.flatnonzero(self.counts)
        if self.gaussians:
            logits += asarray_like(np.log(self.counts[seen, None]), Z)
        if len(seen) == len(self.counts):
            return logits.T
        padded = namespace(Z).full((len(self.counts), len(Z)), -np.inf)
        padded[asarray_like(seen, Z)] = logits
        return padded.T

    def log_probabilities(self, Z: Array) -> Array:
        logits = self.logits(Z)
        logits -= logits.max(axis=1, keepdims=True)
        return logits - logsumexp(logits)

    def familiarity(self, Z: Array) -> Array:
        """(n,) what `score_samples` returns. Subspaces are blind to length, so Gaussians count."""
        Z = self._used(Z)
        scores = self.subspaces.familiarity(self.subspaces.scores(Z))
        if self.gaussians:
            scores += self.gaussians.familiarity(self.gaussians.distances(Z))
        return scores

    def _used(self, Z: Array) -> Array:
        return Z[:, : self.subspaces.factors.shape[1]].astype(np.float64)


def describe(subspaces: RuleTrial, chosen: RuleTrial, counts: np.ndarray) -> dict[str, Any]:
    """`classifier_`, as a tree of arrays, and `choice_`, where the `chosen` rule predicts."""
    gaussians = chosen.rule if isinstance(chosen.rule, RDA) else None
    total = chosen.weights.sum()
    drawn = drawn_by_weight(chosen.weights[: len(subspaces.weights)])
    held_out = subspaces.familiarity[drawn] + (chosen.familiarity[drawn] if gaussians else 0)
    return {
        "classifier_": {
            "subspaces": dict(vars(subspaces.rule)),
            "gaussians": gaussians and dict(vars(gaussians)),
            "sharpness": chosen.inverse_temperature,
            "counts": counts,
            "held_out_scores": held_out if total else None,
        },
        "choice_": {
            "classifier": "gaussian" if gaussians else "subspace",
            "pooling": gaussians and gaussians.pooling,
            "validation_rows": round(total),
            "validation_accuracy": float(chosen.weights @ chosen.right / total) if total else None,
            "balanced_accuracy": chosen.balanced if total else None,
        },
    }


def fit_classifier(
    blocks: Iterable[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int], alpha: float, name: str
) -> dict[str, Any]:
    """`classifier_`, `choice_` and `class_moments_`, from blocks of codes and class indices.

    The codes are on the host. `shape` is (k, d), `alpha` is d/ε², and `name` is in `CLASSIFIERS`.
    """
    sample = ValidationSample.empty(shape[1])

    def sampled() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        nonlocal sample
        for block in blocks:
            sample = sample.offered(*block)
            yield block

    statistics = ClassStatistics.of_blocks(sampled(), *shape)
    counts, rule = statistics.counts, Subspaces.of(statistics.moment_factors(), alpha)
    points = Points.of(sample, counts)
    chosen = subspaces = try_subspaces(rule, counts, points)
    if name != "subspace":
        gaussians = best_gaussians(Eigenbasis(statistics), points)
        chosen = gaussians if name == "gaussian" or gaussians.beats(subspaces, CLEAR) else subspaces
    moments = np.stack([L.T @ L for L in statistics.moment_rows()])
    return describe(subspaces, chosen, counts) | {"class_moments_": moments}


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
