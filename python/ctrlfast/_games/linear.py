"""What the linear games share as estimators: input, moments, streaming and the two maps."""

from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any, Self

import numpy as np

from ctrlfast._arrays import Array, asarray_like, float_type
from ctrlfast._classifier.sample import ValidationSample
from ctrlfast._data import parameters
from ctrlfast._data.estimator import RowTransformer
from ctrlfast._data.kinds import is_dask
from ctrlfast._data.rows import local, map_rows
from ctrlfast._data.validation import check_finite, comparable_labels, encode_labels, host_labels
from ctrlfast._exact.earlier_formats import upgraded_moments
from ctrlfast._exact.moments import Moments, plan
from ctrlfast._exact.spectra import check_scale
from ctrlfast._rates.terms import BACKENDS
from ctrlfast._stats.products import inner

_DEFAULT_COMPONENTS = 128


def solved(name: str) -> Any:
    """An attribute of the solution. Reading it solves a stream that has new rows.

    So a stream pays for one solve, when its result is first wanted, and not for one a chunk.
    """

    def read(self: "LinearEstimator") -> Any:
        if "moments_" not in vars(self):
            raise AttributeError(f"this {type(self).__name__} has no {name} until it is fitted")
        self._check_params()
        self._forget("_buffers")
        moments, dtype = self._moments(), np.dtype(self.moments_["dtype"])
        check_scale(moments, dtype)
        # An attribute that the user has set in the meantime stays.
        self.__dict__.update(self._solve(moments, dtype) | vars(self))
        return vars(self)[name]

    return cached_property(read)


