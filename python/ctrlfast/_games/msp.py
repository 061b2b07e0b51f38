"""CTRL-MSP: a linear encoder that makes the classes' subspaces orthogonal, and its decoder."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, asarray_like, float_type, namespace
from ctrlfast._classifier.mixin import CodeClassifier
from ctrlfast._classifier.model import CLASSIFIERS, Classifier
from ctrlfast._data import parameters
from ctrlfast._data.rows import map_rows
from ctrlfast._exact import codes
from ctrlfast._exact.advice import advise
from ctrlfast._exact.earlier_formats import Format1Fit, released_classifier
from ctrlfast._exact.fit import Fit
from ctrlfast._exact.held_out import cross_validated_scores
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.objective import Objective
from ctrlfast._exact.solve import Solution
from ctrlfast._games import gdmax
from ctrlfast._games.linear import LinearEstimator, multiply, solved
from ctrlfast._io.saving import fitted_attributes
from ctrlfast._util.memory import check_memory
from ctrlfast._util.table import format_table


@parameters.declared
class CTRLMSP(CodeClassifier, LinearEstimator):
    """A linear encoder, decoder and classifier that make the classes' subspaces orthogonal.

    This is closed-loop transcription of multiple subspaces (Pai et al., arXiv 2206.09120). The
    encoder maximises the rate reduction of its codes, with a mean squared norm of at most 1 in each
    class. At the equilibrium the classes' codes fill orthogonal subspaces evenly, and the decoder
    maps them back. Subspaces pass through the origin: nothing is centred. Data that has no
    subspaces gets a ridge and a Gaussian classifier, both chosen by validation.

    X may be an array, a DataFrame, a memory map, a SciPy sparse matrix, or a CuPy or Dask array.

    Parameters
    ----------
    n_components : int or None, default=None
        The size d of a code. None is the number of features D, up to 128.
    eps_sq : float, default=1.0
        ε², the squared precision of the coding rate.
    solver : {"auto", "exact", "gdmax"}, default="auto"
        "exact" solves the game from class moments, in one pass over X, and is what "auto" picks.
        "gdmax" is the paper's gradient algorithm.
    rank : int, sequence of int, None or "auto", default="auto"
        The dimension of the class subspaces, as one number or one for each class. None keeps every
        direction. "auto" finds the ranks if the classes have any, and is otherwise None.
    ridge : float or "auto", default="auto"
        What the exact solver adds to every eigenvalue of every class, in units of the mean squared
        entry of X. "auto" is 0 for subspaces or a given rank, and is otherwise validated.
    sketch_size : int, None or "auto", default="auto"
        The width of the sketch that stands for each class's D×D moment. None keeps the moments.
        "auto" keeps them up to 1 GiB, and past that uses 2⌈d/k⌉ + 10 for k classes.
    batch_size : int, default=50
        The rows in a batch of GDMax.
    epochs : int, default=2
        GDMax's passes over X.
    decoder_steps : int, default=1000
        GDMax's steps of the decoder for each step of the encoder.
    encoder_lr, decoder_lr : float, default=1e-2 and 1e-3
        GDMax's learning rates.
    backend : {"auto", "native", "reference"}, default="auto"
        What computes the rates.
    random_state : int, generator or None, default=None
        Seeds GDMax and the sketch. The exact solver repeats its result without one.
    verbose : bool, default=False
        Whether to show GDMax's progress.
    classifier : {"auto", "subspace", "gaussian"}, default="auto"
        "subspace" picks the nearest subspace of the codes. "gaussian" is regularised discriminant
        analysis, which also sees means and lengths. "auto" follows the regime of the data.

    Attributes
    ----------
    encoder_ : array of shape (d, D)
        F, which encodes rows as X Fᵀ.
    decoder_ : array of shape (D, d)
        G, which decodes codes as Z Gᵀ.
    classes_ : ndarray of shape (k,)
        The sorted labels.
    class_count_, ranks_ : ndarray of shape (k,)
        Each class's number of rows, and its rank in the data.
    ridge_ : float
        The ridge that was used.
    choice_ : dict
        The regime of the data, what was chosen for it, and the accuracy on the validation rows.
    held_out_scores_ : ndarray of shape (m,)
        ``score_samples`` of up to a few hundred training rows, each from a model that has not seen
        it. A low quantile is a threshold for outliers. The first read costs up to five solves, and
        needs ``moments_``. Without that, or after GDMax, it is a rougher estimate.
    optimality_gap_ : float or None
        How far Q is below its upper bound, as a fraction of it. It is 0 at an equilibrium, and None
        where no encoder can reach the bound.
    history_ : dict
        The arrays "Q" and "C", with an entry for each encoder step or round of the solver.
    classifier_ : dict
        The arrays of the calibrated classifier.
    class_factors_ : array of shape (k, q, d)
        Each class's principal axes among the codes, times their standard deviations.
    moments_ : dict
        What ``partial_fit`` adds to: sums, the rows of small classes, and up to 1,024 other rows of
        X for validation. It may be deleted once ``encoder_`` has been read.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> X, y = cf.datasets.make_subspaces(100, 50, [3, 4, 5], random_state=0)
    >>> model = cf.CTRLMSP(40).fit(X, y)
    >>> model.choice_["regime"], model.ranks_.tolist(), model.score(X, y)
    ('independent subspaces', [3, 4, 5], 1.0)
    >>> model.transform(X).shape
    (300, 40)
    """

    __module__ = "ctrlfast"
    _labelled = True
    class_count_, class_factors_ = solved("class_count_"), solved("class_factors_")
    ridge_, choice_, classifier_ = solved("ridge_"), solved("choice_"), solved("classifier_")

    _: KW_ONLY
    classifier: str = parameters.choice(*CLASSIFIERS)

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to rows X with labels y. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.
        y : array-like of shape (n,)
            Their labels.

        Returns
        -------
        CTRLMSP
            This estimator.
        """
        return self._fit(X, y)

    @available_if(LinearEstimator._can_stream)
    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add rows to those seen so far. Chunks may come in any order, and hold any classes.

        The game is solved, and its warnings are given, when the model is next used.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.
        y : array-like of shape (n,)
            Their labels.
        classes : array-like, optional
            All labels of the stream. Once they have been given, others are refused.

        Returns
        -------
        CTRLMSP
            This estimator.
        """
        return self._partial_fit(X, y, classes)

    @cached_property
    def held_out_scores_(self) -> np.ndarray:
        """``score_samples`` of some training rows, as if those had been left out."""
        scores = super().held_out_scores_
        if "moments_" not in vars(self) or self.solver == "gdmax":
            return scores
        fit = self._pose(self._moments(), self.encoder_.dtype)
        return cross_validated_scores(fit, fitted_attributes(self))

    def summary(self) -> str:
        """The regime that the data was found to be in, and what the fit chose for it.

        Returns
        -------
        str
            A line and a table, to print.
        """
        check_is_fitted(self)
        choice = self.choice_
        rows = [
            ("ranks", f"{self.ranks_[self.class_count_ > 0].min()} to {self.ranks_.max()}"),
            ("ridge", self.ridge_),
            ("classifier", choice["classifier"]),
            ("pooling", choice["pooling"]),
            ("optimality gap", self.optimality_gap_),
            ("validation rows", choice["validation_rows"]),
            ("validation accuracy", choice["validation_accuracy"]),
        ]
        table = format_table(("setting", "value"), [row for row in rows if row[1] is not None])
        return f"Regime: {choice.get('regime', 'not recorded by an earlier release')}.\n\n{table}"

    def _map_codes(self, X: Any, function: Callable[..., Array], *arguments: Any) -> Array:
        return map_rows(_of_codes, self._rows(X), self.encoder_, function, *arguments)

    def sample(self, n: int, label: Any = None, *, random_state: Any = None) -> Array:
        """Draw new rows, by decoding Gaussian codes with the second moment of a class.

        Parameters
        ----------
        n : int
            How many rows.
        label : optional
            Their class. By default each row's is drawn at its frequency in the training data.
        random_state : int, generator or None, default=None
            Seeds the draw.

        Returns
        -------
        array of shape (n, D)
            The rows.
        """
        check_is_fitted(self)
        parameters.check_integer("n", n)
        factors, decoder = self.class_factors_, self.decoder_
        size = n * sum(decoder.shape) * decoder.itemsize
        check_memory(size, f"{n} samples", "ask for fewer", decoder)
        generator = parameters.make_generator(random_state)
        seen = self.classes_[self.class_count_ > 0].tolist()
        if label is None:
            owners = generator.choice(
                len(factors), n, p=self.class_count_ / self.class_count_.sum()
            )
        elif np.ndim(label) == 0 and label in seen:
            owners = np.full(n, self.classes_.tolist().index(label))
        else:
            raise ValueError(f"label must be one of the fitted classes {seen}, not {label!r}")
        draws = asarray_like(generator.standard_normal((n, factors.shape[1])), factors)
        Z = namespace(factors).empty((n, factors.shape[2]), decoder.dtype)
        for j in np.unique(owners).tolist():
            rows = asarray_like(np.flatnonzero(owners == j), factors)
            Z[rows] = draws[rows] @ factors[j]
        return Z @ decoder.T

    def _check_classes(self, classes: np.ndarray) -> None:
        if len(classes) < 2:
            raise ValueError("y holds one class, and CTRLMSP needs two or more: use CTRLSSP")
        if np.ndim(self.rank) and len(self.rank) != len(classes):
            raise ValueError(f"rank has {len(self.rank)} entries for {len(classes)} classes")

    def _pose(self, moments: Moments, dtype: np.dtype) -> Fit:
        seen = np.flatnonzero(moments.counts)
        if len(seen) < 2:
            raise NotFittedError("partial_fit has seen only one class: give it rows of another")
        self._check_classes(self.classes_)
        objective = Objective(self._code_size(), float(self.eps_sq), self.backend)
        size = 2 * objective.d * self.n_features_in_ * dtype.itemsize
        like = moments.kept(seen[0])
        check_memory(size, "the encoder and decoder", "pass a smaller n_components", like)
        rank = np.asarray(self.rank)[seen] if np.ndim(self.rank) else self.rank
        kind = Fit if moments.sample else Format1Fit
        settings = objective, dtype, rank, self.ridge, self.classifier
        return kind(moments.select(seen), moments.counts, *settings)

    def _solve(self, moments: Moments, dtype: np.dtype) -> dict[str, Any]:
        fit = self._pose(moments, dtype)
        game, solution = fit.solve()
        fitted, classes = fit.attributes(game, solution), self.classes_[moments.counts > 0]
        for line in advise(fit, game, solution, fitted, classes, self.sketch_size != "auto"):
            warnings.warn(line, stacklevel=4)
        if not solution.converged:
            line = "Q was still rising when the solver stopped. A larger ridge converges faster."
            warnings.warn(line, ConvergenceWarning, stacklevel=4)
        history = np.array(solution.history)
        return fitted | {"history_": {"Q": history, "C": np.zeros_like(history)}}

    def _play(self, X: Array, labels: np.ndarray, moments: Moments) -> dict[str, Any]:
        fit = self._pose(moments, float_type(X))
        F, G, history = gdmax.solve(gdmax.MultipleSubspaces, X, labels, self)
        fitted = fit.attributes(fit.game, Solution(F, len(F), 0.0, []))
        return fitted | {"decoder_": G, "history_": history}

    def _export_state(self) -> dict[str, Any]:
        # The classifier has the same rows, without padding that can be many times the data.
        return {k: v for k, v in fitted_attributes(self).items() if k != "class_factors_"}

    def _import_state(self, state: dict[str, Any]) -> None:
        super()._import_state(state)
        if "classifier_" in vars(self) and "class_factors_" not in vars(self):
            rule = Classifier.from_state(self.classifier_).subspaces
            factors = np.split(rule.factors, np.cumsum(rule.ranks)[:-1])
            self.class_factors_ = codes.padded(factors, self.class_count_, len(self.encoder_))
        elif "encoder_" in vars(self) and "classifier_" not in vars(self):
            alpha = len(self.encoder_) / self.eps_sq
            self.__dict__.update(released_classifier(self.class_factors_, alpha, self.class_count_))


def _of_codes(X: Array, encoder: Array, function: Callable[..., Array], *arguments: Any) -> Array:
    return function(multiply(X, encoder), *arguments)
