"""The spectral autoencoder: quadratic codes, decoded as a top eigenvector."""

import math
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, asarray_like, namespace
from ctrlfast._data import parameters
from ctrlfast._data.rows import by_blocks
from ctrlfast._data.validation import check_finite
from ctrlfast._stats.eigen import leading_eigenpairs, row_norms, unit_rows, with_fixed_signs
from ctrlfast.compression import _spectral_solvers as solvers
from ctrlfast.compression._coder import CompressionModel, as_float64, has_unit_rows, signed_towards
from ctrlfast.compression._tensor_power import check_components, kernel_components

AUTO_DIMENSION = 128
MAX_DIMENSION = 256
MAX_STACK_ENTRIES = 50_000_000
START_ROWS = 4_000
DEFAULT_STEPS = {"factored": 400, "frank-wolfe": 60}


@parameters.declared
class SpectralAutoencoder(CompressionModel):
    """Encode a unit row as y_j = xᵀA_j x, and decode it as the top eigenvector of Σ y_j B_j.

    It suits rows near a union of subspaces or another algebraic set. Unless every training row has
    norm 1, the code ends with one more number, the row's norm. Zero rows are refused.

    Parameters
    ----------
    n_components : int, default=2
        The number k of quadratic forms.
    loss : {"softmax", "spectral"}, default="softmax"
        "softmax" asks only that x be the top eigenvector. "spectral" is the paper's loss,
        which Frank-Wolfe always uses.
    solver : {"factored", "frank-wolfe"}, default="factored"
        "factored" is Adam on A and B. The paper's "frank-wolfe" lengthens the code by one
        number per step, and so is of no use for compression.
    affine : bool, default=True
        Work on (x, 1)/√2, which keeps the sign of x. Otherwise the sign costs a side bit,
        and the one nearer to the training mean is returned.
    pre_components : "auto", int or None, default="auto"
        First project wider rows onto this many principal directions. "auto" is 128, and
        None never projects. The dimension that results cannot exceed 256.
    tau : float, default=2.0
        Frank-Wolfe keeps the Schatten 1-norm of BA within ``tau * n_components``.
    max_iter : int, optional
        The steps to take: by default 400 for "factored" and 60 for "frank-wolfe".
    random_state : int, Generator or RandomState, optional
        Seeds the batches and the sample that the fit starts from.

    Attributes
    ----------
    encoder_, decoder_ : array of shape (k, m, m)
        The symmetric matrices A and B. m is the dimension after the projection, plus 1 if
        ``affine``.
    projection_ : array of shape (D, pre_components), or None
        The principal directions, if the rows were projected.
    mean_ : array of shape (D,)
        The mean direction of the training rows.
    unit_rows_ : bool
        Whether the model takes and returns rows of norm 1 only.
    history_ : array
        The training loss at each step.
    n_iter_ : int
        The steps that were taken.
    code_length_ : int
        The numbers in the code of one row.
    model_size_ : int
        The numbers in the model.
    side_bits_ : int
        1 if a code loses its row's sign, and otherwise 0.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> from sklearn.preprocessing import normalize
    >>> X = normalize(cf.datasets.make_subspaces(30, 6, [2, 2], alpha=1, random_state=0)[0])
    >>> model = cf.compression.SpectralAutoencoder(4, max_iter=100, random_state=0).fit(X)
    >>> model.transform(X).shape
    (60, 4)
    >>> cf.compression.reconstruction_loss(model, X) < 0.05
    True
    """

    n_components: int = parameters.integer(2)
    loss: str = parameters.choice(*solvers.LOSSES)
    solver: str = parameters.choice(*DEFAULT_STEPS)
    affine: bool = parameters.flag(True)
    pre_components: int | str | None = parameters.integer("auto", also=(None,))
    tau: float = parameters.positive(2.0)
    max_iter: int | None = parameters.integer(None)
    random_state: Any = None

    def _fit(self, X: Array) -> None:
        dimension, steps = self._plan(*X.shape)
        xp, rng = namespace(X), parameters.make_generator(self.random_state)
        X = as_float64(X)
        self.unit_rows_ = has_unit_rows(X)
        X = X / _nonzero_norms(X)
        self.mean_ = X.mean(axis=0)
        sample = xp.asarray(np.sort(rng.choice(len(X), min(len(X), START_ROWS), replace=False)))
        self.projection_ = None
        if dimension < X.shape[1]:
            self.projection_ = _principal_directions(X, sample, dimension)
        self.side_bits_ = int(not self.affine)

        X = self._lift(X)
        rows = X[sample]
        coefficients = kernel_components(rows, self.n_components, 2)[1]
        start = xp.stack([(rows.T * column) @ rows for column in coefficients.T])
        if self.solver == "factored":
            solution = solvers.solve_factored(X, start, solvers.LOSSES[self.loss], steps, rng)
        else:
            solution = solvers.solve_frank_wolfe(X, start, self.tau, steps, rng)
        self.encoder_, self.decoder_, self.history_ = solution
        self.n_iter_ = steps
        self.code_length_ = len(self.encoder_) + (not self.unit_rows_)
        projection_size = 0 if self.projection_ is None else self.projection_.size
        self.model_size_ = 2 * self.encoder_.size + projection_size

    def _plan(self, n_rows: int, n_features: int) -> tuple[int, int]:
        """Check the settings and the limits. Returns the working dimension and the steps."""
        check_components(self.n_components, min(n_rows, START_ROWS))
        wanted = AUTO_DIMENSION if self.pre_components == "auto" else self.pre_components
        dimension = n_features if wanted is None else min(int(wanted), n_features)
        steps = int(self.max_iter or DEFAULT_STEPS[self.solver])
        if dimension > MAX_DIMENSION:
            raise ValueError(
                f"SpectralAutoencoder works in at most {MAX_DIMENSION} dimensions, not "
                f"{dimension}: set pre_components to 'auto' or to at most {MAX_DIMENSION}"
            )
        stacks = {"n_components": self.n_components}
        if self.solver == "frank-wolfe":
            stacks = {"n_samples": n_rows, "(n_components + max_iter)": self.n_components + steps}
        for name, count in stacks.items():
            if count * dimension**2 > MAX_STACK_ENTRIES:
                raise ValueError(
                    f"solver={self.solver!r} needs {name} × D² of at most {MAX_STACK_ENTRIES:,}, "
                    f"not {count:,} × {dimension}²: lower it, or pre_components"
                )
        return dimension, steps

    def _lift(self, X: Array) -> Array:
        """Unit rows, as the quadratic forms see them."""
        xp = namespace(X)
        if self.projection_ is not None:
            X = unit_rows(X @ asarray_like(self.projection_, X))
        if self.side_bits_:
            return X
        return xp.concatenate([X, xp.ones((len(X), 1))], axis=1) / math.sqrt(2)

    def _encode(self, X: Array) -> Array:
        norms, A = _nonzero_norms(X), asarray_like(self.encoder_, X)
        codes = by_blocks(
            lambda rows: solvers.inner_products(solvers.outer_products(rows), A),
            self._lift(X / norms),
            A[0].size,
        )
        return codes if self.unit_rows_ else namespace(X).concatenate([codes, norms], axis=1)

    def _decode(self, Z: Array) -> Array:
        xp, B = namespace(Z), asarray_like(self.decoder_, Z)
        v = by_blocks(
            lambda codes: xp.linalg.eigh(solvers.mix(codes, B))[1][:, :, -1].copy(),
            Z[:, : len(B)],
            B[0].size,
        )
        if not self.side_bits_:
            # Only the sign of the last entry matters, so there is no division by it.
            v = unit_rows(xp.where(v[:, -1:] < 0, -v[:, :-1], v[:, :-1]))
        if self.projection_ is not None:
            v = v @ asarray_like(self.projection_, Z).T
        if self.side_bits_:
            v = signed_towards(v, asarray_like(self.mean_, Z))
        return v if self.unit_rows_ else v * Z[:, -1:]


def _nonzero_norms(X: Array) -> Array:
    norms = row_norms(X)
    check_finite(norms, X)
    if not norms.all():
        raise ValueError(
            f"row {int(norms.argmin())} of X is zero, and has no direction to encode: "
            "drop the zero rows, or scale X up if their squares underflow"
        )
    return norms


def _principal_directions(X: Array, sample: Array, count: int) -> Array:
    """Orthonormal columns, from the D×D moment or the sample's kernel, whichever is smaller."""
    if X.shape[1] <= len(sample):
        return with_fixed_signs(leading_eigenpairs(X.T @ X, count)[1]).T
    rows = X[sample]
    values, coefficients = kernel_components(rows, min(count, len(rows)), 1)
    return rows.T @ coefficients[:, values > 0]
