"""A calibrated rule on codes: how it is chosen, what it computes, and how it is stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._classifier.rules import Gaussians, Subspaces
from ctrlfast._classifier.sample import Sample
from ctrlfast._classifier.statistics import Statistics
from ctrlfast._classifier.validation import Points, Trial, best_gaussians, try_subspaces
from ctrlfast._validation import beside

CLASSIFIERS = ("auto", "subspace", "gaussian")
_RULES = {"subspace": Subspaces, "gaussian": Gaussians}
_DRAWN = 512
# Fewer validation rows than this cannot show that a model is at chance.
_TELLING_ROWS = 20


@dataclass(frozen=True)
class Classifier:
    rule: Subspaces | Gaussians  # of the classes that have rows
    sharpness: float
    counts: np.ndarray  # (k,) with 0 for a class that was only declared

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(_RULES[state["name"]](**state["rule"]), state["sharpness"], state["counts"])

    def state(self) -> dict[str, Any]:
        """A tree of arrays and numbers, as files hold."""
        return {**vars(self), "name": _name(self.rule), "rule": dict(vars(self.rule))}

    def logits(self, Z: Array) -> Array:
        """(n, k) log-probabilities, up to a constant in each row."""
        logits = self.rule.scores(Z) * self.sharpness
        seen = np.flatnonzero(self.counts)
        if isinstance(self.rule, Gaussians):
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
        """(n,) the best class's score."""
        return self.rule.scores(Z).max(axis=0)


def describe(trial: Trial, counts: np.ndarray, tested: Trial | None = None) -> dict[str, Any]:
    """`classifier_` and `choice_`. The accuracy is that of `tested`, if `trial` is too hopeful."""
    right = (tested or trial).right
    choice = {
        "classifier": _name(trial.rule),
        "pooling": trial.rule.pooling if isinstance(trial.rule, Gaussians) else None,
        "validation_rows": len(right),
        "validation_accuracy": float(right.mean()) if len(right) else None,
    }
    return {
        "classifier_": Classifier(trial.rule, trial.sharpness, counts).state(),
        "choice_": choice,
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
    trial = try_subspaces(Subspaces.of(factors, alpha), seen, alpha, points)
    return describe(replace(trial, right=trial.right[:0]), counts)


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

    statistics = Statistics.of_blocks(sampled(), *shape)
    counts = statistics.counts
    points = Points.of(sample, counts)
    if held_out is not None:
        points = Points(*held_out, np.zeros_like(held_out[1]))
    trials = []
    if name != "gaussian":
        rule = Subspaces.of(statistics.moment_factors(), alpha)
        trials.append(try_subspaces(rule, counts, alpha, points))
    if name != "subspace":
        trials.append(best_gaussians(statistics, points))
    return describe(trials[-1] if trials[-1].beats(trials[0], errors=1) else trials[0], counts)


def at_chance(choice: dict[str, Any], counts: np.ndarray) -> str | None:
    """The start of a warning, if always naming the commonest class might do as well."""
    n, accuracy = choice["validation_rows"], choice["validation_accuracy"]
    chance = counts.max() / counts.sum()
    # The probability that guessing gets as many right. Where it gets all, nothing can be told.
    if n < _TELLING_ROWS or chance**n > 0.01:
        return None
    if special.bdtrc(round(accuracy * n) - 1, n, chance) < 0.01:
        return None
    return (
        f"The model is no better than chance: it gets {accuracy:.0%} of {n} validation rows right, "
        f"and the commonest class holds {chance:.0%} of the rows."
    )


def _name(rule: Subspaces | Gaussians) -> str:
    return "gaussian" if isinstance(rule, Gaussians) else "subspace"
