"""PCA of the tensor powers x^⊗s, computed through their kernel (xᵀx')^s."""

import numpy as np

from ctrlfast._arrays import Array, asarray_like, namespace
from ctrlfast._data import parameters
from ctrlfast._data.rows import by_blocks
from ctrlfast._data.validation import check_finite
from ctrlfast._stats.eigen import leading_eigenpairs, row_norms, unit_rows, with_fixed_signs
from ctrlfast.compression._coder import CompressionModel, as_float64, has_unit_rows, signed_towards

MAX_ROWS = 10_000
DECODING_STEPS = 50


@parameters.declared
class TensorPowerPCA(CompressionModel):
    """Uncentred PCA of the tensor powers of the rows.

    A code stands for a symmetric tensor, and decodes to the x whose power is nearest to it: exactly
    at degrees 1 and 2, and by a heuristic power iteration above. An even degree loses the sign,
    and returns the one nearer to the training mean.

    Parameters
    ----------
    n_components : int, default=2
        The code length, at most the number of training rows.
    degree : int, default=2
        The power. At 1 this is PCA without centring.

    Attributes
    ----------
    rows_ : array of shape (N, D)
        The training rows, at most 10,000.
    coefficients_ : array of shape (N, n_components)
        The components, as combinations of the rows' powers.
    eigenvalues_ : array of shape (n_components,)
        Those of the kernel matrix. Past its rank they are 0, and so are the codes.
    unit_rows_ : bool
        Whether the model takes and returns rows of norm 1 only, which it does when it is
        fitted on such rows at a degree above 1.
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
    >>> model = cf.compression.TensorPowerPCA(6).fit(X)  # the squares of a plane span 3 dimensions
    >>> cf.compression.reconstruction_loss(model, X) < 1e-12
    True
    """

    n_components: int = parameters.integer(2)
    degree: int = parameters.integer(2)

    def _fit(self, X: Array) -> None:
        check_components(self.n_components, len(X))
        if len(X) > MAX_ROWS:
            raise ValueError(
                f"TensorPowerPCA factors an N×N kernel and takes at most {MAX_ROWS:,} rows, "
                f"not {len(X):,}: fit on a subsample"
            )
        self.rows_ = as_float64(X).copy()
        self.eigenvalues_, self.coefficients_ = kernel_components(
            self.rows_, self.n_components, self.degree
        )
        self.unit_rows_ = bool(self.degree > 1) and has_unit_rows(self.rows_)
        self.code_length_ = int(self.n_components)
        self.model_size_ = self.rows_.size + self.coefficients_.size
        self.side_bits_ = int(self.degree % 2 == 0)

    def _encode(self, X: Array) -> Array:
        rows, coefficients = asarray_like(self.rows_, X), asarray_like(self.coefficients_, X)
        return by_blocks(lambda x: (x @ rows.T) ** self.degree @ coefficients, X, len(rows))

    def _decode(self, Z: Array) -> Array:
        rows, coefficients = asarray_like(self.rows_, Z), asarray_like(self.coefficients_, Z)
        if self.degree == 1:
            return Z @ (coefficients.T @ rows)
        xp, degree = namespace(Z), self.degree
        directions = unit_rows(rows)
        # A code's inner products with these are its tensor's values at the rows' directions.
        sizes = row_norms(rows) ** degree
        landmarks = (
            coefficients * asarray_like(self.eigenvalues_, Z) / xp.where(sizes > 0, sizes, 1.0)
        )

        def decode_block(codes: Array) -> Array:
            # The components are orthonormal, so a unit code is a tensor of unit norm.
            unit_codes = unit_rows(codes)
            weights, values = unit_codes @ coefficients.T, unit_codes @ landmarks.T
            best = (abs(values) if degree % 2 else values).argmax(axis=1)
            start = directions[best] * xp.sign(xp.take_along_axis(values, best[:, None], axis=1))
            if degree == 2:
                v = _top_eigenvectors(rows, weights, start)
            else:
                v = _power_iteration(rows, weights, start, degree)
            if self.unit_rows_:
                return v
            value = (weights * (v @ rows.T) ** degree).sum(axis=1, keepdims=True)
            return v * xp.maximum(value * row_norms(codes), 0) ** (1 / degree)

        decoded = by_blocks(decode_block, Z, len(rows) + DECODING_STEPS * rows.shape[1])
        return signed_towards(decoded, rows.mean(axis=0)) if self.side_bits_ else decoded


def check_components(n_components: int, n_rows: int) -> None:
    if n_components > n_rows:
        raise ValueError(f"n_components={n_components} cannot exceed n_samples={n_rows}")


def kernel_components(X: Array, count: int, degree: int) -> tuple[Array, Array]:
    """The top eigenvalues Λ of (XXᵀ)^∘degree, and UΛ^(-1/2), with zeros past the rank."""
    xp = namespace(X)
    with np.errstate(over="ignore", invalid="ignore"):
        kernel = X @ X.T
        kernel **= degree
    check_finite(kernel, X)
    values, vectors = leading_eigenpairs(kernel, count)
    kept = values > values[0] * len(X) * np.finfo(np.float64).eps
    return values * kept, with_fixed_signs(vectors).T * kept / xp.sqrt(xp.where(kept, values, 1.0))


def _top_eigenvectors(rows: Array, weights: Array, start: Array) -> Array:
    """Of each Xᵀdiag(w)X, by Lanczos, so that no D×D matrix is formed per code."""
    xp = namespace(rows)
    steps = min(DECODING_STEPS, rows.shape[1])
    basis = xp.zeros((len(start), steps, rows.shape[1]))
    images = xp.zeros_like(basis)
    # The best row alone may lie in an invariant subspace that misses the top eigenvector.
    nudge = unit_rows(xp.asarray(np.random.RandomState(0).standard_normal((1, rows.shape[1]))))
    v = unit_rows(start + 0.1 * nudge)
    for step in range(steps):
        basis[:, step] = v
        images[:, step] = v = (weights * (v @ rows.T)) @ rows
        known = basis[:, : step + 1]
        for _ in range(2):
            v = v - ((known @ v[:, :, None]).swapaxes(1, 2) @ known)[:, 0]
        v = unit_rows(v) * (row_norms(v) > 1e-13)
    ritz = xp.linalg.eigh(basis @ images.swapaxes(1, 2))[1][:, :, -1]
    return unit_rows((ritz[:, None] @ basis)[:, 0])


def _power_iteration(rows: Array, weights: Array, v: Array, degree: int) -> Array:
    """Ascend Σ w_i (x_iᵀv)^degree on the sphere. Adding v damps the oscillation."""
    for _ in range(DECODING_STEPS):
        v = unit_rows((weights * (v @ rows.T) ** (degree - 1)) @ rows + v)
    return v
