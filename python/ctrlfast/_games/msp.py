"""CTRL-MSP: a linear encoder that makes the classes' subspaces orthogonal, and its decoder."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._exact.advice import advise
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.solve import MomentGame
from ctrlfast._games import gdmax
from ctrlfast._games.linear import LinearEstimator, apply_to_rows, multiply
from ctrlfast._memory import check_memory
from ctrlfast._rows import spans
from ctrlfast._validation import (
    beside,
    check_integer,
    check_rows,
    float_type,
    labels_at,
    make_generator,
)

_SCORES_AT_ONCE = 2**22


class CTRLMSP(ClassifierMixin, LinearEstimator):
    """Closed-loop transcription of multiple subspaces (Pai et al., arXiv 2206.09120).

    The encoder maximises the rate reduction of its codes, with a mean squared norm of at most 1
    in each class. At the equilibrium the classes' codes fill orthogonal subspaces evenly, and
    the decoder maps them back. Subspaces pass through the origin: nothing is centred.

    X may be an array, a DataFrame, a memory map, a SciPy sparse matrix, or a CuPy or Dask array.

    Parameters
    ----------
    n_components : the code size d. None is the number of features, up to 128.
    eps_sq : ε², the squared precision of the coding rate.
    solver : "exact" reaches the equilibrium from class moments, in one pass over X, and is what
        "auto" picks. "gdmax" is the paper's algorithm.
    rank : the dimension of the class subspaces, as one number or one per class. "auto" looks for
        a gap in each spectrum, and None keeps all of it.
    ridge : what the exact solver adds to every eigenvalue of every class, in units of the mean
        squared entry of X. "auto" is 0 if all classes have low rank, and otherwise 1.
    sketch_size : the width of the sketch that stands for each class's D×D moment. None keeps the
        moments. "auto" keeps them up to 1 GiB, and past that uses 2⌈d/k⌉ + 10.
    batch_size, epochs, decoder_steps, encoder_lr, decoder_lr : GDMax's schedule.
    backend : "auto", "native" or "reference", as for the rates.
    random_state : seeds GDMax and the sketch. The exact solver repeats its result without one.
    verbose : show GDMax's progress.

    Attributes
    ----------
    encoder_ : F, (d, D).
    decoder_ : G, (D, d).
    classes_, class_count_, ranks_ : the sorted labels, and each one's rows and rank in the data.
    optimality_gap_ : how far Q is below its upper bound, as a fraction of it. 0 at an equilibrium,
        and None where no encoder can reach the bound.
    history_ : arrays "Q" and "C", with an entry per encoder step or per round of the solver.
    ridge_ : the ridge that was used.
    class_factors_ : (k, q, d). Each class's principal axes among the codes, times their deviations.
    moments_ : the sums that `partial_fit` adds to. Nothing else needs them once `encoder_` exists.
    """

    _labelled = True
    _solved = (*LinearEstimator._solved, "class_count_", "class_factors_", "ridge_")

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to rows X with labels y. If this fails, the estimator stays as it was."""
        return self._fit(X, y)

    @available_if(LinearEstimator._can_stream)
    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add rows to those seen so far. Chunks may come in any order, and hold any classes.

        The game is solved, and its warnings are given, when the model is next used. Once
        `classes` has been passed, other labels are refused.
        """
        return self._partial_fit(X, y, classes)

    def predict(self, X: Any) -> Array:
        """The class whose codes describe each row's code in the fewest bits."""
        check_is_fitted(self)
        X = check_rows(self, X, reset=False, large=True)
        # By Woodbury's identity, zᵀ(I + α LᵀL)⁻¹z = ‖z‖² - ‖weights z‖² for orthogonal rows L.
        factors = self.class_factors_
        variances = (factors**2).sum(axis=2, keepdims=True)
        weights = factors / (variances + self.eps_sq / factors.shape[2]) ** 0.5
        seen = np.flatnonzero(self.class_count_)
        return apply_to_rows(_classify, X, self.encoder_, weights[seen], self.classes_[seen])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`."""
        weights = None if sample_weight is None else to_host(sample_weight)
        return float(accuracy_score(to_host(y), to_host(self.predict(X)), sample_weight=weights))

    def sample(self, n: int, label: Any = None, *, random_state: Any = None) -> Array:
        """Decode `n` Gaussian codes with the second moment of class `label`, giving (n, D) rows.

        With no label, each row's class is drawn at its frequency in the training data.
        """
        check_is_fitted(self)
        check_integer("n", n)
        factors, decoder = self.class_factors_, self.decoder_
        check_memory(n * sum(decoder.shape) * decoder.itemsize, f"{n} samples", "ask for fewer")
        generator = make_generator(random_state)
        seen = self.classes_[self.class_count_ > 0].tolist()
        if label is None:
            owners = generator.choice(
                len(factors), n, p=self.class_count_ / self.class_count_.sum()
            )
        elif np.ndim(label) == 0 and label in seen:
            owners = np.full(n, self.classes_.tolist().index(label))
        else:
            raise ValueError(f"label must be one of the fitted classes {seen}, not {label!r}")
        draws = beside(generator.standard_normal((n, factors.shape[1])), factors)
        codes = namespace(factors).empty((n, factors.shape[2]), decoder.dtype)
        for j in np.unique(owners).tolist():
            rows = beside(np.flatnonzero(owners == j), factors)
            codes[rows] = draws[rows] @ factors[j]
        return codes @ decoder.T

    def _check_classes(self, classes: np.ndarray) -> None:
        if len(classes) < 2:
            raise ValueError("y holds one class, and CTRLMSP needs two or more: use CTRLSSP")
        if np.ndim(self.rank) and len(self.rank) != len(classes):
            raise ValueError(f"rank has {len(self.rank)} entries for {len(classes)} classes")

    def _game(self, moments: Moments, dtype: np.dtype) -> MomentGame:
        seen = np.flatnonzero(moments.counts)
        if len(seen) < 2:
            raise NotFittedError("partial_fit has seen only one class: give it rows of another")
        self._check_classes(self.classes_)
        rank = np.asarray(self.rank)[seen] if np.ndim(self.rank) else self.rank
        settings = self._code_size(), float(self.eps_sq), rank, self.backend
        return MomentGame(moments.select(seen), dtype, *settings)

    def _solve(self, moments: Moments, dtype: np.dtype) -> dict[str, Any]:
        game = self._game(moments, dtype)
        solution = game.solve(self.ridge)
        attributes = _describe(game, moments.counts, solution.encoder[: solution.used])
        seen = np.flatnonzero(moments.counts)
        variances = to_host((attributes["class_factors_"] ** 2).sum(axis=2))[seen]
        for line in advise(game, solution, variances, self.classes_[seen], self.ridge != "auto"):
            warnings.warn(line, stacklevel=4)
        if not solution.converged:
            line = "Q was still rising when the solver stopped. A larger ridge converges faster."
            warnings.warn(line, ConvergenceWarning, stacklevel=4)
        history = {"Q": np.array(solution.history), "C": np.zeros(len(solution.history))}
        return attributes | {
            "encoder_": solution.encoder,
            "history_": history,
            "ridge_": solution.ridge,
        }

    def _play(self, X: Array, labels: np.ndarray, moments: Moments) -> dict[str, Any]:
        game = self._game(moments, float_type(X))
        F, G, history = gdmax.solve_msp(X, labels, len(game.ranks), game.d, gdmax.Settings.of(self))
        played = {"encoder_": F, "decoder_": G, "history_": history, "ridge_": 0.0}
        return _describe(game, moments.counts, F) | played

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # A subspace holds x and -x alike, so blobs around the origin cannot be told apart.
        tags.classifier_tags.poor_score = True
        return tags


def _describe(game: MomentGame, counts: np.ndarray, F: Array) -> dict[str, Any]:
    """The attributes that follow from the encoder's leading rows F. Empty classes get zeros."""
    own, decoder = game.decode(F)
    factors = game.xp.zeros((len(counts), *own.shape[1:]))
    ranks = np.zeros_like(counts)
    seen = np.flatnonzero(counts)
    factors[seen], ranks[seen] = own, game.ranks
    return {
        "decoder_": decoder,
        "ranks_": ranks,
        "class_count_": counts,
        "class_factors_": factors,
        "optimality_gap_": game.gap(F),
    }


def _classify(X: Array, encoder: Array, weights: Array, classes: np.ndarray) -> Array:
    codes = multiply(X, encoder)
    k, q, d = weights.shape
    flat = beside(weights, codes).reshape(k * q, d)
    best = namespace(codes).empty(len(codes), np.intp)
    for rows in spans(len(codes), max(1, _SCORES_AT_ONCE // (k * q))):
        scores = ((codes[rows] @ flat.T) ** 2).reshape(-1, k, q).sum(axis=2)
        # Classes with equal code moments tie. The first one wins, whatever the rounding.
        best[rows] = (scores >= (1 - 1e-12) * scores.max(axis=1, keepdims=True)).argmax(axis=1)
    return labels_at(classes, best)
