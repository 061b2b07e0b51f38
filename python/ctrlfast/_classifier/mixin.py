"""The methods that every estimator with a classifier on its codes has."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._classifier.model import Classifier
from ctrlfast._data.kinds import as_labels
from ctrlfast._data.rows import by_blocks
from ctrlfast._data.validation import comparable_labels, host_labels, labels_at
from ctrlfast._stats.rda import logsumexp


class CodeClassifier(ClassifierMixin):
    """An estimator sets `classes_` and `classifier_`, and defines `_map_codes`."""

    classes_: np.ndarray
    classifier_: Any

    def _map_codes(self, X: Any, function: Callable[..., Array], *arguments: Any) -> Array:
        """`function(Z, *arguments)` for the codes Z of X, which may be taken a block at a time."""
        raise NotImplementedError

    @property
    def held_out_scores_(self) -> np.ndarray:
        """``score_samples`` of some training rows, as if those had been left out."""
        if (scores := self.classifier_.get("held_out_scores")) is None:
            raise AttributeError(
                "this model has no held_out_scores_: an earlier release fitted it, or no class "
                "has two different rows"
            )
        return scores

    def _score(self, X: Any, method: Callable[..., Array], *arguments: Any) -> Array:
        check_is_fitted(self)
        classifier = Classifier.from_state(self.classifier_)
        return self._map_codes(X, _in_blocks, method, classifier, *arguments)

    def predict(self, X: Any) -> Array:
        """The most probable class of each row, from its code alone.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n,)
            Labels from ``classes_``.
        """
        check_is_fitted(self)
        return self._score(X, _labels, self.classes_)

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, calibrated on the validation rows.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n, k)
            A column for each of ``classes_``.
        """
        return self._score(X, _probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of ``predict_proba``, which does not underflow.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n, k)
            A column for each of ``classes_``.
        """
        return self._score(X, Classifier.log_probabilities)

    def decision_function(self, X: Any) -> Array:
        """The log-odds of each class against the rest.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n, k) or (n,)
            With two classes, only those of the second.
        """
        return self._score(X, _log_odds)

    def score_samples(self, X: Any) -> Array:
        """How well the best class describes each row.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n,)
            Outliers and rows of unseen classes score low. Compare with ``held_out_scores_``.
        """
        return self._score(X, Classifier.familiarity)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of ``predict``.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.
        y : array-like of shape (n,)
            Their true labels.
        sample_weight : array-like of shape (n,), optional
            What each row counts for.

        Returns
        -------
        float
            The share of rows that are classified rightly.
        """
        weights = None if sample_weight is None else as_labels(sample_weight, "sample_weight")
        labels = comparable_labels(host_labels(y), to_host(self.predict(X)))
        return float(accuracy_score(*labels, sample_weight=weights))


def _in_blocks(Z: Array, method: Callable, classifier: Classifier, *arguments: Any) -> Array:
    return by_blocks(lambda codes: method(classifier, codes, *arguments), Z, 4 * classifier.width)


def _labels(classifier: Classifier, Z: Array, classes: np.ndarray) -> Array:
    return labels_at(classes, classifier.logits(Z).argmax(axis=1))


def _probabilities(classifier: Classifier, Z: Array) -> Array:
    return namespace(Z).exp(classifier.log_probabilities(Z))


def _log_odds(classifier: Classifier, Z: Array) -> Array:
    xp, logs = namespace(Z), classifier.log_probabilities(Z)
    if logs.shape[1] < 3:
        return logs[:, -1] - logs[:, 0]
    # The best class's rest is summed apart, since 1 - p would round to 0.
    best, others = (xp.arange(len(Z)), logs.argmax(axis=1)), logs.copy()
    others[best] = -np.inf
    rest = xp.log1p(-xp.exp(others))
    rest[best] = logsumexp(others)[:, 0]
    return logs - rest