@parameters.declared
class LinearEstimator(RowTransformer):
    """A linear encoder and decoder, fitted from sums over the rows.

    A subclass declares the attributes of a solution with `solved`, and computes them in `_solve`
    and `_play`. Its `fit` and `partial_fit` call `_fit` and `_partial_fit`.
    """

    _labelled = False
    encoder_, decoder_, ranks_ = solved("encoder_"), solved("decoder_"), solved("ranks_")
    history_, optimality_gap_ = solved("history_"), solved("optimality_gap_")

    n_components: int | None = parameters.integer(None)
    _: KW_ONLY
    eps_sq: float = parameters.positive(1.0)
    solver: str = parameters.choice("auto", "exact", "gdmax")
    rank: Any = "auto"
    ridge: float | str = parameters.positive("auto", zero=True)
    sketch_size: int | str | None = parameters.integer("auto", also=(None,))
    batch_size: int = parameters.integer(50)
    epochs: int = parameters.integer(2)
    decoder_steps: int = parameters.integer(1000, 0)
    encoder_lr: float = parameters.positive(1e-2)
    decoder_lr: float = parameters.positive(1e-3)
    backend: str = parameters.choice(*BACKENDS)
    random_state: Any = None
    verbose: bool = False

    def _solve(self, moments: Moments, dtype: np.dtype) -> dict[str, Any]:
        """The attributes of the exact solution, with `encoder_` and `decoder_` in `dtype`."""
        raise NotImplementedError

    def _play(self, X: Array, labels: np.ndarray, moments: Moments) -> dict[str, Any]:
        """The same attributes by GDMax. X is finite, of any real type, and not a Dask array."""
        raise NotImplementedError

    def _check_params(self) -> None:
        super()._check_params()
        per_class = self._labelled and isinstance(self.rank, list | tuple | np.ndarray)
        for rank in self.rank if per_class else [self.rank]:
            parameters.check_integer("rank", rank, also=("auto", None))

    def _check_classes(self, classes: np.ndarray) -> None:
        """Refuse classes that cannot be fitted, before `fit` reads X."""

    def _code_size(self) -> int:
        """d, the number of features that the encoder produces."""
        default = min(self.n_features_in_, _DEFAULT_COMPONENTS)
        return int(self.n_components or default)

    def _can_stream(self) -> bool:
        """The condition for `available_if` on `partial_fit`."""
        if self.solver == "gdmax":
            raise AttributeError("partial_fit needs solver='exact': GDMax revisits every row")
        return True

    def _fit(self, X: Any, y: Any = None) -> Self:
        with self._fitting():
            self._forget("moments_", "classes_", "_buffers", *self._solution_names())
            X, labels = self._absorb(X, y, None, last=True)
            moments = self._moments()
            check_scale(moments, float_type(X))
            if self.solver == "gdmax":
                self.__dict__.update(self._play(X, labels, moments))
            else:
                self.__dict__.update(self._solve(moments, float_type(X)))
        return self

    def _partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        with self._fitting():
            if "encoder_" in vars(self) and "moments_" not in vars(self):
                raise ValueError("partial_fit cannot go on, since moments_ was deleted: call fit")
            self._absorb(X, y, classes, last=False)
            self._forget(*self._solution_names())
        return self

    @classmethod
    def _solution_names(cls) -> set[str]:
        names = (name for name in dir(cls) if name[0] != "_" and name[-1] == "_")
        return {name for name in names if isinstance(getattr(cls, name), cached_property)}

    def __dir__(self) -> list[str]:
        # Notebooks, debuggers and scikit-learn read every name listed, which must not solve.
        listed = set(object.__dir__(self)) - (self._solution_names() - vars(self).keys())
        return [name for name in listed if hasattr(self, name)]

    def __getstate__(self) -> dict[str, Any]:
        # A shallow copy shares the sums, so their arrays may no longer be reused.
        self._forget("_buffers")
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Pickles of the second release hold the solution in a dict of its own.
        self._import_state(self.__dict__.pop("_solution", {}))

    def _import_state(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "moments_" in vars(self):
            self.moments_: dict[str, Any] = upgraded_moments(vars(self)["moments_"])

    def _forget(self, *names: str) -> None:
        for name in names:
            self.__dict__.pop(name, None)

    def _moments(self) -> Moments:
        return Moments.from_state(self.moments_)

    def _absorb(self, X: Any, y: Any, declared: Any, last: bool) -> tuple[Array, Any]:
        """Add rows to `moments_`. Returns X as validated, and its class indices unless on Dask."""
        state = vars(self).get("moments_")
        X = self._rows(X, reset=state is None)
        if self.solver == "gdmax":
            X = local(X)
        if is_dask(X):
            from ctrlfast._exact import dask
        classes, sources = None, np.array([-1 if state is None else 0])
        if not self._labelled:
            y = None if is_dask(X) else np.zeros(X.shape[0], np.intp)
        elif is_dask(X):
            X, y = dask.align(X, y)
            classes, sources = self._admit(dask.distinct_labels(y), declared)
        else:
            found, indices = encode_labels(y, X.shape[0])
            classes, sources = self._admit(found, declared)
            y = np.searchsorted(classes, comparable_labels(classes, found)[1])[indices]
        if last and classes is not None:
            self._check_classes(classes)

        layout = plan(self.sketch_size, len(sources), X.shape[1], self._code_size())
        if state is None:
            # The sketch needs no fresh randomness, so that by default fits repeat exactly.
            seed = parameters.make_generator(self.random_state or 0).integers(2**63)
            sample = ValidationSample.empty(X.shape[1]) if self._labelled else None
            moments = Moments.empty(len(sources), *layout, int(seed), sample)
        else:
            moments = self._moments().select(sources).planned(*layout)
        if is_dask(X):
            moments += dask.sum_moments(moments.blank(), X, y, classes)
        else:
            moments = moments.add_rows(
                X, y, None if last else self.__dict__.setdefault("_buffers", [])
            )

        self.moments_ = {
            **moments.state(),
            "dtype": np.promote_types(float_type(X), state["dtype"] if state else "f4").name,
            "classes_declared": declared is not None or bool(state and state["classes_declared"]),
        }
        if classes is not None:
            self.classes_: np.ndarray = classes
        return X, y

    def _admit(self, found: np.ndarray, declared: Any) -> tuple[np.ndarray, np.ndarray]:
        """All classes so far, and the earlier index of each, or -1 if it is new."""
        started = "moments_" in vars(self)
        known = self.classes_ if started else found[:0]
        allowed = known if started and self.moments_["classes_declared"] else None
        if declared is not None:
            declared = np.unique(host_labels(declared))
            if allowed is not None and declared.tolist() != allowed.tolist():
                raise ValueError(f"classes={declared} differs from the earlier call's, {allowed}")
            allowed = declared
        if len(known) and isinstance(known[0], str) != isinstance(found[0], str):
            raise ValueError(f"y holds labels like {found[0]}, but earlier ones were {known}")
        if allowed is None:
            allowed = np.union1d(*comparable_labels(known, found))
        known, found, classes = comparable_labels(known, found, allowed)
        if strangers := {*known.tolist(), *found.tolist()} - set(classes.tolist()):
            raise ValueError(f"y holds labels that are not in classes: {sorted(strangers)}")
        sources = np.full(len(classes), -1)
        sources[np.searchsorted(classes, known)] = np.arange(len(known))
        return classes, sources

    def transform(self, X: Any) -> Array:
        """Encode rows: Z = X Fᵀ. A Dask array gives a lazy Dask array.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n, d)
            The codes: float32 for float32 rows, and otherwise float64.
        """
        return map_rows(multiply, self._rows(X), self.encoder_)

    def inverse_transform(self, Z: Any) -> Array:
        """Decode features: X̂ = Z Gᵀ.

        Parameters
        ----------
        Z : array-like of shape (n, d)
            The codes.

        Returns
        -------
        array of shape (n, D)
            The decoded rows.
        """
        return map_rows(multiply, self._codes(Z, large=True), self.decoder_, "Z")

    @property
    def _n_features_out(self) -> int:
        return len(self.encoder_) if "encoder_" in vars(self) else self._code_size()


def multiply(X: Array, weights: Array, name: str = "X") -> Array:
    """X weightsᵀ, beside X and in its floating type."""
    with np.errstate(over="ignore", invalid="ignore"):
        product = inner(X, asarray_like(weights, X), float_type(X))
    check_finite(product, X, name=name)
    return product
