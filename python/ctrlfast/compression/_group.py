"""Improper dictionary learning: denoise within a convex set, and keep a sample of the entries."""

import math
import warnings
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ctrlfast._arrays import Array, asarray_like, namespace
from ctrlfast._data import parameters
from ctrlfast._data.rows import by_blocks
from ctrlfast._data.validation import check_matrix
from ctrlfast.compression import _conic, _max_norm
from ctrlfast.compression._coder import CompressionModel, as_float64

MAX_ENTRIES = 10_000_000


class GroupCode(NamedTuple):
    """The code of a group of rows: the kept entries, and what it takes to put them back.

    Parameters
    ----------
    values : array
        The entries that were kept.
    shape : tuple of two ints
        The shape of the group.
    seed : int
        Decides which entries were kept.
    sampling_rate : float
        The chance that each entry had of being kept.
    radius : float
        The radius of the max-norm ball.
    """

    values: Array
    shape: tuple[int, int]
    seed: int
    sampling_rate: float
    radius: float


@parameters.declared
class GroupCoder(CompressionModel):
    """Code rows that are sparse in an unknown dictionary, without finding the dictionary.

    ``denoise``, ``encode`` and ``decode`` work on a group of rows at once, and need no ``fit``.
    ``fit`` keeps one factor of a denoised group, with which ``transform`` and ``inverse_transform``
    code single rows. A group has at most 10 million entries. ``score`` uses the mean absolute
    error.

    Parameters
    ----------
    radius : "auto" or float, default="auto"
        The radius of the max-norm ball that holds the denoised rows. "auto" is `sparsity *
        sqrt(n_atoms)` if both are given, and otherwise is validated on withheld entries.
    sampling_rate : float, default=0.3
        The share of the entries that a code keeps.
    width : int, default=30
        The columns of each factor. Raise it to about 100 for data of high rank.
    degree : int, default=2
        The degree of the sum-of-squares relaxation. Above 2 it must be even, needs cvxpy,
        ``n_atoms`` and ``sparsity``, ignores ``radius``, and serves only groups of about 4×4.
    solver : {"auto", "factored", "cvxpy"}, default="auto"
        "factored" descends on two factors, and "cvxpy" solves the semidefinite program.
        "auto" is "factored" at degree 2.
    random_state : int, Generator or RandomState, optional
        Seeds the choice of entries.
    n_atoms : int, optional
        The number of atoms in the dictionary, whose entries are taken to be at most 1.
    sparsity : float, optional
        A bound on the ℓ₁ norm of each row's coefficients.
    smoothing : float, default=0.03
        The last Huber threshold, as a share of the data's root mean square.

    Attributes
    ----------
    factor_ : array of shape (D, width)
        The factor V of the denoised training rows UVᵀ.
    indices_ : array of shape (length,)
        The columns that a single row's code keeps.
    radius_ : float
        The radius that was used.
    code_length_ : int
        The numbers in the code of one row.
    model_size_ : int
        The numbers in the model.
    side_bits_ : int
        1 if a code loses its row's sign, and otherwise 0.

    Examples
    --------
    >>> import numpy as np
    >>> from ctrlfast.compression import GroupCoder
    >>> X = np.ones((20, 10))
    >>> X[0, 0] = 50  # an outlier
    >>> print(GroupCoder(radius=1.0).denoise(X)[0, :3].round(1))
    [1. 1. 1.]
    """

    _score_loss = "absolute"

    radius: float | str = parameters.positive("auto")
    sampling_rate: float = parameters.positive(0.3)
    width: int = parameters.integer(30)
    degree: int = parameters.integer(2, 2)
    solver: str = parameters.choice("auto", "factored", "cvxpy")
    random_state: Any = None
    _: KW_ONLY
    n_atoms: int | None = parameters.integer(None)
    sparsity: float | None = parameters.positive(None)
    smoothing: float = parameters.positive(0.03)

    def denoise(self, X: Array) -> Array:
        """The matrix of the convex set that is nearest to X in the ℓ₁ norm.

        Parameters
        ----------
        X : array-like of shape (n, D)
            A group of rows.

        Returns
        -------
        array of shape (n, D)
            The denoised rows.
        """
        return self._denoise(X, parameters.make_generator(self.random_state))[0]

    def encode(self, X: Array) -> GroupCode:
        """Denoise X, and keep each entry with probability ``sampling_rate``.

        Parameters
        ----------
        X : array-like of shape (n, D)
            A group of rows.

        Returns
        -------
        GroupCode
            The code of the whole group.
        """
        rng = parameters.make_generator(self.random_state)
        clean, radius = self._denoise(X, rng)
        seed, rate = int(rng.integers(2**32)), float(self.sampling_rate)
        mask = asarray_like(_sampling_mask(clean.shape, seed, rate), clean)
        return GroupCode(clean[mask], clean.shape, seed, rate, radius)

    def decode(self, code: GroupCode) -> Array:
        """The matrix of the convex set that is nearest to the kept entries.

        Parameters
        ----------
        code : GroupCode
            What ``encode`` returned.

        Returns
        -------
        array of shape (n, D)
            The decoded group.
        """
        if not isinstance(code, GroupCode):
            raise TypeError(
                f"decode takes the GroupCode that encode returns, not {type(code).__name__}: "
                "codes from transform go to inverse_transform"
            )
        shape = int(code.shape[0]), int(code.shape[1])
        self._check(shape)
        radius = float(code.radius)
        parameters.check_positive("the code's radius", radius)
        xp = namespace(code.values)
        values = xp.asarray(code.values).reshape(1, -1)
        mask = xp.asarray(_sampling_mask(shape, int(code.seed), float(code.sampling_rate)))
        if values.size != int(mask.sum()):
            raise ValueError(
                f"the code holds {values.size} values, and its seed selects {int(mask.sum())}"
            )
        if values.size == 0:
            return xp.zeros(shape, values.dtype)
        values = check_matrix(values, name="the code")
        observed = xp.zeros(shape)
        observed[mask] = values[0]
        return self._complete(observed, mask, radius).astype(values.dtype, copy=False)

    def _fit(self, X: Array) -> None:
        self._check(X.shape)
        if self.degree != 2:
            raise ValueError(
                f"single rows are coded at degree=2 only, not {self.degree}: "
                "use denoise, encode and decode"
            )
        X, rng = as_float64(X), parameters.make_generator(self.random_state)
        self.radius_ = self._radius(X, rng)
        self.factor_ = self._factors(X, None, self.radius_)[1]
        self.code_length_ = max(1, round(self.sampling_rate * X.shape[1]))
        self.indices_ = np.sort(rng.choice(X.shape[1], self.code_length_, replace=False))
        self.model_size_ = self.factor_.size
        self.side_bits_ = 0

    def _encode(self, X: Array) -> Array:
        V = asarray_like(self.factor_, X)
        return self._coordinates(X, V) @ V[self.indices_].T

    def _decode(self, Z: Array) -> Array:
        V = asarray_like(self.factor_, Z)
        return self._coordinates(Z, V[self.indices_]) @ V.T

    def _coordinates(self, X: Array, V: Array) -> Array:
        fit = partial(_max_norm.fit_rows, V=V, radius=self.radius_, last=self.smoothing)
        return by_blocks(fit, X, 16 * X.shape[1])

    def _check(self, shape: tuple[int, int]) -> None:
        self._check_params()
        for name in ("sampling_rate", "smoothing"):
            if getattr(self, name) > 1:
                raise ValueError(f"{name} must be at most 1, not {getattr(self, name)!r}")
        if self.degree % 2:
            raise ValueError(f"degree must be even, not {self.degree}")
        if self.degree > 2 and (self.solver == "factored" or None in (self.n_atoms, self.sparsity)):
            raise ValueError(f"degree={self.degree} needs solver='cvxpy', n_atoms and sparsity")
        check_entries(shape)
        if self.degree > 2 or self.solver == "cvxpy":
            _conic.check_size(shape, self.degree, self.n_atoms)
        if self.degree == 2 and self.n_atoms is not None and self.n_atoms >= shape[1]:
            warnings.warn(
                f"n_atoms={self.n_atoms} is not below the {shape[1]} features, so the convex set "
                "holds every matrix with entries up to sparsity: a sample will not determine it",
                stacklevel=4,
            )

    def _radius(self, X: Array, rng: np.random.Generator) -> float:
        if self.radius != "auto":
            return float(self.radius)
        if self.n_atoms is not None and self.sparsity is not None:
            return self.sparsity * math.sqrt(self.n_atoms)
        return _max_norm.choose_radius(X, self.width, rng)

    def _denoise(self, X: Array, rng: np.random.Generator) -> tuple[Array, float]:
        X = check_matrix(X)
        self._check(X.shape)
        rows = as_float64(X)
        radius = self._radius(rows, rng)
        return self._complete(rows, None, radius).astype(X.dtype, copy=False), radius

    def _complete(self, X: Array, mask: Array | None, radius: float) -> Array:
        if self.degree == 2:
            U, V = self._factors(X, mask, radius)
            return U @ V.T
        known: Any = self.n_atoms, self.sparsity  # `_check` has found both
        return asarray_like(_conic.fit_sum_of_squares(X, mask, self.degree, *known), X)

    def _factors(self, X: Array, mask: Array | None, radius: float) -> tuple[Array, Array]:
        if self.solver == "cvxpy":
            U, V = _conic.fit_max_norm(X, mask, radius)
            return asarray_like(U, X), asarray_like(V, X)
        return _max_norm.fit_factors(X, mask, radius, self.width, self.smoothing)


def check_entries(shape: tuple[int, int]) -> None:
    if shape[0] * shape[1] > MAX_ENTRIES:
        raise ValueError(
            f"a group has at most {MAX_ENTRIES:,} entries, not {shape[0]:,} × {shape[1]:,}: "
            "split the rows into smaller groups"
        )


def _sampling_mask(shape: tuple[int, int], seed: int, rate: float) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, so stored codes stay readable.
    return np.random.RandomState(seed).random_sample(shape) < rate
